"""Finds the item of a unit that was deferred or skipped, once that has been released."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lazaretto.model.parts import PlaceFailures
from lazaretto.sources.base import (
    BuiltIn,
    Entry,
    Source,
    as_repeat,
    checked_entry,
    first_key,
    read_from,
)
from lazaretto.sources.iterable import Positional

GONE = "This unit cannot be found where it was in the source. Patch, supply or skip it."
# How far past its old place it is looked for.
_SEARCH = 10_000
# Up to so many entries are read past, where the source could also seek.
_READ_ON = 200


class ReleasedUnits:
    """Finds a stage's released units in order, in one pass over a source that has not changed."""

    def __init__(self, source: Source[Any], reached: int, *, changed: bool) -> None:
        """Begin a search in a stage whose cursor is at unit `reached`."""
        self._source = source
        self._reached = reached
        self._changed = changed
        # A reading that has come as far as this unit.
        self._entries: Iterator[Entry[Any]] = iter(())
        self._passed: int | None = None

    def find(self, failed: PlaceFailures) -> Entry[Any]:
        """Return a released unit's entry, or one whose fault is `GONE`."""
        found = self._read_on(failed)
        return found or _search(self._source, failed, self._reached, changed=self._changed)

    def _read_on(self, failed: PlaceFailures) -> Entry[Any] | None:
        before = failed.before
        number = failed.place.unit or 0
        assert before
        if self._changed or before.skip or number <= before.unit:
            return None
        # An iterable has no way to its cursor but from its start.
        near = self._reached if isinstance(self._source, Positional) else _READ_ON
        if self._passed is None or not 0 <= before.unit - self._passed <= near:
            self._entries = read_from(self._source, before.position, changed=False)
            self._passed = before.unit
        entry = next(islice(self._entries, number - self._passed - 1, None), None)
        entry = entry and checked_entry(entry)
        is_it = entry and (entry.key, entry.mark) == (failed.place.key, failed.mark)
        self._passed = number if is_it else None
        return entry if is_it else None


def _search(
    source: Source[Any], failed: PlaceFailures, reached: int, *, changed: bool
) -> Entry[Any]:
    assert failed.before and failed.place.key is not None
    key = failed.place.key
    gone = Entry(key, None, 0, fault=GONE)
    entries = read_from(source, failed.before.position, changed=changed)
    nearby = map(checked_entry, islice(entries, failed.before.skip, failed.before.skip + _SEARCH))
    # A shard's cursor may have stopped short of other shards' units.
    between = max(0, (failed.place.unit or 0) - failed.before.unit - 1) if failed.mark else 0
    first = next(islice(nearby, between, None), gone)
    if first.mark is None:
        found = next((e for e in chain([first], nearby) if e.key in (key, first_key(key))), gone)
    elif first.mark == failed.mark or _was_mended(failed, nearby, reached):
        found = first
    else:
        found = gone
    if found is gone and isinstance(source, BuiltIn) and source.can_move:
        found = next((e for e in map(checked_entry, source.read(None)) if e.key == key), gone)
    return as_repeat(found, key) if key != found.key == first_key(key) else replace(found, key=key)


def _was_mended(failed: PlaceFailures, following: Iterator[Entry[Any]], reached: int) -> bool:
    """Return whether an item that differs stands between the neighbours of the old one."""
    if failed.landmark:
        distance, mark = failed.landmark
        return [entry.mark for entry in islice(following, distance - 1, distance)] == [mark]
    return sum(1 for _ in following) == reached - (failed.place.unit or 0)
