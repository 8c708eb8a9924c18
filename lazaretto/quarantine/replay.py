"""A dry run in a child process, so that a segfault, a hang or a leak is reported."""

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
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn, TypeVar

import psutil

from lazaretto import django_db
from lazaretto.evidence import stacks
from lazaretto.evidence.masking import Masker
from lazaretto.model.events import Cause, Place
from lazaretto.model.position import Position
from lazaretto.quarantine.dry_run import DryRun, Replayed

T = TypeVar("T")


@dataclass
class NoResult:
    """How a child ended that gave no result, and where the job then was."""

    cause: Cause
    detail: str
    place: Place | None = None
    stack: str = ""


def replay(dry_run: DryRun) -> Replayed:
    outcome = in_child(dry_run, dry_run.perform)
    if isinstance(outcome, Replayed):
        return outcome
    detail = f"It fails ({outcome.cause}): {outcome.detail}"
    return Replayed(passed=False, cause=outcome.cause, detail=detail, stack=outcome.stack)


def in_child(
    dry_run: DryRun, work: Callable[[], T], *, seconds: float | None = None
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
        self._process = psutil.Process(pid)
        self._seconds = seconds
        self._limited = limited
        self._began = self._entered = time.monotonic()
        self.position: Position | None = None

    def until_it_ends(self, child: "Connection[Any, Any]") -> Any:
        """Its result; a `NoResult` if we stopped it; or None if it ended with nothing to say."""
        with suppress(EOFError):
            # The pipe is asked last, here and below: the result may come at any moment.
            while self._process.status() != psutil.STATUS_ZOMBIE or child.poll():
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
        for each in self._process.children(recursive=True):
            with suppress(psutil.Error):
                each.kill()
        os.kill(self._process.pid, signal.SIGABRT)  # for faulthandler to write the stack

    def _past_limit(self) -> NoResult | None:
        position = self.position
        now = time.monotonic()
        if self._seconds and now - self._began > self._seconds:
            return NoResult("timeout", f"It was stopped after {self._seconds:g} s.")
        if position and position.timeout and now - self._entered > position.timeout:
            detail = f"It was stopped after its unit_timeout of {position.timeout:g} s."
            return NoResult("timeout", detail)
        with suppress(psutil.ZombieProcess):
            if position and position.memory and self._process.memory_info().rss > position.memory:
                return NoResult("out_of_memory", "It was stopped at its unit_memory.")
        return None
