"""Records the failures of plain tasks, and hands a task back to Celery once it is released."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from celery import Celery, states
from celery.app.task import Context
from celery.exceptions import WorkerLostError

from lazaretto.celery_internals.broker import Received, confirming, publish_again
from lazaretto.dispatch.results import Results, TooLarge, outages
from lazaretto.dispatch.task_message import OpenMessage, fresh, keep_whole, stored_message
from lazaretto.errors import CorruptLog, Refused, Unavailable
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.storage.backends.base import Store
from lazaretto.storage.log.writer import Log

logger = logging.getLogger("lazaretto")


def record_failure(store: Store, created: ev.Created, by: str, counts: bool) -> Log:
    """Add the failure in `created` to its task's log, or begin that log with it. Safe to repeat.

    With `counts`, the message would be delivered again, and is held only after its last run.
    """
    failure = created.failure
    assert failure and created.message
    message = created.message
    log = Log(store, created.id, by)

    def decide(state: JobState) -> ev.Event | None:
        if failure.run in state.requests:
            return None
        event = rules.counted_crash(state, failure) if counts else failure
        if state.seq:
            return event
        return created.model_copy(update={"failure": event, "message": keep_whole(log, message)})

    log.update(decide)
    if not log.state.deleted:
        return log
    # An earlier log of the same message is being deleted.
    return record_failure(store, created.model_copy(update={"id": f"{created.id}x"}), by, counts)


class HandOver:
    """Carries out an operator's decision on a task: sends its message, or ends its caller's wait.

    Only the process that writes one record does so, and nothing is repeated after a death.

    Attributes:
        is_supervisor: whether this process has the app as workers do. Any other leaves to a
            supervisor the messages that it cannot decode, and the errbacks, which Celery may call.
    """

    def __init__(self, app: Celery, results: Results) -> None:
        self.is_supervisor = False
        self._app = app
        self._results = results

    def carry_out(self, log: Log) -> None:
        """Hand a queued task over. It stays queued if that is for a supervisor to do."""
        try:
            work = self._prepare(log)
        except CorruptLog as damage:
            self._give_up(log, damage, log.state.since)
            return
        if not (work and log.append(rules.begin_sending())):
            return
        began = log.state.since
        try:
            work()
        except Exception as error:
            if isinstance(error, TooLarge) or not isinstance(error, Unavailable):
                self._give_up(log, error, began)
                return
            log.append(ev.Requeued(why=Masker().text(str(error))))
            raise
        log.update(lambda state: rules.handed_over(state) if state.since == began else None)

    def _give_up(self, log: Log, error: Exception, since: int) -> None:
        detail = Masker().text(f"It cannot be handed to Celery. {type(error).__name__}: {error}")
        logger.error("Task %r: %s", log.state.task_id, detail)
        evidence = ev.Evidence(detail=detail)
        failure = rules.task_failure(log.state.task, "rejected", evidence, told=log.state.told)
        event = rules.handed_over(log.state) if log.state.ending else failure
        log.update(lambda state: event if state.since == since else None)

    def _prepare(self, log: Log) -> Callable[[], None] | None:
        state = log.state
        message = stored_message(log, state.failures_at(rules.TASK).order)
        opened = None
        with suppress(Refused):
            opened = OpenMessage.of(message, self._app)
        if not (self.is_supervisor or (opened and not state.ending)):
            return None
        if state.ending:
            return partial(self._end, state, opened)
        if not opened:
            if state.told == "all":  # A chord counts no task that names no group.
                message = message._replace(headers=message.headers | {"group": None})
            return partial(self._send, state, fresh(message), [])
        opened = opened.without_chord() if state.told == "all" else opened
        return partial(self._send, state, opened.fresh(), opened.later_ids())

    def _send(self, state: JobState, message: Received, later_ids: list[str]) -> None:
        app = self._app
        if backend := self._results.backend_of(state.task):
            with outages("result backend"):
                for task_id in (state.task_id, *later_ids):
                    found = backend.get_task_meta(task_id, cache=False)["status"]
                    if found not in (states.PENDING, states.SUCCESS):
                        backend.forget(task_id)
        # RabbitMQ would drop a message for a queue that no worker has declared yet.
        declare = [app.amqp.queues[state.queue]] if state.queue else []
        with outages("broker"), confirming(app.connection_for_write()) as connection:
            connection.ensure_connection(max_retries=0)
            publish_again(connection, message, state.queue, declare)

    def _end(self, state: JobState, opened: OpenMessage | None) -> None:
        assert state.ending
        task = self._app.tasks.get(state.task)
        request = opened.context() if opened else Context(id=state.task_id)
        options = {"request": request, "store_result": not request.ignore_result}
        with outages("result backend"):
            backend = (task or self._app).backend
            if state.ending.outcome == "cancelled":
                backend.mark_as_revoked(state.task_id, state.ending.why, **options)
            else:
                why = f"{state.failures_at(rules.TASK).detail} {state.ending.why}"
                backend.mark_as_failure(state.task_id, WorkerLostError(why), **options)
