"""Does the monitor's part for plain tasks: answers the main process, and stores their failures."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.task_message import first_record
from lazaretto.errors import Unavailable
from lazaretto.model import events as ev
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.cache.messages import UnstoredJobs
from lazaretto.storage.cache.task_runs import LongRuns
from lazaretto.storage.cache.workers import Lease
from lazaretto.worker.ipc import task_files
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.ipc.task_files import Answer, Report, RunningTasks, TaskRun, Trouble
from lazaretto.worker.monitor.crashes import DEPLOY_SIGNALS
from lazaretto.worker.monitor.task_crashes import CrashCounter
from lazaretto.worker.monitor.task_evidence import TaskEvidence
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.heartbeat import Heartbeat, StoreContact

_ANSWERED_AT_ONCE = 16
_STORED_AT_ONCE = 64
_ROOMY = 10_000
# At the end of a worker, what is not stored by then is left in Redis for other workers.
_SECONDS_TO_STORE = 2.0

logger = logging.getLogger("lazaretto")


class PlainTasks:
    """Takes the reports of one worker's main process, and watches its running tasks."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        folder: WorkerFolder,
        lease: Lease,
        heartbeat: Heartbeat,
        contact: StoreContact,
    ) -> None:
        self._dispatcher = dispatcher
        self._folder = folder
        self._worker = lease.worker
        self._heartbeat = heartbeat
        self._contact = contact
        self._evidence = TaskEvidence(dispatcher.app, folder, lease.worker)
        self._crashes = CrashCounter(dispatcher, lease, self._evidence, heartbeat.steady)
        self._running = RunningTasks(folder)
        self._long_runs = LongRuns(dispatcher.cache, lease.id)
        self._noted: dict[str, TaskRun] = {}
        self._compare_at = 0.0
        self._threads = ThreadPoolExecutor(_ANSWERED_AT_ONCE)
        self._taken: set[str] = set()
        self._is_closing = False

    def start(self, busy: threading.Event) -> None:
        """Start its threads. `busy` is set while the worker's folder has work."""
        self._take_over_lost()
        repeat(self._take_questions, 0.02, busy)
        repeat(self._store_failures, 0.02, busy)
        repeat(self._note_long_runs, min(1, self._dispatcher.lease_seconds / 8))

    # ---- Reports.

    def _take_questions(self) -> None:
        names = {*self._folder.tokens("asked")}
        for name in sorted(names - self._taken):
            self._threads.submit(self._answer, self._folder.path / "asked" / name)
        self._taken = names

    def _answer(self, path: Path) -> None:
        """Answer one report. Where a server is away, the task goes on as it would without us."""
        report: Report = task_files.receive(path)
        answer = Answer()
        try:
            if self._heartbeat.silence() > self._dispatcher.lease_seconds:
                raise Unavailable("Redis is away.")
            if self._contact.is_lost() and report.kind in ("arrived", "died"):
                raise Unavailable("The store is away.")
            answer = self._see_to(report) or answer
        except Exception as error:
            self._contact.doubt()
            is_outage = isinstance(error, Unavailable)
            run = report.run
            logger.warning("Task %r is not counted. %s", run.task_id, error, exc_info=not is_outage)
            if report.kind == "ended" and is_outage:
                task_files.send(self._folder, "failed", path.name, report)
        if report.kind in ("arrived", "died"):
            task_files.send(self._folder, "answers", path.name, answer)
        self._done_with(path, report)

    def _see_to(self, report: Report) -> Answer | None:
        kind, run, trouble = report.kind, report.run, report.trouble
        if kind == "arrived":
            return self._crashes.arrived(run)
        if not trouble:
            self._crashes.ended(run, report.at, report.loss)
            return None
        failure = self._evidence.failure(run, trouble)
        if kind == "died":
            return self._crashes.died(run, failure)
        if kind == "failed":
            self._store(run, failure)
        elif self._folder.stopping and _may_be_deploy(failure):
            self._crashes.forget(run)
        else:
            self._crashes.leaves(run, failure)
        return None

    def _done_with(self, path: Path, report: Report) -> None:
        if isinstance(report.trouble, Trouble) and report.trouble.pid:
            task_files.dump_of(self._folder, report.trouble.pid).unlink(missing_ok=True)
        path.unlink(missing_ok=True)

    def _backlog(self) -> list[str]:
        return sorted(self._folder.tokens("failed"))

    def _store_failures(self) -> None:
        backlog = self._backlog()
        began = time.process_time()
        take = partial(self._take, see_to=self._see_to)
        try:
            [*overlapped(self._dispatcher.catalog.store, take, backlog[:_STORED_AT_ONCE])]
        except Unavailable:
            self._contact.doubt()
            raise
        # While a burst goes on and there is room for it, the tasks get most of the processor.
        is_growing = len(self._folder.tokens("failed")) > max(len(backlog), _STORED_AT_ONCE)
        if is_growing and len(backlog) < _ROOMY and not self._is_closing:
            time.sleep(min(3 * (time.process_time() - began), 5))

    def _take(self, name: str, see_to: Callable[[Report], object]) -> None:
        """Have a report of the backlog seen to. It stays only if that meets an outage."""
        path = self._folder.path / "failed" / name
        report = None
        try:
            see_to(report := task_files.receive(path))
            self._done_with(path, report)
        except Unavailable:
            raise
        except Exception:  # It must not hold up the others.
            if path.exists():
                task_id = report and report.run.task_id
                logger.exception("The failure of task %r is dropped: it cannot be stored.", task_id)
                path.unlink(missing_ok=True)

    def _store(self, run: TaskRun, failure: ev.Failure) -> None:
        self._dispatcher.adopt_task(self._record(run, failure), self._worker)
        with suppress(Unavailable):
            self._crashes.forget(run)

    def _record(self, run: TaskRun, failure: ev.Failure) -> ev.Created:
        return first_record(self._dispatcher.app, run.message, run.task_id, run.task, failure)

    # ---- Running tasks.

    def _take_over_lost(self) -> None:
        """Report the tasks that a killed worker of this machine ran, if their messages are gone."""
        for run, _ in RunningTasks(self._folder, "lost").older_than(-math.inf):
            if not run.acks_late:
                self._report_as_failed(run := _as_lost(run), self._evidence.lost(run))
        for name in self._folder.tokens("lost"):
            (self._folder.path / "lost" / name).unlink()

    def _report_as_failed(self, run: TaskRun, failure: ev.Failure) -> None:
        task_files.send(self._folder, "failed", run.token, Report("failed", run, failure))

    def _note_long_runs(self) -> None:
        """Note in Redis each run that would vanish with this worker, before it lasts a lease."""
        self._evidence.oom_kills.note()
        lease = self._dispatcher.lease_seconds
        if self._is_closing:
            return
        if self._folder.stopping:  # The end of its grace period would be no task's fault.
            for run, _ in RunningTasks(self._folder).older_than(0):
                self._crashes.forget(run)
        found = self._running.older_than(lease / 2)
        wanted = {run.token: run for run, _ in found if not run.acks_late}
        is_due = wanted and time.monotonic() > self._compare_at  # Redis may have lost them.
        if wanted.keys() == self._noted.keys() and not is_due:
            return
        stored = self._long_runs.runs()
        for token in stored - wanted.keys():
            self._long_runs.remove(token)
        for token in wanted.keys() - stored:
            run = _as_lost(wanted[token])
            self._long_runs.add(token, self._record(run, self._evidence.lost(run)))
        # This worker may have been taken for lost meanwhile.
        for token in self._noted.keys() - wanted.keys():
            run = self._noted[token]
            report = Report("ended", run, at=time.monotonic(), loss=_as_lost(run).token)
            task_files.send(self._folder, "asked", f"{report.name}-long", report)
        self._noted = wanted
        self._compare_at = time.monotonic() + lease

    # ---- The end of the worker.

    def record_last_runs(self) -> None:
        """Record the tasks that were running when the main process, or its pool, came to an end."""
        self._is_closing = True
        running = RunningTasks(self._folder).older_than(0)
        crashed = self._evidence.crash_of_worker([run for run, _ in running])
        is_nobodys_fault = self._folder.stopping or crashed is not None
        late = []
        for run, age in running:
            failure = (crashed or {}).get(run.token)
            lost = self._evidence.lost(run, round(age, 3))
            if run.acks_late:
                late.append((run, failure or (None if is_nobodys_fault else lost)))
            else:
                self._report_as_failed(run, failure or lost)
        with suppress(Unavailable):
            for run, failure in late:
                if failure:
                    self._crashes.leaves(run, failure)
                else:
                    self._crashes.forget(run)
            for token in self._long_runs.runs():
                self._long_runs.remove(token)

    def finish(self) -> None:
        """Store the failures that are still waiting, or else leave them in Redis."""
        self._wait_for_reports(_SECONDS_TO_STORE)
        with suppress(Unavailable):
            for name in self._backlog():
                self._take(name, self._leave_in_redis)
        left = len(self._backlog())
        while left > (left := self._wait_for_reports(self._dispatcher.lease_seconds / 2)):
            pass
        if left:
            logger.error(
                "The failures of %d tasks are dropped, and will not be in quarantine: the worker "
                "has ended while neither the store nor Redis would take them.",
                left,
            )

    def _leave_in_redis(self, report: Report) -> None:
        if report.trouble:
            failure = self._evidence.failure(report.run, report.trouble)
            UnstoredJobs(self._dispatcher.cache).add(self._record(report.run, failure))

    def _wait_for_reports(self, seconds: float) -> int:
        """Wait until all reports have been seen to, and return how many failures are left."""
        deadline = time.monotonic() + seconds
        while any(map(self._folder.tokens, ("asked", "failed"))) and time.monotonic() < deadline:
            time.sleep(0.05)
        return len(self._folder.tokens("failed"))


def _as_lost(run: TaskRun) -> TaskRun:
    """Return a run under the token of its loss, which stands only until it is seen to end."""
    return run._replace(token=f"{run.token}-lost")


def _may_be_deploy(failure: ev.Failure) -> bool:
    killed = any(each.name == failure.evidence.signal for each in DEPLOY_SIGNALS)
    return failure.cause == "exit" or (failure.cause == "signal" and killed)
