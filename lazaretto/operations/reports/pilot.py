"""What a job that is paused after its pilot has to show: its first outputs, and the forecast."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from heapq import merge
from itertools import islice
from operator import add
from typing import Any, NamedTuple

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import as_text, duration
from lazaretto.model import events as ev
from lazaretto.model.forecast import PER_UNITS, Estimate, Forecast, Sample, forecast
from lazaretto.model.records import untagged
from lazaretto.storage.log.rows import done_after
from lazaretto.storage.log.writer import Log

_UNITS_SHOWN = 10
_LONGEST_SHOWN = 300


class FirstOutput(NamedTuple):
    """A unit's number, and its input and output as masked and shortened text."""

    unit: int
    input: str
    output: str


class PilotReport:
    """Reads a pilot's records.

    Attributes:
        forecast: that for the whole stage.
        outputs: those of the first units.
    """

    def __init__(self, job: Log, logs: list[Log], pilot: ev.Pilot, masker: Masker) -> None:
        """`logs` are those in which the units ran: the job's own, or its shards'."""
        self._pilot = pilot
        self._samples = defaultdict[int, Sample](Sample)
        self._inputs: dict[str, Any] = {}
        logs = [log for log in logs if pilot.stage in log.state.stages]
        poisoned = 0
        for log in logs:
            self._read(log)
            poisoned += self._count_poisoned(log)
        spent = sum(log.state.usd for log in {job, *logs}) - job.state.usd_allowed_from
        left = pilot.budget and (job.state.budget or pilot.budget) - spent
        taken = reduce(
            ev.Reused.plus, (e.state.stages[pilot.stage].reused for e in logs), ev.Reused()
        )
        reused = Sample(taken.units, taken.usd, taken.ms / 1000)
        self.forecast = forecast(pilot, [*self._samples.values()], reused, poisoned, left)
        done = merge(*(done_after(log, pilot.stage, 0) for log in logs), key=lambda e: e.unit)
        # No input is kept of a unit that was reused, or whose outcome came from a receipt.
        shown = (each for each in done if each.key in self._inputs or not self._inputs)
        self.outputs = [
            FirstOutput(
                each.unit,
                _shortened(self._inputs.get(each.key, masker.text(f"(key {each.key})"))),
                _shortened(masker.preview(untagged(each.read()))),
            )
            for each in islice(shown, min(_UNITS_SHOWN, len(self._inputs) or _UNITS_SHOWN))
        ]

    def _read(self, log: Log) -> None:
        state = log.state
        name = self._pilot.stage
        ends = (each.last for each in state.stages.values() if each.sealed)
        first = min(state.stages[name].first, max([1, state.restarts.get(name, 0), *ends]))
        for record in log.reader.scan(state, first, state.seq):
            for event in ev.spendings(record.event):
                if ev.stage_of(event) == name:
                    self._note(event)

    def _note(self, event: ev.Spending) -> None:
        if isinstance(event, ev.Checkpoint):
            for tried in event.tried:
                seconds = tried.ms / 1000, tried.limit_ms / 1000
                self._add(tried.unit, Sample(tried.count, tried.usd, *seconds))
                self._inputs |= tried.inputs
        elif place := getattr(event, "place", None) or getattr(event, "split", None):
            took = event.evidence.seconds if isinstance(event, ev.Failure) else 0
            wait = getattr(event, "wait", None)
            # Beside others, a unit that waits holds nothing up.
            waited = wait.seconds if wait and self._pilot.at_once == 1 else 0
            self._add(place.unit or 0, Sample(0, event.usd, (took or 0) + (waited or 0)))

    def _add(self, unit: int, more: Sample) -> None:
        self._samples[unit] = Sample._make(map(add, self._samples[unit], more))

    def _count_poisoned(self, log: Log) -> int:
        failed = log.state.failed_units(self._pilot.stage)
        units = {each.place.unit or 0 for each in failed if each.fate}
        units.update(log.state.stages[self._pilot.stage].skipped.values())
        for unit in units:
            self._add(unit, Sample(1))
        return len(units)


def _shortened(value: Any) -> str:
    text = as_text(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def forecast_title(found: Forecast) -> str:
    if found.units is None:
        return f"Forecast for each {PER_UNITS:,} units, since their number is not known"
    return f"Forecast for {'about' if found.is_estimate else 'all'} {found.units:,} units"


def forecast_rows(found: Forecast) -> Iterator[tuple[str, str, str]]:
    """Yield the name of each amount, what is expected, and its range."""
    amounts: list[tuple[str, Estimate, Any]] = [
        ("Time", found.seconds, duration),
        ("Money", found.usd, lambda usd: f"${usd:,.{2 if found.usd.expected >= 1 else 4}f}"),
        ("Failures", found.failures, lambda count: f"{count:,.0f}"),
    ]
    for name, amount, words in amounts:
        if name == "Money" and not amount.high:
            yield name, "none recorded", "see cost= and current_unit().spent()"
        else:
            yield name, words(amount.expected), f"{words(amount.low)} to {words(amount.high)}"


def forecast_basis(found: Forecast) -> str:
    return (
        f"This rests on the first {found.pilot:,} units, and not on a random sample. If later ones "
        f"differ, the truth may lie outside these ranges. {found.note}"
    ).strip()
