"""Notices a key that a stage has used before, in this run or an earlier one."""

from collections.abc import Iterator
from typing import Any

from lazaretto.model.events import Place
from lazaretto.sources.base import (
    Block,
    Entry,
    SeenKeys,
    as_repeat,
    first_key,
)
from lazaretto.storage.log.rows import rows
from lazaretto.storage.log.writer import Log

# Reading every checkpoint would make a resume as long as the job is old.
_RECORDS_RECALLED = 1000
_UNITS_RECALLED = 100_000


def earlier_keys(log: Log, name: str, *, recent: bool) -> Iterator[str]:
    """Yield the keys of the units that the stage has saved."""
    if not (stage := log.state.stages.get(name)):
        return
    each = max(1, stage.done // (stage.last - stage.first + 1))
    first = stage.last - min(_RECORDS_RECALLED, max(1, _UNITS_RECALLED // each)) if recent else 0
    yield from (row.key for row in rows(log, name, (first, 0), outputs=False))


class Repeats:
    """Makes a poison unit of an entry whose key the stage has had."""

    def __init__(self, log: Log, name: str, *, counting: bool) -> None:
        failed_places = log.state.failed_units(name)
        self._failed_as = {each.place.unit: each.place.key for each in failed_places}
        self._log = log
        self._stage = name
        self._left_out = {each.place.key for each in failed_places if each.before}
        self._known_keys = {each.place.key for each in failed_places}
        self._seen = SeenKeys(earlier_keys(log, name, recent=True)) if counting else None

    def checked(self, entry: Entry[Any], number: int) -> Entry[Any]:
        if self._seen is None and not self._log.state.failed_places:
            return entry
        seen = self._seen is not None and self._seen.count(entry.key) > 1
        known = self._failed_as.get(number)
        if known and first_key(known) == entry.key != known:
            return as_repeat(entry, known)
        if seen or entry.key in self._left_out or self._has_failed_before(entry.key):
            return as_repeat(entry, f"{entry.key} (again {number})")
        return entry

    def has_none(self, block: Block) -> bool:
        """Return whether all of a block's keys are new, and count them if so."""
        if not isinstance(keys := block.keys, list):
            return True
        if not self._left_out.isdisjoint(keys):
            return False
        return self._seen is None or self._seen.add_if_all_new(keys)

    def _has_failed_before(self, key: str) -> bool:
        """Return whether a unit that this run has read has failed under that key."""
        if not (failed_places := self._log.state.failed_places) or key in self._known_keys:
            return False
        return Place(part="unit", stage=self._stage, key=key).id in failed_places
