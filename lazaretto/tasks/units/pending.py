"""Holds a unit that has no outcome yet, and the call that is to give it one.

The unit has a copy of its item as the source gave it, so that a later attempt gets it unchanged.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from time import monotonic
from typing import Any, NamedTuple

from lazaretto.model.events import Place, Settled
from lazaretto.sources.base import Entry
from lazaretto.tasks.unit import Unit, running
from lazaretto.tasks.units.reused import Earlier
from lazaretto.values.copies import NO_COPY

# An output as JSON data, or else the whole of what is to be stored; and its size in bytes.
Output = tuple[Any, int]


@dataclass(slots=True)
class Pending:
    """An item of the source, with its number in the stage and what the log knows of it."""

    stage: str
    number: int
    entry: Entry[Any]
    # See `Place`.
    digest: str = ""
    keyed: str = ""
    # It may have killed a process, or an operator has acted on it: nothing else may be running or
    # unsaved.
    alone: bool = False
    # For one that is alone: how many of the next units may share its call, if they are too.
    followers: int = 0
    # It was skipped or deferred, and the cursor is past it.
    is_behind_cursor: bool = False
    # It has failed before, or its source has found fault with it.
    has_history: bool = False
    # Its item as the source gave it.
    pristine: Any = NO_COPY
    # Its outcome and the stored size of that, while it waits for those before it to finish.
    outcome: tuple[Settled, int] | None = None
    # It was done ahead of its turn, by an earlier run.
    saved: Settled | None = None
    earlier: Earlier | None = None
    _place: Place | None = None

    @property
    def is_new(self) -> bool:
        """Return whether it has no past, and no outcome without a call."""
        return not (self.has_history or self.saved or (self.earlier and self.earlier.is_reused))

    @property
    def place(self) -> Place:
        if self._place is None:
            self._place = Place(
                part="unit",
                stage=self.stage,
                unit=self.number,
                key=self.entry.key,
                mark=self.entry.mark,
                digest=self.digest,
                keyed=self.keyed,
                stamp=_stamp(self.entry.item),
            )
        return self._place


def _stamp(item: Any) -> str:
    """See `Place.stamp`. The arguments of a step are a tuple."""
    stamp = ""
    for each in item if type(item) is tuple else (item,):
        if isinstance(each, Path):
            with suppress(OSError, ValueError):
                found = each.stat()
                stamp += f"{found.st_size}@{found.st_mtime_ns} " * S_ISREG(found.st_mode)
    return stamp


class Slot(NamedTuple):
    """Under `transaction=`: the row for a commit's receipt, and the unit before its first one."""

    number: int = 0
    follows: int = 0


class UnitCall:
    """One call of a stage's function: for one unit or, under `batch_size`, for several.

    Inside `with call:` it is the current unit, and an exception becomes its `error`. So a failure
    is an outcome like any other, on whichever thread it happens, until it is judged.

    Attributes:
        batch: its units.
        unit: what `current_unit()` gives.
        args: the items of its units, or the arguments of a step.
        outputs: one for each unit, once it has gone well.
        has_position: whether it has a position of its own.
        made: whether the function was really called. An operator may have given the output.
        fingerprint: that of its error, once that has been judged.
        due, waits_for: until when it is to wait, on the run's clock, and why.
        is_ready: all that comes before it has been done, but for being admitted by its limits.
        weights: what it counts towards each of those.
        pauses: once they have admitted it, the pause of each that it is a probe for, or 0.
        is_patched: its arguments are an operator's, and not the source's.
        is_half: it is part of a batch that has raised.
        has_failed_here, was_put_off: what came of the call before it, in this run.
        slot: where its receipt goes, under `transaction=`.
    """

    outputs: Sequence[Output] = ()
    error: BaseException | None = None
    seconds = 0.0
    has_position = False
    made = False
    fingerprint = ""
    due = 0.0
    waits_for = ""
    is_ready = False
    weights: Sequence[float] = ()
    pauses: Sequence[int] = ()
    is_patched = False
    is_half = False
    has_failed_here = False
    was_put_off = False
    slot = Slot()

    def __init__(self, batch: Sequence[Pending], unit: Unit, args: tuple[Any, ...]) -> None:
        self.batch = batch
        self.unit = unit
        self.args = args

    def __enter__(self) -> None:
        self._token = running.set(self.unit)
        self._began = monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.seconds = monotonic() - self._began
        self.error = error
        running.reset(self._token)
        return True

    @property
    def place(self) -> Place:
        first = self.batch[0].place
        if len(self.batch) == 1:
            return first
        return first.model_copy(update={"last": self.batch[-1].number})
