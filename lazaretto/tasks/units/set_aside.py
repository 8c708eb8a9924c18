"""Finding the item of a unit that was deferred or skipped, now that it has been released."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from lazaretto.model.parts import PlaceFailures
from lazaretto.sources.base import BuiltIn, Source
from lazaretto.sources.entry import Entry
from lazaretto.sources.keys import as_repeat, first_key
from lazaretto.tasks.units.entries import checked, read_from

GONE = "This unit cannot be found where it was in the source. Patch, supply or skip it."
# How far past its old place it is looked for.
_SEARCH = 10_000


def find_again(
    source: Source[Any], failed: PlaceFailures, reached: int, *, changed: bool
) -> Entry[Any]:
    """Its entry, or one whose fault is `GONE`. The stage's cursor is at unit `reached`."""
    assert failed.before and failed.place.key is not None
    key = failed.place.key
    gone = Entry(key, None, 0, fault=GONE)
    entries = read_from(source, failed.before.position, changed=changed)
    nearby = map(checked, islice(entries, failed.before.skip, failed.before.skip + _SEARCH))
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
        found = next((e for e in map(checked, source.read(None)) if e.key == key), gone)
    return as_repeat(found, key) if key != found.key == first_key(key) else replace(found, key=key)


def _was_mended(failed: PlaceFailures, following: Iterator[Entry[Any]], reached: int) -> bool:
    """Whether an item that differs stands between the neighbours of the old one."""
    if failed.landmark:
        distance, mark = failed.landmark
        return [entry.mark for entry in islice(following, distance - 1, distance)] == [mark]
    return sum(1 for _ in following) == reached - (failed.place.unit or 0)
