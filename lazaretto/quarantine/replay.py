"""A rehearsal in a child process, so that a segfault, a hang or a leak is reported."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

import psutil

from lazaretto.model.events import Cause
from lazaretto.quarantine.rehearsal import Rehearsal, Replayed
from lazaretto.tasks import stacks
from lazaretto.tasks.masking import Masker
from lazaretto.tasks.witness import Scene


def replay(rehearsal: Rehearsal) -> Replayed:
    ours, theirs = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    with tempfile.TemporaryFile() as dump, ours:
        if (pid := os.fork()) == 0:
            _in_child(rehearsal, theirs, dump)
        theirs.close()
        try:
            outcome = _watch(pid, ours, rehearsal)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        dump.seek(0)
        stack = Masker().text(stacks.of_dump(dump.read().decode(errors="replace")).text, 10_000)
    if outcome:
        return outcome.model_copy(update={"stack": outcome.stack or stack})
    if code < 0:
        return _failed("signal", f"Its process was killed by {stacks.signal_name(-code)}.", stack)
    return _failed("exit", f"Its process exited with code {code}.")


def _failed(cause: Cause, detail: str, stack: str = "") -> Replayed:
    return Replayed(passed=False, cause=cause, detail=f"It fails ({cause}): {detail}", stack=stack)


def _in_child(rehearsal: Rehearsal, parent: "Connection[Any, Any]", dump: IO[bytes]) -> NoReturn:
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(dump)
        rehearsal.on_scene = parent.send
        parent.send(rehearsal.perform())
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(1)


def _watch(pid: int, child: "Connection[Any, Any]", rehearsal: Rehearsal) -> Replayed | None:
    """Holds the unit to its own limits. None if its process ended with nothing to say."""
    process, scene, since = psutil.Process(pid), None, 0.0
    with suppress(EOFError, psutil.Error):
        while child.poll() or process.status() != psutil.STATUS_ZOMBIE:
            if child.poll(0.05):
                if not isinstance(message := child.recv(), Scene):
                    return Replayed.model_validate(message)
                scene, since = message, time.monotonic()
            elif scene and not rehearsal.pdb and (stop := _past_limit(process, scene, since)):
                for each in process.children(recursive=True):
                    each.kill()
                process.send_signal(signal.SIGABRT)  # for faulthandler to write the stack
                return stop
    return None


def _past_limit(process: psutil.Process, scene: Scene, since: float) -> Replayed | None:
    if scene.timeout and time.monotonic() - since > scene.timeout:
        return _failed("timeout", f"It was stopped after its unit_timeout of {scene.timeout:g} s.")
    if scene.memory and process.memory_info().rss > scene.memory:
        return _failed("out_of_memory", "It was stopped at its unit_memory.")
    return None
