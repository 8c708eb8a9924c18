"""Observes how each run of a plain task begins and ends, in the worker's main process.

Celery and the task's own `Request` class go on doing what they do. There are two exceptions, both
for a run that has died and would be delivered again. The observer decides when that happens. And
after a hard time limit no failure is stored, or the task's chain and chord could never go on.
"""

import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

from celery import VERSION, Task
from celery.exceptions import (
    Ignore,
    Reject,
    Retry,
    Terminated,
    TimeLimitExceeded,
    WorkerLostError,
)
from celery.utils.imports import symbol_by_name
from celery.worker import state as worker_state
from celery.worker.request import Request

from lazaretto.celery_internals.worker import error_of
from lazaretto.model.events import Told

_DEATHS = WorkerLostError | TimeLimitExceeded | SystemExit | KeyboardInterrupt
_TOLD_OF_REJECT: Told = "all" if VERSION >= (5, 7) else "caller"

logger = logging.getLogger("lazaretto")


class Failed(NamedTuple):
    """How a run has failed.

    Attributes:
        exc_info: Celery's account of the error, with its traceback.
        deliver_again: if set, the observer must call this or else the request's `hold`. It
            returns False if the message could not be sent.
        comes_back: the broker will deliver the message again, whatever the observer does.
        is_death: the task did not raise `error`, but its process has exited or been stopped.
    """

    error: BaseException
    exc_info: Any
    told: Told
    deliver_again: Callable[[], object] | None = None
    comes_back: bool = False
    is_death: bool = False


class Observer(Protocol):
    """Hears once of each run's start and end. With some pools, any thread may call it."""

    def started(self, request: Any) -> None: ...

    def ended(self, request: Any, failed: Failed | None) -> None: ...


def observe(task: Task, observer: Observer) -> None:
    """Have `observer` hear of the task's runs. Call it before the consumer starts."""
    own = symbol_by_name(task.Request)
    bases = (_Outer, _Inner) if own is Request else (_Outer, own, _Inner)
    task.Request = type(own.__name__, bases, {"observer": observer})


class _Inner(Request):  # type: ignore[misc]
    """Lies between a task's own class and Celery's, and sees what Celery is about to do."""

    _is_dead = False
    _is_no_failure = False
    _deliver_again: Callable[[], object] | None = None

    def reject(self, requeue: bool = False) -> None:
        if self._deliver_again:
            return
        if requeue and not self.acknowledged:
            if self._is_dead:
                self._deliver_again = partial(super().reject, requeue)
                return
            self._is_no_failure = True
        super().reject(requeue)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        task = self.task
        acks = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
        if not soft and task.acks_late and not acks:
            self.reject(requeue=True)
        if soft or not self._deliver_again:
            super().on_timeout(soft, timeout)
            return
        worker_state.task_ready(self)
        logger.error("Hard time limit (%ss) exceeded for %s[%s]", timeout, self.name, self.id)

    # These two exist since Celery 5.7.

    def _success_was_stored(self) -> Any:
        found = super()._success_was_stored()
        self._is_no_failure = bool(found)
        return found

    def _retry_worker_lost(self, *args: Any) -> bool:
        retry = partial(super()._retry_worker_lost, *args)
        if self.task.max_retries is None:
            self._deliver_again = retry
            return True
        self._is_no_failure = bool(retry())
        return self._is_no_failure


class _Outer(Request):  # type: ignore[misc]
    """Lies above a task's own class, which need not call Celery's methods."""

    observer: Observer
    _has_ended = False
    # For the observer.
    lazaretto_token = lazaretto_note = lazaretto_slot = None

    def __init_subclass__(cls) -> None:
        """Celery makes a subclass for each task, whose `on_success` calls none of ours."""
        if not (stock := vars(cls).get("on_success")):
            return

        @wraps(stock)
        def on_success(self: _Outer, outcome: Any, **kwargs: Any) -> Any:
            if not isinstance(outcome, tuple):  # A thread or greenlet has exited. Celery raises.
                self._failed(outcome, "caller")
            elif not outcome[0]:
                self._end()
            return stock(self, outcome, **kwargs)

        cls.on_success = on_success

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        if not self._has_ended:
            self.observer.started(self)
        super().on_accepted(*args, **kwargs)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        # A task may also raise one of these, such as the `WorkerLostError` of another.
        self._is_dead = isinstance(error_of(exc_info), _DEATHS) and not kwargs.get("return_ok")
        try:
            return super().on_failure(exc_info, *args, **kwargs)
        finally:
            self._failed(exc_info, "all")

    def on_timeout(self, soft: bool, timeout: float) -> None:
        self._is_dead = self._is_dead or not soft
        try:
            super().on_timeout(soft, timeout)
        finally:
            if not soft:  # The prefork pool has called `on_failure` too, but gevent has not.
                self._end(self._failure(TimeLimitExceeded(timeout), None, "all"))

    def hold(self) -> None:
        """Give the message up without telling anybody that the task has ended."""
        worker_state.task_ready(self)
        self.acknowledge()
        self.send_event("task-quarantined", name=self.name)

    def _announce_revoked(self, *args: Any, **kwargs: Any) -> None:
        self._end()
        super()._announce_revoked(*args, **kwargs)

    def _failed(self, exc_info: Any, told: Told) -> None:
        self._end(self._failure(error_of(exc_info), exc_info, told))

    def _failure(self, error: BaseException, exc_info: Any, told: Told) -> Failed | None:
        task = self.task
        if self._deliver_again:
            return Failed(error, exc_info, "nobody", self._deliver_again, is_death=True)
        if self._already_cancelled:  # by a cold shutdown, or for a lost connection
            return None if task.acks_late else Failed(Terminated(), None, "nobody")
        if self._is_no_failure or isinstance(error, Retry | Ignore | Terminated):
            return None
        if (
            task.acks_late
            and not self.acknowledged
            and (told != "all" or type(error) is MemoryError)
        ):
            return Failed(error, exc_info, told, comes_back=True)  # Celery has raised.
        if isinstance(error, Reject):
            return None if error.requeue else Failed(error, exc_info, _TOLD_OF_REJECT)
        is_expected = isinstance(error, tuple(task.throws)) and not self._is_dead
        return None if is_expected else Failed(error, exc_info, told, is_death=self._is_dead)

    def _end(self, failed: Failed | None = None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.observer.ended(self, failed)


def intercept_ready_requests(consumer: Any, handle: Callable[[Any, Any], object]) -> None:
    """`handle` gets the function that gives a request to the pool, and each one that is due."""
    consumer.on_task_request = partial(handle, consumer.on_task_request)


def hear_of_discarded(consumer: Any, listener: Callable[[Any, Exception], object]) -> None:
    """`listener` gets each message that Celery is about to drop as unknown or unreadable."""

    def telling(stock: Callable[..., object]) -> Callable[..., object]:
        def discard(*args: Any) -> object:
            listener(args[-2], args[-1])
            return stock(*args)

        return discard

    for name in ("on_unknown_task", "on_invalid_task", "on_decode_error"):
        setattr(consumer, name, telling(getattr(consumer, name)))
