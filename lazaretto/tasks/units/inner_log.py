"""Storing and reading the saves and inner steps of a stage's units, from any thread."""

import threading
from functools import lru_cache
from typing import Any

from lazaretto.model import events as ev
from lazaretto.tasks.run.run import Run


class InnerLog:
    """Writes saves and inner steps. Those added during one write share the next record."""

    def __init__(self, run: Run, *, overlapping: bool) -> None:
        """Unless units are `overlapping`, the job's thread does nothing else while one runs."""
        self._run = run
        self._overlapping = overlapping
        self._unwritten: list[ev.InnerEvent] = []
        self._writing = threading.Lock()
        self._record = lru_cache(8)(run.log.reader.read)

    def add(self, event: ev.InnerEvent) -> None:
        self._unwritten.append(event)

    def write(self) -> None:
        """Once this returns, all that was added survives any crash."""
        run = self._run
        with self._writing:
            run.owned.unwind_if_suspended()
            if not (count := len(self._unwritten)):
                return
            if not self._overlapping:  # The unit's input may come from a step that is unsaved.
                run.checkpoints.save()
            run.owned.append(ev.Inner(events=self._unwritten[:count]))
            del self._unwritten[:count]
            run.hooks.wrote_inside(run.state.seq)

    def last_save(self, place: ev.Place) -> tuple[ev.Saved, int] | None:
        """That of the unit or the step at `place`, with its record."""
        inside = self._run.state.inside_of(place)
        if not (seq := inside and inside.saves.get(place.step or "")):
            return None
        return [each for each in self._events(seq, place) if isinstance(each, ev.Saved)][-1], seq

    def finished_step(self, place: ev.Place) -> tuple[ev.StepDone | ev.Action, Any] | None:
        """What has the output of the step at `place`, and that output as JSON data."""
        inside = self._run.state.inside_of(place)
        if not (seq := inside and inside.steps.get(place.step or "")):
            return None
        event = self._record(seq).event
        if not isinstance(event, ev.Action):
            found = (each for each in self._events(seq, place) if isinstance(each, ev.StepDone))
            done = next(found)
            return done, self._run.log.reader.values.read(done.data, seq)
        assert event.data
        return event, self._run.log.reader.values.read(event.data, seq)

    def _events(self, seq: int, place: ev.Place) -> list[ev.InnerEvent]:
        record = self._record(seq).event
        assert isinstance(record, ev.Inner)
        wanted = place.step, place.key
        return [each for each in record.events if (each.place.step, each.place.key) == wanted]
