"""Running a parked job as far as its failure, without writing to its real log."""

import bdb
import sys
from collections.abc import Callable, Iterable
from typing import Any

from lazaretto.errors import Refused
from lazaretto.formatting.text import as_text
from lazaretto.model import events as ev
from lazaretto.model.position import Position
from lazaretto.model.records import untagged
from lazaretto.model.summary import Derived
from lazaretto.storage.backends.memory import OverlayStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import FinalRecord, OwnedLog


class Replayed(Derived):
    """The result of running a failed unit again.

    Attributes:
        passed: whether the unit succeeds now.
        detail: what happened, in a sentence.
        cause: how it failed, such as `"exception"` or `"signal"`.
        stack: the traceback of that failure.
        output: what the unit returned, as JSON data, if it passed.
    """

    passed: bool
    detail: str
    cause: ev.Cause | None = None
    stack: str = ""
    output: Any = None


class Checked(Derived):
    """The check of a value. With neither field set, the job did not reach the unit here."""

    passed: bool = False
    refusal: str = ""
    # With an answer's refusal: that of the question as it would be asked again.
    shape: Any = None


class DryRun(Hooks):
    """Runs a job in this process, and stops it at any unit but `place`, or just after that.

    Attributes:
        on_position: is told of each move, for a parent process that enforces limits.
        items: if set, takes the place of the stage's source.
        only_find: if set, the run stops as soon as `args` are known.
        args: the arguments of the unit, once it has been found.
        in_step: whether the unit is in a step, and so not in a map.
    """

    watches_each_unit = True
    retries_mid_run = False

    def __init__(
        self, definition: Definition, log: Log, place: ev.Place, *, pdb: bool = False
    ) -> None:
        if place.part in ("log", "delivery"):
            raise Refused(f"Job {log.state.id} is parked at {place}, which cannot be run here.")
        super().__init__()
        self._definition = definition
        self._place = place
        self.minds_reused_code = place.part == "function"
        self.pdb = pdb
        self._log = Log(OverlayStore(log.reader.store), log.state.id, "dry run").view()
        self.on_position: Callable[[Position], object] = lambda position: None
        self.items: Iterable[Any] | None = None
        self.only_find = False
        self.in_step = True
        self.args: tuple[Any, ...] | None = None
        self._next: ev.Place | None = None
        self._passed = False

    def perform(self, action: ev.Action | None = None) -> Replayed:
        """Run the job as if `action`, by default a retry, had been taken."""
        log = self._log
        if self._place.part == "unit" and (stage := log.state.stages.get(self._place.stage or "")):
            # A skipped unit stays listed after its stage, and even its job, has finished.
            stage.sealed = False
            log.state.ending = None
        log.append(action or ev.Action(action="retry", who="dry run", place=self._place))
        self._definition.run_here(log, self)
        return self._outcome(self._owned.final_record)

    def _outcome(self, final: FinalRecord) -> Replayed:
        if isinstance(final, ev.Failure):
            detail = f"It fails at {final.place} ({final.cause}): {final.evidence.detail}"
            return Replayed(
                passed=False, detail=detail, cause=final.cause, stack=final.evidence.stack
            )
        if self._passed and self._place.part == "unit":
            saved = self._log.reader.read(self._log.state.seq).event
            assert isinstance(saved, ev.Checkpoint)
            output = self._log.reader.values.read(saved.units[0], 0) if saved.units else None
            output = untagged(output)
            detail = f"It passes now. The output: {as_text(output)[:500]}"
            return Replayed(passed=True, detail=detail, output=output)
        if isinstance(final, ev.Waiting):
            return Replayed(
                passed=False, detail=f"It asks to be tried again later: {final.wait.why}"
            )
        if isinstance(final, ev.Ended) and final.outcome == "failed":
            return Replayed(passed=False, detail=f"It ends the job as failed: {final.why}")
        if self._place.part != "unit" and not isinstance(final, Exception):
            return Replayed(passed=True, detail=f"The job now gets past {self._place}.")
        reason = final if isinstance(final, Exception) else f"it stops at {self._next or 'its end'}"
        return Replayed(passed=False, detail=f"The job does not reach {self._place}: {reason}.")

    def started(self, owned: OwnedLog) -> None:
        self._owned = owned

    def moved(self, position: Position) -> None:
        self.on_position(position)

    def items_for(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        self.in_step = self.in_step and stage != self._place.stage
        return self.items if self.items is not None and stage == self._place.stage else items

    def interruption(self, before: ev.Place) -> str | None:
        self._next = before
        sets_up = (self._place.part, self._place.stage) == ("setup", before.stage)
        return None if sets_up or before.id == self._place.id else "not the parked unit"

    def found(self, args: tuple[Any, ...]) -> None:
        self.args = args
        if self.only_find:
            self._owned.suspend(None)

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: self._call(fn, args)

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._place.part == "setup":
            self._owned.suspend(None)
        if not self.pdb:
            return fn(*args)
        import pdb

        debugger = pdb.Pdb()
        debugger.reset()
        sys.settrace(debugger.trace_dispatch)
        try:
            return fn(*args)
        except bdb.BdbQuit:
            raise Refused("You left the debugger.") from None
        finally:
            sys.settrace(None)

    def charged(self, log: Log, failure: ev.Failure, error: BaseException | None) -> None:
        """It is no attempt, and nobody is told."""

    def saved(self) -> None:
        if self._place.part == "unit" and not self._next:  # reused units, on the way to it
            return
        self._passed = self._next is not None and self._next.id == self._place.id
        self._owned.suspend(None)

    def check(self, action: ev.Action) -> Checked:
        """What a worker would make of the patch, output or answer in `action`."""
        self.only_find = True
        outcome = self.perform(action)
        final = self._owned.final_record
        if isinstance(final, ev.Failure) and final.place.id == self._place.id:
            return Checked(refusal=final.evidence.detail)
        if isinstance(final, ev.Waiting) and final.question and final.question.refused:
            return Checked(refusal=final.question.refused, shape=final.question.shape)
        return Checked(passed=outcome.passed or self.args is not None)
