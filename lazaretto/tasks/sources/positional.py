"""Any iterable as a source. A resume reads it again up to the cursor, and checks it on the way."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any, TypeVar

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.tasks.codec import type_name
from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.sources.identity import identity
from lazaretto.tasks.sources.keys import SeenKeys, key_of

T = TypeVar("T")


class Positional(Source[T]):
    """Its cursor is how many items are behind it, and a digest of them or of their keys."""

    def __init__(self, items: Iterable[T], key: Callable[[T], object] | None) -> None:
        if isinstance(items, set | frozenset):
            raise UsageError(
                "A set cannot be mapped over: its order differs between processes, so a resume "
                "would pass over some items and repeat others. Use sorted(items)."
            )
        if isinstance(items, str | bytes):
            raise UsageError(
                f"job.map was given one {type_name(items)} as its items, and would run once for "
                "each character. Use a list, or sources.files(folder) for a folder."
            )
        self._items, self._key = items, key

    @property
    def reference(self) -> str:
        return "iterable"

    def total(self) -> int | None:
        return len(self._items) if isinstance(self._items, Sized) else None

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        entries = SeenKeys().unique(self._entries()) if self._key else self._entries()
        if cursor:
            found = [0, ""]
            for entry in islice(entries, cursor[0]):
                found = entry.cursor
            if found != cursor:
                raise SourceChanged(_difference(cursor, found))
        return entries

    def _entries(self) -> Iterator[Entry[T]]:
        digest = ""
        for count, item in enumerate(self._items, 1):
            key = key_of(self._key, item) if self._key else str(count)
            digest = identity(key if self._key else item, salt=digest)
            yield Entry(key, item, [count, digest])


def _difference(was: list[Any], now: list[Any]) -> str:
    if now[0] < was[0]:
        return f"{was[0]} items were finished, but the source now has only {now[0]}."
    return f"The first {was[0]} items of the source are not the ones that were finished."
