"""Running a parked job as far as its parked place, on a log that takes no real writes."""

import bdb
import sys
from collections.abc import Callable, Iterable
from typing import Any

from lazaretto.errors import Refused
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import as_text
from lazaretto.model import events as ev
from lazaretto.model.summary import Derived
from lazaretto.model.tagged import untagged
from lazaretto.storage.backends.base import PAGE, Store
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.run.hooks import Hooks, Position
from lazaretto.tasks.run.run import Run


class Replayed(Derived):
    passed: bool
    detail: str
    cause: ev.Cause | None = None
    stack: str = ""
    output: Any = None


class Checked(Derived):
    """With neither field, the job did not come to the place, and a worker has to tell."""

    passed: bool = False
    refusal: str = ""


class OverlayStore(MemoryStore):
    """Reads through to a real store, and keeps every write to itself."""

    def __init__(self, real: Store) -> None:
        super().__init__()
        self._real, self.overlap = real, real.overlap

    def get(self, key: str) -> bytes | None:
        return super().get(key) or self._real.get(key)

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        ours = super().names(folder, after=after, limit=limit)
        return sorted({*ours, *self._real.names(folder, after=after, limit=limit)})[:limit]


class DryRun(Hooks):
    """Stops before any unit but the one at `place`, and straight after that one."""

    watches_each_unit = True

    def __init__(
        self, definition: Definition, log: Log, place: ev.Place, *, pdb: bool = False
    ) -> None:
        if place.part in ("log", "delivery"):
            raise Refused(f"Job {log.state.id} is parked at {place}, which cannot be run here.")
        super().__init__()
        self._definition, self._place, self.pdb = definition, place, pdb
        self._log = Log(OverlayStore(log.reader.store), log.state.id, "rehearsal").view()
        self.on_position: Callable[[Position], object] = lambda position: None
        self.items: Iterable[Any] | None = None
        self.only_find, self.in_step = False, True
        self.args: tuple[Any, ...] | None = None
        self._next: ev.Place | None = None
        self._passed = False

    def perform(self, action: ev.Action | None = None) -> Replayed:
        log, options = self._log, self._definition.options
        if self._place.part == "unit" and (stage := log.state.stages.get(self._place.stage or "")):
            # A skipped unit stays listed after its stage, and even its job, has finished.
            stage.sealed, log.state.ending = False, None
        log.append(action or ev.Action(action="retry", who="rehearsal", place=self._place))
        log.append(ev.Claimed(owner=ev.Owner(lease="", run="", worker="", pid=0)))
        self._run = run = Run(log, options, 0, self, Masker(options.redact))
        run.attempt(lambda: self._definition.call(run, log.created().call))
        return self._outcome(run.last_word)

    def _outcome(self, word: object) -> Replayed:
        if isinstance(word, ev.Failure):
            detail = f"It fails at {word.place} ({word.cause}): {word.evidence.detail}"
            return Replayed(
                passed=False, detail=detail, cause=word.cause, stack=word.evidence.stack
            )
        if self._passed and self._place.part == "unit":
            saved = self._log.reader.read(self._log.state.seq).event
            assert isinstance(saved, ev.Checkpoint)
            output = self._log.reader.values.read(saved.units[0], 0) if saved.units else None
            output = untagged(output)
            detail = f"It passes now. The output: {as_text(output)[:500]}"
            return Replayed(passed=True, detail=detail, output=output)
        if isinstance(word, ev.Waiting):
            return Replayed(passed=False, detail=f"It asks to be put off: {word.wait.why}")
        if isinstance(word, ev.Ended) and word.outcome == "failed":
            return Replayed(passed=False, detail=f"It ends the job as failed: {word.why}")
        if self._place.part != "unit" and not isinstance(word, Exception):
            return Replayed(passed=True, detail=f"The job now gets past {self._place}.")
        reason = word if isinstance(word, Exception) else f"it comes to {self._next or 'its end'}"
        return Replayed(passed=False, detail=f"The job does not reach {self._place}: {reason}.")

    def enter(self, position: Position) -> None:
        self.on_position(position)

    def stand_in(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        self.in_step = self.in_step and stage != self._place.stage
        return self.items if self.items is not None and stage == self._place.stage else items

    def interruption(self, before: ev.Place) -> str | None:
        self._next = before
        sets_up = (self._place.part, self._place.stage) == ("setup", before.stage)
        return None if sets_up or before.id == self._place.id else "not the parked unit"

    def found(self, args: tuple[Any, ...]) -> None:
        self.args = args
        if self.only_find:
            self._run.suspend(None)

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._place.part == "setup":
            self._run.suspend(None)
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

    def progressed(self) -> None:
        self._passed = self._next is not None and self._next.id == self._place.id
        self._run.suspend(None)

    def check(self, action: ev.Action) -> Checked:
        """What a worker would make of the patch, output or answer in `action`."""
        self.only_find = True
        outcome, word = self.perform(action), self._run.last_word
        if isinstance(word, ev.Failure) and word.place.id == self._place.id:
            return Checked(refusal=word.evidence.detail)
        if isinstance(word, ev.Waiting) and word.question and word.question.refused:
            return Checked(refusal=word.question.refused)
        return Checked(passed=outcome.passed or self.args is not None)
