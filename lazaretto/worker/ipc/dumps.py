"""Telling whose stack is whose, where one process runs many jobs on threads or greenlets.

`faulthandler` writes only the names of functions. So a run, and each of its units, is called
through a function that is named after it.
"""

import faulthandler
import gc
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import CoroutineType, FrameType, FunctionType
from typing import Any

from lazaretto import greenlets
from lazaretto.evidence.processes import DUMP_SIGNAL, ProcessTree
from lazaretto.tasks.unit import running_unit
from lazaretto.worker.ipc.folder import WorkerFolder

_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}
_MARK = "lazaretto_run_"
_SECONDS_TO_ANSWER = 1.0
_SECONDS_TO_DUMP = 5.0


def _call(fn: Callable[..., Any], *args: Any) -> Any:
    __tracebackhide__ = True  # from Sentry
    return fn(*args)


async def _await(work: Awaitable[Any]) -> Any:
    __tracebackhide__ = True
    return await work


def _named(template: Callable[..., Any], token: str, unit: int) -> FunctionType:
    return FunctionType(template.__code__.replace(co_name=f"{_MARK}{token}_{unit}"), globals())


def call_marked(token: str, unit: int, fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, under a frame that names the run and the unit. For the whole run, that is 0."""
    returned = _named(_call, token, unit)(fn, *args)
    return _named(_await, token, unit)(returned) if type(returned) is CoroutineType else returned


def marked_by_unit(fn: Callable[..., Any], token: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        unit = running_unit()
        return call_marked(token, unit.number if unit else 0, fn, *args)

    return call


def belongs_to(block: str, token: str, thread: int) -> bool:
    """Whether this part of a dump is the run's. A deep stack is cut off before the mark."""
    return f"{_MARK}{token}" in block if _MARK in block else f"hread 0x{thread:016x}" in block


def stack_of(dump: str, token: str, thread: int, unit: int) -> str:
    """The part of a dump that is about `unit`, or else about its run."""
    blocks = [block for block in dump.split("\n\n") if belongs_to(block, token, thread)]
    return max(blocks, key=lambda block: f"{_MARK}{token}_{unit}\n" in f"{block}\n", default="")


class WorkerDumps:
    """The stacks of a main process that runs jobs itself. It writes them, and the monitor reads."""

    def __init__(self, folder: WorkerFolder) -> None:
        self._crash = folder.path / "crash-dump"
        self._wanted = folder.path / "dump-wanted"
        self._asked_for = folder.path / "dump"

    def enable(self) -> None:
        """In the main process, for as long as it lives."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        faulthandler.enable(os.open(self._crash, flags, 0o600))
        faulthandler.register(DUMP_SIGNAL, os.open(self._asked_for, flags, 0o600))
        # It would cut a unit's call short, so only a thread of ours is to take it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_SIGNAL])
        greenlets.unpatched("_thread", "start_new_thread")(self._keep_answering, ())

    def _keep_answering(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [DUMP_SIGNAL])
        sleep = greenlets.unpatched("time", "sleep")
        while self._crash.exists():
            sleep(0.2)
            with suppress(OSError):
                self._answer()

    def _answer(self) -> None:
        if self._wanted.exists():
            stacks = {f"Thread 0x{n:016x}": frame for n, frame in sys._current_frames().items()}
            if greenlet := sys.modules.get("greenlet"):
                found = (e for e in gc.get_objects() if issubclass(type(e), greenlet.greenlet))
                stacks |= {f"Greenlet {id(each)}": each.gr_frame for each in found if each.gr_frame}
            text = "\n\n".join(f"{name}\n{_as_dumped(frame)}" for name, frame in stacks.items())
            self._asked_for.write_text(text, encoding="utf-8", errors="replace")
            self._wanted.unlink(missing_ok=True)

    def ask(self, worker: ProcessTree) -> str:
        """In the monitor: the stacks as they are now."""
        self._asked_for.write_bytes(b"")
        self._wanted.touch()
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        while self._wanted.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        if self._wanted.exists():
            # A unit holds the GIL. Only now is a signal safe, as no other thread can be running.
            self._wanted.unlink(missing_ok=True)
            worker.signal(DUMP_SIGNAL)
            self._wait_until_written()
        return self._asked_for.read_text(encoding="utf-8", errors="replace")

    def _wait_until_written(self) -> None:
        """`faulthandler` marks no end, so a dump is taken as whole once it has stopped growing."""
        deadline = time.monotonic() + _SECONDS_TO_DUMP
        size = 0
        while time.monotonic() < deadline:
            time.sleep(0.5)
            earlier, size = size, self._asked_for.stat().st_size
            if size == earlier > 0:
                return

    def crash(self) -> tuple[int, str] | None:
        """In the monitor: the signal that has killed the worker, and the thread that caused it."""
        if not self._crash.exists():
            return None
        dump = self._crash.read_text(encoding="utf-8", errors="replace")
        named = re.search(f"Fatal Python error: ({'|'.join(_SIGNALS)})", dump)
        blocks = (block for block in dump.split("\n\n") if "Current thread" in block)
        return (_SIGNALS[named[1]], next(blocks, "")) if named else None


def _as_dumped(innermost: FrameType) -> str:
    return "\n".join(
        f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'
        for frame, line in traceback.walk_stack(innermost)
    )
