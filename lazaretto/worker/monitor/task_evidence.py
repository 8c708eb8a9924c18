"""Works out why a plain task has failed, from what its worker's processes have left behind."""

import re
import time
from contextlib import suppress
from typing import Any

import psutil
from celery import Celery

from lazaretto.evidence import stacks
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.worker.ipc.dumps import WorkerDumps
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.ipc.task_files import TaskRun, Trouble, dump_of
from lazaretto.worker.monitor.crashes import cause_of_exit
from lazaretto.worker.monitor.watchdog import OomKills

# The pool gives a process's status only in the text of its error.
_STATUS = re.compile(r"signal (?P<signal>\d+)|exitcode (?P<code>\d+)")
# It may take the pool this long to notice a death.
_NOTICED_WITHIN = 12
_SECONDS_TO_DUMP = 1.0
_MAY_HAVE_RUN = "It may have done some or all of its work."


class TaskEvidence:
    """Makes the failure for a run of a plain task. Its text is not masked yet.

    Attributes:
        oom_kills: has to be told to take note every second or so.
    """

    def __init__(self, app: Celery, folder: WorkerFolder, worker: str) -> None:
        self.oom_kills = OomKills(_NOTICED_WITHIN)
        self._app = app
        self._folder = folder
        self._worker = worker

    def failure(self, run: TaskRun, trouble: Trouble | ev.Failure) -> ev.Failure:
        """Return the failure that a report tells of."""
        if isinstance(trouble, ev.Failure):
            return trouble
        if trouble.error == "Terminated":
            return self.lost(run, trouble.seconds)
        cause, facts = self._of_death(trouble) if trouble.pid else _of_exception(trouble)
        return self._failure(run, cause, facts | {"seconds": trouble.seconds}, trouble.told)

    def lost(self, run: TaskRun, seconds: float | None = None) -> ev.Failure:
        """Return the failure of a run that ends with its worker."""
        detail = f"Its worker was stopped or lost while it ran. {_MAY_HAVE_RUN}"
        return self._failure(run, "worker_lost", {"detail": detail, "seconds": seconds})

    def crash_of_worker(self, runs: list[TaskRun]) -> dict[str, ev.Failure] | None:
        """Return, by token, the failure of the run whose code has crashed the main process.

        It is None if there was no such crash, and may have several runs on gevent.
        """
        if not (crash := WorkerDumps(self._folder).crash()):
            return None
        number, thread = crash
        at_fault = [run for run in runs if f"hread 0x{run.thread:016x}" in thread]
        functions = {(frame.file, frame.function) for frame in stacks.frames_in(thread)}
        at_fault = at_fault or [run for run in runs if self._function_of(run) in functions]
        cause, facts = cause_of_exit(-number, is_oom=False)
        facts |= _stack(stacks.of_thread(thread))
        # Greenlets share a thread, so of several runs of one task any may be the cause.
        if len(at_fault) > 1:
            cause = "worker_lost"
        return {run.token: self._failure(run, cause, facts) for run in at_fault}

    def _function_of(self, run: TaskRun) -> tuple[str, str] | None:
        code = getattr(stacks.task_function(self._app.tasks[run.task]), "__code__", None)
        return (code.co_filename, code.co_name) if code else None

    def _failure(
        self, run: TaskRun, cause: ev.Cause, facts: dict[str, Any], told: ev.Told = "nobody"
    ) -> ev.Failure:
        evidence = ev.Evidence(worker=self._worker, **facts)
        return rules.task_failure(storable(run.task), cause, evidence, run=run.token, told=told)

    def _of_death(self, trouble: Trouble) -> tuple[ev.Cause, dict[str, Any]]:
        assert trouble.pid
        path = dump_of(self._folder, trouble.pid)
        if trouble.error == "TimeLimitExceeded":
            limit = float(re.findall(r"[\d.]+", trouble.text)[0])
            cause: ev.Cause = "timeout"
            facts = {"detail": f"It was stopped at its hard time limit of {limit:g} s."}
            if path.exists():  # The pool reports that before it sends its signal.
                _wait_for_end(trouble.pid)
        elif trouble.error == "WorkerLostError" and (found := _STATUS.search(trouble.text)):
            code = -int(found["signal"]) if found["signal"] else int(found["code"])
            cause, facts = cause_of_exit(code, is_oom=self.oom_kills.have_gone_up())
        else:
            return "exit", _of_exception(trouble)[1]
        dump = ""
        with suppress(FileNotFoundError):
            dump = path.read_text(encoding="utf-8", errors="replace")
        return cause, facts | _stack(stacks.of_dump(dump))


def _wait_for_end(pid: int) -> None:
    deadline = time.monotonic() + _SECONDS_TO_DUMP
    with suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.01)


def _of_exception(trouble: Trouble) -> tuple[ev.Cause, dict[str, Any]]:
    frames = [stacks.Frame(*each) for each in trouble.frames]
    facts = _stack(stacks.of_traceback(trouble.traceback, frames))
    facts |= {
        "detail": f"{trouble.error}: {trouble.text}".removesuffix(": "),
        "error": trouble.error,
    }
    return "out_of_memory" if trouble.error == "MemoryError" else "exception", facts


def _stack(stack: stacks.Stack) -> dict[str, Any]:
    return {"stack": stack.text, "frames": [*map(storable, stack.frames)]}
