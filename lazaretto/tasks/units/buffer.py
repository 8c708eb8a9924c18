"""The outcomes that a stage has not saved yet, and the checkpoint that they become."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from lazaretto.model.events import Checkpoint, Cursor, Place, Settled, Span
from lazaretto.model.tagged import is_tagged
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoint_policy import CAREFUL_UNITS
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import Declaration, Unit, audit_of, usd_in

# Up to this many units are listed one by one, and more go into a span.
_LISTED = 8
# When a checkpoint is written whatever the work has cost. A list stays in its record.
MOST_BYTES, _MOST_UNITS = 8 * 2**20, 100_000
_MOST_LISTED_BYTES = 256 * 2**10


@dataclass
class Origin:
    """Where a stage's units come from, as far as its checkpoints tell."""

    reference: str = ""
    total: int | None = None
    copied: bool = False

    def notice(self) -> str:
        """What operators should know of how they were read."""
        return ""


class CheckpointBuffer:
    def __init__(self, run: Run, stage: str, options: StageOptions, origin: Origin) -> None:
        self._run, self._stage, self._options, self._origin = run, stage, options, origin
        known = run.state.stages.get(stage)
        # The cursor as it will be once all this is saved.
        self._began = known.cursor if known else Cursor()
        self.passed, self.position = self._began.unit, self._began.position
        self._streak = self._after_plain = 0
        self._clear()

    def _clear(self) -> None:
        self.numbers: list[int] = []
        self.keys: list[str] = []
        # JSON data, or the whole of what is to be stored where there is more to it than that.
        self.outputs: list[Any] = []
        self.early: list[Settled] = []
        self._declarations: list[Declaration] = []
        self.size = self.worked = 0
        self.seconds = self._usd = 0.0
        self._listed = self._options.concurrency > 1

    def add(self, number: int, key: str, output: Any, size: int) -> None:
        self.numbers.append(number)
        self.keys.append(key)
        self.outputs.append(output)
        self.size += size

    def add_settled(self, unit: Settled, size: int = 0) -> None:
        self.add(unit.unit, unit.key, unit, size)
        self._listed = True

    def copy(self, number: int, key: str, output: Any, *, skipped: bool = False) -> None:
        """Add the next of many outcomes that another job has come to."""
        self.passed = number
        if skipped:
            self.add_settled(Settled(unit=number, key=key, outcome="skipped"))
        else:
            self.add(number, key, output, len(to_json(output)))

    def charge(self, unit: Unit, seconds: float) -> None:
        """Count what a call that went well has cost."""
        cost, cadence, count = self._options.cost, self._run.cadence, len(unit.batch)
        if (usd := usd_in(unit._declarations)) is None:
            usd = (cost.usd or 0) * count
        self._declarations += (note for note in unit._declarations if not isinstance(note, float))
        self.worked, self.seconds, self._usd = (
            self.worked + count,
            self.seconds + seconds,
            self._usd + usd,
        )
        cadence.declared_ms += (cost.ms or 0) * count
        cadence.usd += usd

    @property
    def full(self) -> bool:
        if len(self._declarations) >= CAREFUL_UNITS:
            return True
        few = self._listed or self._run.state.suspect
        if len(self.numbers) + len(self.early) >= (CAREFUL_UNITS if few else _MOST_UNITS):
            return True
        return self.size >= (_MOST_LISTED_BYTES if self._listed else MOST_BYTES)

    def save(self, split: Place | None = None) -> None:
        """Once this returns, all that was added survives any crash, and so do earlier steps."""
        self._run.save(self.close(split=split) if self.numbers or self.early or split else None)

    def close(self, *, sealed: bool = False, split: Place | None = None) -> Checkpoint:
        """The checkpoint for all that was added, which the caller has to save."""
        run, options = self._run, self._options
        units, span = self._rows()
        set_aside = sum(unit.outcome != "done" for unit in units)
        run.cadence.worked(self.worked + set_aside, self.seconds)
        known, notice = run.state.stages.get(self._stage), self._origin.notice()
        notice = "" if known and known.notice == notice else notice
        settled = not (set_aside or sealed or run.unsaved or notice)
        plain = settled and self.numbers[-1:] == [self.passed]
        self._streak = self._streak + 1 if plain and run.state.seq == self._after_plain else 0
        self._after_plain = run.state.seq + 1 if plain else 0
        # A map is saved whole when it ends, so no run can have got past that with work unsaved.
        goes_on = self._origin.reference in ("step", "loop") or not sealed
        cursor = Cursor(
            unit=self.passed,
            source=self._origin.reference,
            position=from_json(to_json(self.position)),
            marked=is_tagged(self.position),
        )
        checkpoint = Checkpoint(
            stage=self._stage,
            after=None if self._stage in run.state.stages else run.previous,
            units=units,
            span=span,
            early=[unit for unit in self.early if unit.unit > self.passed],
            cursor=self._began if self._began.skip and self._began.unit == self.passed else cursor,
            total=self._origin.total,
            sealed=sealed,
            streak=self._streak,
            ms=float(f"{self.seconds * 1000:.3g}"),
            usd=self._usd,
            audit=audit_of(self._declarations, run.options.governance),
            copied=self._origin.copied,
            split=split,
            notice=notice,
            wary=run.state.suspect and goes_on and run.cadence.within_reach(options),
        )
        self._clear()
        return checkpoint

    def _rows(self) -> tuple[list[Settled], Span | None]:
        numbers, keys, keep = self.numbers, self.keys, self._run.log.reader.values.keep
        known = self._run.state.stages.get(self._stage)
        if self._listed or len(numbers) <= _LISTED or (known and known.early):
            rows = zip(numbers, keys, self.outputs, strict=True)
            return [
                out if isinstance(out, Settled) else Settled(unit=n, key=key, **vars(keep(out)))
                for n, key, out in rows
            ], None
        columns: dict[str, Any] = {"outputs": self.outputs}
        if numbers[-1] - numbers[0] >= len(numbers):
            columns["units"] = numbers
        if keys != [*map(str, numbers)]:
            columns["keys"] = keys
        span = Span(first=numbers[0], last=numbers[-1], count=len(numbers), **vars(keep(columns)))
        return [], span
