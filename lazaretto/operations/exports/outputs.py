"""One stage's outputs: all of them, a page of them, or that of one unit."""

import heapq
from collections.abc import Iterator
from itertools import chain, groupby, islice, takewhile
from operator import attrgetter
from typing import Any, NamedTuple

from lazaretto.errors import Refused
from lazaretto.evidence.masking import storable
from lazaretto.model.events import Place
from lazaretto.model.records import untagged
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import Located, UnitRow, done_after, done_early, done_with_key, rows
from lazaretto.storage.log.writer import Log

_NUMBER = attrgetter("unit")
_VERDICTS = {"park": "it is parked", "defer": "it is deferred"}


class OutputPage(NamedTuple):
    """Some units that are done, in order."""

    units: list[Located]
    has_earlier: bool
    has_later: bool


class Lookup(NamedTuple):
    """The unit that was asked for, or a sentence that says why it has no output."""

    unit: Located | None
    why_not: str = ""

    def row(self) -> dict[str, Any]:
        if not self.unit:
            raise Refused(self.why_not)
        return _row(self.unit.unit, self.unit.key, self.unit.read())


class StageOutputs:
    """The outputs as they were when `log` was read. Any one thread at a time may use it.

    Attributes:
        job: the job's state.
        is_known: whether the stage has stored anything.
        done, skipped: how many units are, with those of shards that are still at work.
    """

    def __init__(self, log: Log, name: str) -> None:
        stage = log.state.stages.get(name)
        self.job = log.state
        self.name = name
        self.is_known = stage is not None
        self.is_finished = bool(stage and stage.sealed)
        self.total = stage.total if stage else None
        self._logs = [log]
        self._holders = [log] if stage else []
        if stage and stage.sharded and not stage.sealed:
            shards = [*Catalog(log.reader.store).views(stage.children)]
            self._logs += shards
            self._holders = [shard for shard in shards if name in shard.state.stages]
        self._stages = [each.state.stages[name] for each in self._holders]
        self.done = sum(each.done + len(each.early) for each in self._stages)
        self.skipped = sum(len(each.skipped) for each in self._stages)

    @property
    def is_reached(self) -> bool:
        """Whether the log tells of the stage, if only by a failure."""
        failed = self.job.failed_places.values()
        return self.is_known or any(each.place.stage == self.name for each in failed)

    def all(self) -> Iterator[dict[str, Any]]:
        """Yield `{unit, key, output}` for each unit that is done, in order."""
        self._check_reached()

        def of(log: Log) -> Iterator[UnitRow]:
            early = (
                UnitRow(e.unit, e.key, e.read(), "done", 0) for e in done_early(log, self.name)
            )
            return chain(rows(log, self.name), early)

        found = heapq.merge(*map(of, self._holders), key=_NUMBER)
        return (_row(each.unit, each.key, each.output) for each in found if each.outcome == "done")

    def page_after(self, number: int, size: int) -> OutputPage:
        """Return the first `size` units whose numbers are higher."""
        groups = [*islice(self._by_number(number), size + 1)]
        return OutputPage([*chain(*groups[:size])], number > 0, len(groups) > size)

    def page_before(self, number: int | None, size: int) -> OutputPage:
        """Return the last `size` units whose numbers are lower, or with None the last of all."""
        passed = max((each.cursor.unit for each in self._stages), default=0)
        start = passed if number is None else min(passed, number - 1)
        # Units without an output leave gaps, so it is not known how far back the page begins.
        reach = size + 1
        while True:
            after = max(0, start - reach)
            found = self._by_number(after)
            groups = [*takewhile(lambda group: number is None or group[0].unit < number, found)]
            if len(groups) > size:
                return OutputPage([*chain(*groups[-size:])], True, number is not None)
            if not after:
                return self.page_after(0, size)
            reach *= 4

    def with_number(self, number: int) -> Lookup:
        self._check_reached()
        first = next(self._by_number(number - 1), None)
        if first and first[0].unit == number:
            return Lookup(first[0])
        return Lookup(None, f'Stage "{self.name}" has no output of unit {number}.')

    def with_key(self, key: str) -> Lookup:
        """Find the unit that has `key`, or else `key` without the spaces that a paste may add."""
        self._check_reached()
        key = storable(key)
        trimmed = key.strip() or key
        for each in dict.fromkeys([key, trimmed]):
            if found := self._with_exact_key(each):
                return found
        stage = f'Stage "{self.name}"'
        if self.is_finished:
            return Lookup(None, f'{stage} has no unit with the key "{trimmed}".')
        why = "was not done when the job ended" if self.job.ending else "is not done yet"
        return Lookup(
            None,
            f'{stage} has no output for the key "{trimmed}": that unit {why}, or does not exist.',
        )

    def _with_exact_key(self, key: str) -> Lookup | None:
        """Return the unit's output or its failure, or None if the stage knows of neither."""
        if why_not := self._failure_of(key):
            return Lookup(None, why_not)
        # Where items have no keys of their own, a key is its unit's number.
        if key.isdecimal() and len(key) < 19:
            guess = self.with_number(int(key))
            if guess.unit and guess.unit.key == key:
                return guess
        for log in self._holders:
            if unit := done_with_key(log, self.name, key):
                return Lookup(unit)
        return None

    def _failure_of(self, key: str) -> str | None:
        """Say why the unit has no output, if the states alone tell that."""
        unit = f'The unit with the key "{key}"'
        if any(key in each.early for each in self._stages):
            return None
        if any(key in each.skipped for each in self._stages):
            return f"{unit} was skipped, so it has no output."
        place = Place(part="unit", stage=self.name, key=key)
        for log in self._logs:
            if not (failed := log.state.failed_places.get(place.id)):
                continue
            if failed.fate == "skip":
                return f"{unit} was skipped, so it has no output."
            if failed.fate == "raise" or self.job.ending:
                return f"{unit} has failed, so it has no output. {failed.detail}"
            why = _VERDICTS.get(failed.fate or "", "it is to be tried again")
            return f"{unit} is not done yet: {why}. {failed.detail}".strip()
        return None

    def _by_number(self, after: int) -> Iterator[list[Located]]:
        """Yield the units grouped by number, since two shards can have given one number out."""
        found = (done_after(log, self.name, after) for log in self._holders)
        return ([*group] for _, group in groupby(heapq.merge(*found, key=_NUMBER), _NUMBER))

    def _check_reached(self) -> None:
        if not self.is_reached:
            known = ", ".join([*self.job.stages][:20]) or "none yet"
            raise Refused(
                f'Job {self.job.id} has no outputs of "{self.name}". Its stages: {known}.'
            )


def _row(unit: int, key: str, output: Any) -> dict[str, Any]:
    return {"unit": unit, "key": key, "output": untagged(output)}
