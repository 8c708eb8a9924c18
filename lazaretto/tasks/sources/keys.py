"""Keys that a job computes with `key=`, kept unique."""

import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar
from uuid import UUID

from lazaretto.errors import UsageError
from lazaretto.tasks.codec import type_name
from lazaretto.tasks.masking import storable
from lazaretto.tasks.sources.base import Entry

T = TypeVar("T")


def key_of(key: Callable[[Any], object], item: object) -> str:
    value = key(item)
    if not isinstance(value, str | int | UUID):
        raise UsageError(f"key= must return text, but returned a {type_name(value)}.")
    return storable(str(value))


class SeenKeys:
    """Counts keys in a temporary file, so that a million units take no more memory than ten."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE seen (key BLOB PRIMARY KEY, times INT) WITHOUT ROWID")

    def __del__(self) -> None:
        self._db.close()

    def count(self, key: str) -> int:
        """Note one more use of `key`, and return how many there have been."""
        upsert = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1"
        self._db.execute(upsert, (key.encode(),))
        (times,) = self._db.execute("SELECT times FROM seen WHERE key = ?", (key.encode(),))
        return int(times[0])

    def unique(self, entries: Iterator[Entry[T]]) -> Iterator[Entry[T]]:
        """A repeat would share the first one's idempotency key, so it is a poison unit."""
        for entry in entries:
            if (times := self.count(entry.key)) > 1:
                fault = (
                    f"An earlier unit has the key {entry.key!r} too. Skip this unit, or make "
                    "key= unique."
                )
                entry = replace(entry, key=f"{entry.key} (use {times})", fault=fault)
            yield entry
