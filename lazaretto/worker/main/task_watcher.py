"""Watches the plain tasks that `quarantine_tasks` names, in a worker's main process.

It makes no request to any server. It leaves reports for the monitor, and waits for an answer only
about a message that has been delivered before, or is about to be delivered again.
"""

import itertools
import logging
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.exceptions import NotRegistered

from lazaretto.celery_internals.broker import Received
from lazaretto.celery_internals.plain_requests import Failed, observe
from lazaretto.evidence.masking import Masker
from lazaretto.settings import Settings
from lazaretto.storage.cache.workers import Lease
from lazaretto.worker.ipc import task_files
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.ipc.task_files import Answer, Report, TaskRun, TaskSlot, Trouble, facts_of
from lazaretto.worker.pool.plain_tasks import Noting, note_start

# The most that may wait for the store, in the worker's folder. A file takes a block at least.
MOST_WAITING_BYTES = 256 * 2**20
_BLOCK = 4096
_TICK = 0.02
# Beyond the lease that the monitor may have to wait out.
_SECONDS_TO_ANSWER = 5

logger = logging.getLogger("lazaretto")


@dataclass(eq=False)
class _Question:
    """A request that waits: for the monitor's answer, and then perhaps for others to end."""

    request: Any
    report: Report
    go_on: Callable[[], object]
    deadline: float
    answer: Answer | None = None
    # The count of messages that the consumer may hold, if that has been raised for this one.
    prefetch: Any = None


class TaskWatcher:
    """Observes the runs of watched tasks, and holds a message back while the monitor judges it."""

    def __init__(
        self, consumer: Any, folder: WorkerFolder, settings: Settings, lease: Lease
    ) -> None:
        self._consumer = consumer
        self._folder = folder
        self._settings = settings
        self._free_slots = deque[TaskSlot]()
        self._has_processes = lease.pool == "prefork"
        self._backlog = Backlog(folder)
        self._lease = lease.id
        self._numbers = itertools.count()
        self._questions: list[_Question] = []
        # The requests that had been delivered before and are with the pool, with their answers.
        self._admitted: dict[Any, Answer] = {}
        self._next_look = 0.0
        tasks = consumer.app.tasks.values()
        plain = [task for task in tasks if not hasattr(task, "_definition")]
        self._names = {task.name for task in plain if settings.watches(task.name)}
        for name in self._names:
            observe(consumer.app.tasks[name], self)
        if not self._names:
            logger.warning("quarantine_tasks matches none of this worker's plain tasks.")

    # ---- A run, from its arrival to its end.

    def admit(self, to_pool: Callable[[Any], object], request: Any) -> None:
        """Give a request to the pool: at once, unless it has been delivered before."""
        if request.delivery_info["redelivered"] and request.type in self._names:
            self._ask(request, Report("arrived", self._run_of(request)), partial(to_pool, request))
        else:
            to_pool(request)

    def started(self, request: Any) -> None:
        try:
            try:
                slot = request.lazaretto_slot = self._free_slots.pop()
            except IndexError:
                slot = request.lazaretto_slot = TaskSlot(self._folder)
            slot.fill(facts_of(self._token_of(request), request))
        except Exception as error:
            logger.warning("Task %r leaves no trace if this worker dies: %r", request.id, error)
        if request.lazaretto_note and not self._has_processes:
            note_start(request.lazaretto_note)

    def ended(self, request: Any, failed: Failed | None) -> None:
        try:
            if failed:
                self._report_failure(request, failed)
            if self._admitted.pop(request, None) and not failed:
                self._tell(Report("ended", self._run_of(request), at=time.monotonic()))
            if slot := request.lazaretto_slot:
                slot.empty()
                self._free_slots.append(slot)
        except Exception:
            logger.exception("The end of task %r could not be recorded.", request.id)

    def _run_of(self, request: Any) -> TaskRun:
        return TaskRun.of(facts_of(self._token_of(request), request))

    def _token_of(self, request: Any) -> str:
        token: str = request.lazaretto_token or self._new_token()
        request.lazaretto_token = token
        return token

    def _new_token(self) -> str:
        return f"{self._lease}-{next(self._numbers)}"

    def _report_failure(self, request: Any, failed: Failed) -> None:
        report = Report("failed", self._run_of(request), _trouble_of(request, failed))
        if failed.deliver_again and not self._folder.stopping:
            self._ask(request, report._replace(kind="died"), failed.deliver_again)
        elif failed.deliver_again or failed.comes_back:
            self._tell(report._replace(kind="leaves"))
            self._deliver_again(report, failed.deliver_again)
        else:
            self._backlog.add(report)

    def _deliver_again(self, report: Report, deliver: Callable[[], object] | None) -> None:
        if deliver and deliver() is False:
            self._backlog.add(report._replace(kind="failed"))

    def discarded(self, message: Any, error: Exception) -> None:
        """Keep a message that Celery is about to drop, if it names a task that is watched."""
        fields = message.headers or {}
        with suppress(Exception):  # In Celery's first protocol, the body has them.
            fields = fields if "task" in fields else {**message.payload}
        task_id, name = fields.get("id"), fields.get("task")
        if isinstance(task_id, str) and isinstance(name, str) and self._settings.watches(name):
            trouble = Trouble("caller", type(error).__name__, str(error))
            if isinstance(error, KeyError):
                text = f"the worker that got it has no task {name!r}"
                trouble = Trouble("caller", NotRegistered.__name__, text)
            run = TaskRun(self._new_token(), task_id, name, Received.of(message))
            self._backlog.add(Report("failed", run, trouble))

    # ---- Questions to the monitor.

    def _tell(self, report: Report) -> bool:
        try:
            task_files.send(self._folder, "asked", report.name, report)
        except Exception as error:
            logger.warning("Task %r is not counted this time: %r", report.run.task_id, error)
            return False
        return True

    def _ask(self, request: Any, report: Report, go_on: Callable[[], object]) -> None:
        patience = self._settings.lease_seconds + _SECONDS_TO_ANSWER if self._tell(report) else 0
        question = _Question(request, report, go_on, time.monotonic() + patience)
        self._questions.append(question)
        self._look_soon()

    def _look_soon(self) -> None:
        if self._questions and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _TICK * 0.9
            self._consumer.timer.call_after(_TICK, self._look)

    def tick(self) -> None:
        """Look after the slots and the questions, on the consumer's timer."""
        with suppress(IndexError):  # One at each tick, in turn.
            if not (slot := self._free_slots.popleft()).is_deleted:
                self._free_slots.append(slot)
        self._look_soon()

    def _look(self) -> None:
        answers = {}
        for name in self._folder.tokens("answers"):
            answers[name] = task_files.receive(path := self._folder.path / "answers" / name)
            path.unlink()
        for question in self._questions:
            too_late = Answer() if time.monotonic() > question.deadline else None
            question.answer = question.answer or answers.get(question.report.name, too_late)
        for question in [*self._questions]:
            # On gevent, another look may come while this one waits for the pool.
            if question.answer and question in self._questions:
                self._act_on(question, question.answer)
        self._look_soon()

    def _act_on(self, question: _Question, answer: Answer) -> None:
        request = question.request
        is_arrival = question.report.kind == "arrived"
        if is_arrival and not answer.is_held and self._must_wait(answer):
            if not question.prefetch:  # It must not take the place of a healthy task meanwhile.
                question.prefetch = self._consumer.qos
                question.prefetch.increment_eventually()
            return
        self._questions.remove(question)
        if question.prefetch:
            question.prefetch.decrement_eventually()
        if answer.is_held:
            request.hold()
        elif is_arrival:
            request.lazaretto_note = answer.note
            if answer.note and self._has_processes:
                fields = request.request_dict
                fields["properties"] = {**fields["properties"], "lazaretto": Noting(answer.note)}
            self._admitted[request] = answer
            question.go_on()
        else:
            self._deliver_again(question.report, question.go_on)

    def _must_wait(self, answer: Answer) -> bool:
        """A task's last run shares the worker with no other run that may have been its cause."""
        others = [each for each in [*self._admitted.values()] if each.note]
        return bool(answer.note and others) and any(each.alone for each in (answer, *others))

    def disconnect(self) -> None:
        """Forget the messages that have not started, which the broker is about to take back."""
        questions, self._questions = self._questions, []
        for question in questions:
            if question.report.kind == "died":
                self._deliver_again(question.report, question.go_on)
        for request in [*self._admitted]:
            if not request.time_start:
                del self._admitted[request]


