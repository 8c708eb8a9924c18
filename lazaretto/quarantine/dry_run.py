"""Runs a parked job as far as its failure, to replay a unit or to check an operator's value.

Nothing is written to the job's real log. It runs in a child process, so that a segfault, a hang or
a leak is reported.
"""

import bdb
import faulthandler
import math
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import FrameType
from typing import IO, Any, NoReturn, Protocol, TypeVar

from lazaretto import django_db
from lazaretto.errors import Refused, Rejected
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker, pasted_from
from lazaretto.evidence.processes import ProcessTree
from lazaretto.formatting.text import as_text
from lazaretto.model import events as ev
from lazaretto.model.events import Cause, Place
from lazaretto.model.position import Position
from lazaretto.model.records import untagged
from lazaretto.model.summary import Derived
from lazaretto.storage.backends.memory import OverlayStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition, Definitions
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import FinalRecord, OwnedLog
from lazaretto.values.answers import AnswerNotes, Fault
from lazaretto.values.codec import Codec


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
    commits = False
    seconds: float | None = None

    def __init__(
        self, definition: Definition, log: Log, place: ev.Place, *, pdb: bool = False
    ) -> None:
        if place.part in ("log", "delivery"):
            raise Refused(f"Job {log.state.id} is parked at {place}, which cannot be run here.")
        super().__init__()
        self.definition = definition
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
        self.definition.run_here(log, self)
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
        return (debugged(fn) if self.pdb else fn)(*args)

    def charged(self, log: Log, failure: ev.Failure, error: BaseException | None) -> None:
        """Do nothing, since a dry run is no attempt and nobody is told of it."""

    def saved(self) -> None:
        if self._place.part == "unit" and not self._next:  # reused units, on the way to it
            return
        self._passed = self._next is not None and self._next.id == self._place.id
        self._owned.suspend(None)

    def check(self, action: ev.Action) -> Checked:
        """Return what a worker would make of the patch, output or answer in `action`."""
        self.only_find = True
        outcome = self.perform(action)
        final = self._owned.final_record
        if isinstance(final, ev.Failure) and final.place.id == self._place.id:
            return Checked(refusal=final.evidence.detail)
        if isinstance(final, ev.Waiting) and final.question and final.question.refused:
            return Checked(refusal=final.question.refused, shape=final.question.shape)
        return Checked(passed=outcome.passed or self.args is not None)


def debugged(fn: Callable[..., Any], stop_in: Any = None) -> Callable[..., Any]:
    """Wrap `fn` to stop in the debugger: at once, or else once it calls the function `stop_in`."""
    import pdb

    debugger = pdb.Pdb()

    def wait_for_it(frame: FrameType, event: str, arg: Any) -> Any:
        if frame.f_code is not getattr(stop_in, "__code__", frame.f_code):
            return None
        sys.settrace(debugger.trace_dispatch)
        return debugger.trace_dispatch(frame, event, arg)

    def call(*args: Any, **kwargs: Any) -> Any:
        debugger.reset()
        sys.settrace(wait_for_it)
        try:
            return fn(*args, **kwargs)
        except bdb.BdbQuit:
            raise Refused("You left the debugger.") from None
        finally:
            sys.settrace(None)

    return call


class Replayable(Protocol):
    """What can be run in a child process: a job as far as its failure, or a plain task."""

    pdb: bool
    seconds: float | None
    on_position: Callable[[Position], object]

    def perform(self) -> Replayed: ...


T = TypeVar("T")


@dataclass
class NoResult:
    """How a child ended that gave no result, and where the job then was."""

    cause: Cause
    detail: str
    place: Place | None = None
    stack: str = ""


def replay(dry_run: Replayable) -> Replayed:
    outcome = in_child(dry_run, dry_run.perform, seconds=dry_run.seconds)
    if isinstance(outcome, Replayed):
        return outcome
    detail = f"It fails ({outcome.cause}): {outcome.detail}"
    return Replayed(passed=False, cause=outcome.cause, detail=detail, stack=outcome.stack)


