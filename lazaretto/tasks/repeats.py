"""Noticing a key that a stage has used before, in this run or in an earlier one."""

from typing import Any

from lazaretto.model.events import Checkpoint
from lazaretto.tasks.run import Run
from lazaretto.tasks.sources.base import Entry
from lazaretto.tasks.sources.keys import SeenKeys, as_repeat, first_key

# Reading every checkpoint would make a resume as long as the job is old.
_RECORDS_RECALLED = 1000


class Repeats:
    def __init__(self, run: Run, name: str, *, counting: bool) -> None:
        state, stage, troubles = run.state, run.state.stages.get(name), run.state.troubles_in(name)
        self._failed_as = {each.place.unit: each.place.key for each in troubles}
        self._set_aside = {each.place.key for each in troubles if each.before}
        self._seen = SeenKeys() if counting else None
        if self._seen and stage:
            first = max(stage.first, stage.last - _RECORDS_RECALLED)
            for record in run.log.history.scan(state, first, stage.last):
                if isinstance(event := record.event, Checkpoint) and event.stage == name:
                    for unit in event.units:
                        self._seen.count(unit.key)

    def checked(self, entry: Entry[Any], number: int) -> Entry[Any]:
        seen = self._seen is not None and self._seen.count(entry.key) > 1
        known = self._failed_as.get(number)
        if known and first_key(known) == entry.key != known:
            return as_repeat(entry, known)
        if seen or entry.key in self._set_aside:
            return as_repeat(entry, f"{entry.key} (again {number})")
        return entry
