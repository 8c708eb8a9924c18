"""Keys that a job computes with `key=`, kept unique."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar
from uuid import UUID

from lazaretto.errors import UsageError
from lazaretto.evidence.masking import storable
from lazaretto.sources.entry import Entry
from lazaretto.storage.scratch import ScratchTables
from lazaretto.values.annotations import type_name

T = TypeVar("T")

# In a cursor: the source is through its order, and looks for rows that moved behind the cursor.
LEFT_BEHIND = "left_behind"


def key_of(key: Callable[[Any], object], item: object) -> str:
    value = key(item)
    if not isinstance(value, str | int | UUID):
        raise UsageError(
            f"key= must return text, an int or a UUID, but returned a {type_name(value)}."
        )
    return storable(str(value))


class SeenKeys:
    """Counts keys in a temporary file, so that a million units take no more memory than ten."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._db = ScratchTables("seen (key BLOB PRIMARY KEY, times INT) WITHOUT ROWID")
        insert = "INSERT OR IGNORE INTO seen VALUES (?, 1)"
        self._db.executemany(insert, ((key.encode(),) for key in keys))

    def __contains__(self, key: str) -> bool:
        found = self._db.execute("SELECT 1 FROM seen WHERE key = ?", (key.encode(),))
        return found.fetchone() is not None

    def count(self, key: str) -> int:
        """Note one more use of `key`, and return how many there have been."""
        upsert = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1"
        self._db.execute(upsert, (key.encode(),))
        (times,) = self._db.execute("SELECT times FROM seen WHERE key = ?", (key.encode(),))
        return int(times[0])

    def unique(self, entries: Iterator[Entry[T]]) -> Iterator[Entry[T]]:
        for entry in entries:
            times = self.count(entry.key)
            yield entry if times == 1 else as_repeat(entry, f"{entry.key} (again {times})")


def as_repeat(entry: Entry[T], key: str) -> Entry[T]:
    """A repeat would share the first one's idempotency key, so it is a poison unit."""
    fault = f"An earlier unit has the key {entry.key!r} too. Skip this unit, or make key= unique."
    return replace(entry, key=key, fault=fault)


def first_key(key: str) -> str:
    """The key that `key` is a repeat of, or else `key`."""
    return re.sub(r" \(again \d+\)$", "", key)


def is_real(key: str) -> bool:
    """Whether `key` is an item's own, and not one made up for a malformed or repeated item."""
    return not key.startswith("#") and first_key(key) == key


def with_key(entry: Entry[T], key: Callable[[Any], object]) -> Entry[T]:
    """An item that has no key is a poison unit, and not the end of its source."""
    fault = entry.fault
    try:
        if not fault:
            return replace(entry, key=key_of(key, entry.item))
    except UsageError as error:
        fault = str(error)
    except Exception as error:
        fault = f"key= raised {type(error).__name__}: {error}"
    return replace(entry, key=f"#{entry.key}", fault=fault)