def in_child(
    dry_run: Replayable, work: Callable[[], T], *, seconds: float | None = None
) -> T | NoResult:
    """Do `work`, which performs the dry run, within `seconds` and the unit's own limits."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    with tempfile.TemporaryFile() as dump, ours:
        if (pid := os.fork()) == 0:
            dry_run.on_position = theirs.send
            _be_child(work, theirs, dump, seconds)
        theirs.close()
        watch = _Watch(pid, seconds, limited=not dry_run.pdb)
        try:
            outcome = watch.until_it_ends(ours)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        dump.seek(0)
        stack = Masker().text(stacks.of_dump(dump.read().decode(errors="replace")).text, 10_000)
    if outcome is None and code < 0:
        outcome = NoResult("signal", f"Its process was killed by {stacks.signal_name(-code)}.")
    elif outcome is None:
        outcome = NoResult("exit", f"Its process exited with code {code}.")
    if isinstance(outcome, NoResult):
        outcome.place = watch.position.place if watch.position else None
        outcome.stack = stack
    return outcome  # type: ignore[no-any-return]


def _be_child(
    work: Callable[[], object],
    parent: "Connection[Any, Any]",
    dump: IO[bytes],
    seconds: float | None,
) -> NoReturn:
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(dump)
        if seconds:  # in case the parent dies first
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(math.ceil(seconds) + 5)
        django_db.leave_connections_to_parent()
        parent.send(work())
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(1)


class _Watch:
    """Waits for the child process, and stops it at its time or memory limit."""

    def __init__(self, pid: int, seconds: float | None, *, limited: bool) -> None:
        self._process = ProcessTree(pid, "")
        self._seconds = seconds
        self._limited = limited
        self._began = self._entered = time.monotonic()
        self.position: Position | None = None

    def until_it_ends(self, child: "Connection[Any, Any]") -> Any:
        """Return the child's result, a `NoResult` if we stopped it, or None if it died."""
        with suppress(EOFError):
            # The pipe is asked last, here and below: the result may come at any moment.
            while self._process.alive() or child.poll():
                if child.poll(0.05):
                    if not isinstance(message := child.recv(), Position):
                        return message
                    self.position = message
                    self._entered = time.monotonic()
                if self._limited and (death := self._past_limit()) and not child.poll():
                    self._stop()
                    return death
        return None

    def _stop(self) -> None:
        self._process.look_for_descendants()
        self._process.kill_known_descendants()
        self._process.signal(signal.SIGABRT)  # for faulthandler to write the stack

    def _past_limit(self) -> NoResult | None:
        position = self.position
        now = time.monotonic()
        if self._seconds and now - self._began > self._seconds:
            return NoResult("timeout", f"It was stopped after {self._seconds:g} s.")
        if position and position.timeout and now - self._entered > position.timeout:
            detail = f"It was stopped after its unit_timeout of {position.timeout:g} s."
            return NoResult("timeout", detail)
        if position and position.memory:
            self._process.look_for_descendants()
            if self._process.memory() > position.memory:
                return NoResult("out_of_memory", "It was stopped at its unit_memory.")
        return None


CHECK_SECONDS = 15


class AnswerRefused(Refused):
    """A review's type or its `verify` does not take the answer, for each of `faults`."""

    def __init__(self, text: str, faults: Sequence[Fault] = ()) -> None:
        super().__init__(text)
        self.faults = faults


def with_value(
    definitions: Definitions,
    log: Log,
    action: ev.Action,
    value: Any,
    dry_run: bool,
    shown: Any = None,
) -> tuple[ev.Action, bool]:
    """Return `action` with `value` as its data, and whether the job's code has checked that.

    `shown` is the evidence, masked and shortened, from which the value may have been copied.
    """
    try:
        stored = ev.Stored(value=Codec.encode_given(value))
    except Rejected as error:
        raise Refused(f"The value is {error}") from None
    checked = False
    # Only the unit's own function could come to an inner step, and that must not run here.
    is_for_step = action.action == "supply" and any(map(log.state.supplies_step, action.places))
    if (definition := definitions.get(log.state.task)) and not (is_for_step or log.state.task_id):
        checked = _check(definition, log, action.model_copy(update={"data": stored}))
    # A patch that was checked has been compared with the real item, which tells for certain.
    if not (checked and action.action == "patch") and (why := pasted_from(shown, stored.value)):
        raise Refused(f"The value is refused: {why}")
    stored = stored if dry_run else log.reader.values.keep(stored.value)
    return action.model_copy(update={"data": stored}), checked


def _check(definition: Definition, log: Log, action: ev.Action) -> bool:
    """Refuse a value that a worker would. False if that cannot be told from here.

    It runs the job's code, which must not be able to end or hang this process.
    """
    assert action.place
    dry_run = DryRun(definition, log, action.place)
    outcome = in_child(dry_run, lambda: dry_run.check(action), seconds=CHECK_SECONDS)
    if isinstance(outcome, Checked):
        if faults := AnswerNotes.from_shape(outcome.shape).faults:
            raise AnswerRefused(outcome.refusal, faults)
        if outcome.refusal:
            raise Refused(outcome.refusal)
        return outcome.passed
    if outcome.place and outcome.place.id == action.place.id:
        error = Refused(
            f"The check of the value did not finish. {outcome.detail} Nothing was recorded."
        )
        error.add_note("To leave the check to a worker, give the command without -A.")
        raise error
    return False
