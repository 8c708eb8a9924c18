"""Any iterable as a source. A resume reads it again up to the cursor, and checks it on the way."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.tasks.codec import type_name
from lazaretto.tasks.sources.alignment import realign
from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.sources.identity import identity
from lazaretto.tasks.sources.keys import SeenKeys, with_key

T = TypeVar("T")

# How far from its old place the last finished item is looked for, to say what differs.
_NEARBY = 1000


class Position(NamedTuple):
    passed: int = 0
    # Of all the items that were passed, and of the last; or of their keys, under `key=`.
    digest: str = ""
    last: str = ""
    # The last key given out. It is `passed` until a change is accepted, and is never given twice.
    number: int = 0


class Positional(Source[T]):
    def __init__(self, items: Iterable[T], *, again: bool = False) -> None:
        """With `again`, it will be read more than once."""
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
        self._items = list(items) if again and isinstance(items, Iterator) else items
        self._key: Callable[[T], object] | None = None

    @property
    def reference(self) -> str:
        return "iterable"

    def keyed_by(self, key: Callable[[Any], object]) -> "Positional[T]":
        self._key = key
        return self

    def total(self) -> int | None:
        return len(self._items) if isinstance(self._items, Sized) else None

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        was = Position(*cursor or ())
        entries = self._entries(was.number - was.passed)
        cursors = (each.cursor for each in entries)
        passed = deque(islice(cursors, was.passed), maxlen=_NEARBY)
        now = Position(*passed[-1]) if passed else Position()
        if now[:2] != was[:2]:
            nearby = chain(passed, islice(cursors, _NEARBY))
            marks = chain([""] * (now.passed - len(passed)), (each[2] for each in nearby))
            raise SourceChanged(realign(marks, was.passed, was.last)[1])
        return entries

    def read_changed(self, cursor: Any) -> Iterator[Entry[T]]:
        if isinstance(self._items, Iterator):
            self._items = list(self._items)
        was = Position(*cursor)
        passed = realign((each.cursor[2] for each in self._entries(0)), was.passed, was.last)[0]
        return islice(self._entries(was.number - passed), passed, None)

    def _entries(self, shift: int) -> Iterator[Entry[T]]:
        return SeenKeys().unique(self._marked(shift)) if self._key else self._marked(shift)

    def _marked(self, shift: int) -> Iterator[Entry[T]]:
        digest = ""
        for count, item in enumerate(self._items, 1):
            entry = Entry(str(count + shift), item, None)
            entry = with_key(entry, self._key) if self._key else entry
            mark = identity((entry.fault or entry.key) if self._key else item)
            digest = identity(mark, salt=digest)
            yield replace(entry, cursor=[count, digest, mark, count + shift], mark=mark)
