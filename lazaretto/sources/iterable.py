"""Makes a source of any iterable, and finds the place to go on from if its items have changed.

A resume reads the iterable again up to the cursor, and checks it on the way.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar, cast
from zlib import crc32

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.sources.base import (
    BLOCK_SIZE,
    Block,
    Entry,
    InBlocks,
    SeenKeys,
    Source,
    positions_from,
    with_key,
)
from lazaretto.values.annotations import type_name
from lazaretto.values.digest import essence

T = TypeVar("T")

# How far from its old place the last finished item is looked for, to say what differs.
_NEARBY = 1000


class IterableCursor(NamedTuple):
    """How many items were read, with checksums that tell whether they are still the same."""

    passed: int = 0
    # Of all the items that were passed, and of the last; or of their keys, under `key=`.
    digest: str = ""
    last: str = ""
    # The last key given out. It is `passed` until a change is accepted, and is never given twice.
    number: int = 0


class Positional(Source[T]):
    """A plain iterable as a source. Without `key=`, an item's key is its position."""

    def __init__(self, items: Iterable[T], *, again: bool = False) -> None:
        """Take the items, which with `again` will be read more than once."""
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
        self._items = _listed(items) if again and isinstance(items, Iterator) else items
        self._key: Callable[[T], object] | None = None

    @property
    def reference(self) -> str:
        return "iterable"

    def keyed_by(self, key: Callable[[Any], object]) -> "Positional[T]":
        self._key = key
        return self

    @property
    def _formula(self) -> str:
        """Return a range's start and step, so that it needs no digest and no reading."""
        items = self._items
        return (
            f"{items.start:x}+{items.step:x}" if isinstance(items, range) and not self._key else ""
        )

    def total(self) -> int | None:
        return len(self._items) if isinstance(self._items, Sized) else None

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        was = IterableCursor(*cursor or ())
        digest = _digest()
        shift = was.number - was.passed
        recent = deque[bytes](maxlen=_NEARBY)
        if self._key:
            entries = self._entries(iter(self._items), digest, shift)
            last = deque(islice(entries, was.passed), maxlen=_NEARBY)
            count = last[-1].cursor[0] if last else 0
            marks = [each.mark or "" for each in last]
        elif isinstance(self._items, range):
            passed = self._items[: was.passed]
            count = len(passed)
            marks = [hex(crc32(essence(n))) for n in passed[-_NEARBY:]]
            entries = self._entries(
                iter(cast(Iterable[T], self._items[count:])), digest, shift, count
            )
        else:
            # In bulk, and with no entries made: a resume may have a million to pass.
            items = iter(self._items)
            count = 0
            while some := [*map(essence, islice(items, min(_NEARBY, was.passed - count)))]:
                digest.update(b"".join(some))
                recent.extend(some)
                count += len(some)
            entries = self._entries(items, digest, shift, count)
            marks = [hex(crc32(each)) for each in recent]
        if was.passed and (count, self._formula or digest.hexdigest()) != was[:2]:
            following = (each.mark or "" for each in islice(entries, _NEARBY))
            nearby = chain([""] * (count - len(marks)), marks, following)
            raise SourceChanged(realign(nearby, was.passed, was.last)[1])
        return entries

    def read_changed(self, cursor: Any) -> Iterator[Entry[T]]:
        if isinstance(self._items, Iterator):
            self._items = _listed(self._items)
        was = IterableCursor(*cursor)
        marks = (each.mark or "" for each in self._entries(iter(self._items), _digest(), 0))
        passed = realign(marks, was.passed, was.last)[0]
        return islice(
            self._entries(iter(self._items), _digest(), was.number - passed), passed, None
        )

    def _entries(
        self, items: Iterator[T], digest: hashlib.blake2b, shift: int, passed: int = 0
    ) -> Iterator[Entry[T]]:
        if self._key:
            return SeenKeys().unique(self._keyed(items, self._key, digest, shift))
        return InBlocks(self._blocks(items, _Passed(passed, shift, digest, self._formula)))

    def _blocks(self, items: Iterator[T], passed: "_Passed") -> Iterator[Block]:
        is_sequence = isinstance(self._items, list | tuple | range)
        while True:
            some = islice(items, BLOCK_SIZE)
            taken = [*some] if passed.formula else passed.noting(some)
            yield Block(taken, positions_from(passed.first_key), passed.entry, is_sequence)
            if len(taken if isinstance(taken, list) else passed.essences) < BLOCK_SIZE:
                return
            passed = passed.after_block()

    def _keyed(
        self, items: Iterator[T], key: Callable[[T], object], digest: hashlib.blake2b, shift: int
    ) -> Iterator[Entry[T]]:
        for count, item in enumerate(items, 1):
            entry = with_key(Entry(f"{count + shift}", item, None), key)
            digest.update(data := essence(entry.fault or entry.key))
            entry.mark = hex(crc32(data))
            entry.cursor = [count, digest.hexdigest(), entry.mark, count + shift]
            yield entry


class _Passed:
    """Works out the cursor after any item of one block, from what came before the block."""

    def __init__(self, count: int, shift: int, digest: hashlib.blake2b, formula: str) -> None:
        self.first_key = count + shift + 1
        self.formula = formula
        self.essences: list[bytes] = []
        self._count = count
        self._shift = shift
        # So many items, and the digest after them. As a rule the next request is for a later one.
        self._start = self._latest = 0, digest

    def noting(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, each once its essence has been taken."""
        note = self.essences.append
        for item in items:
            note(essence(item))
            yield item

    def entry(self, index: int, item: T) -> Entry[T]:
        mark = hex(crc32(essence(item) if self.formula else self.essences[index]))
        digest = self.formula or self._digest_after(index + 1).hexdigest()
        number = self.first_key + index
        return Entry(f"{number}", item, [number - self._shift, digest, mark, number], mark=mark)

    def after_block(self) -> "_Passed":
        digest = self._digest_after(BLOCK_SIZE)
        return _Passed(self._count + BLOCK_SIZE, self._shift, digest, self.formula)

    def _digest_after(self, count: int) -> hashlib.blake2b:
        latest = self._latest
        known, digest = latest if latest[0] <= count else self._start
        digest = digest.copy()
        digest.update(b"".join(self.essences[known:count]))
        self._latest = count, digest
        return digest


def _listed(items: Iterator[Any]) -> list[Any]:
    """Return an iterator's items as each was when it came, since it may refill one dict or list."""
    return [item.copy() if type(item) in (dict, list) else item for item in items]


def _digest() -> hashlib.blake2b:
    return hashlib.blake2b(digest_size=8)


def realign(marks: Iterable[str], count: int, last: str) -> tuple[int, str]:
    """Return how many items of a changed source to pass over, and what differs, in words.

    `count` items were finished, and `last` marks the last of them. If that one is still there, the
    place is after it; and else after as many items as before.
    """
    best = None
    total = 0
    for total, mark in enumerate(marks, 1):
        if mark == last and (best is None or abs(total - count) < abs(best - count)):
            best = total
        if best is not None and total - count >= abs(best - count):
            break
    done = f"{count} items were finished"
    if best == count:
        return best, f"{done}, and one before the last of them is different now."
    if best is not None:
        return best, f"{done}, and the last of them is now item {best}."
    if total < count:
        return total, f"{done}, but the source now has only {total}."
    return count, f"{done}, and the last of them is different now, or gone."