def _trouble_of(request: Any, failed: Failed) -> Trouble:
    error, exc_info = failed.error, failed.exc_info
    text = ""
    with suppress(Exception):  # The task's own exception may raise anything.
        text = str(error)[:3000]
    frames = traceback.walk_tb(exc_info.tb) if exc_info and not failed.is_death else ()
    return Trouble(
        told=failed.told,
        # An exception that cannot be pickled has reached us in a wrapper.
        error=getattr(error, "exc_cls_name", type(error).__name__),
        text=text,
        traceback=exc_info.traceback if exc_info else "",
        frames=[(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames],
        pid=request.worker_pid if failed.is_death else None,
        seconds=request.time_start and round(max(0, time.time() - request.time_start), 3),
    )


class Backlog:
    """Leaves final failures in the worker's folder, until the monitor has stored them."""

    def __init__(self, folder: WorkerFolder) -> None:
        self._folder = folder
        self._waiting = deque[tuple[str, int]]()
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, report: Report) -> None:
        """Add a failure, or say in the log that it is dropped."""
        with self._lock:
            failed = self._folder.path / "failed"
            while self._waiting and not (failed / self._waiting[0][0]).exists():
                self._bytes -= self._waiting.popleft()[1]
            name = f"{time.time_ns()}-{report.run.token}"
            try:
                if self._bytes >= MOST_WAITING_BYTES:
                    raise OSError(f"{len(self._waiting)} earlier ones are waiting for the store")
                size = max(_BLOCK, task_files.send(self._folder, "failed", name, report))
            except Exception as error:
                run = report.run
                logger.error(
                    "The failure of task %r (%r) is dropped, and will not be in quarantine: %s",
                    *(run.task_id, run.task, Masker().text(str(error))),
                )
            else:
                self._waiting.append((name, size))
                self._bytes += size
