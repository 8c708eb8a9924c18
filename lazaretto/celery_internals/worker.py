"""A worker's main process: its requests, its pool and its commands."""

import select
from collections.abc import Callable, Iterator
from typing import Any

from billiard.einfo import ExceptionWithTraceback
from celery import Celery
from celery.app.task import Context
from celery.utils.functional import maybe_list
from celery.worker.control import Panel
from celery.worker.request import Request

_POOLS = {
    "celery.concurrency.prefork": "prefork",
    "celery.concurrency.thread": "threads",
    "celery.concurrency.solo": "solo",
    "celery.concurrency.gevent": "gevent",
    "celery.concurrency.eventlet": "eventlet",
}
# A pool process that has begun a report needs only a core to finish it, unless it has been killed.
_SECONDS_TO_FINISH_A_REPORT = 5.0


def error_of(exc_info: Any) -> BaseException:
    """Return the exception that a request's `on_failure` is told of, which the pool may wrap."""
    found = exc_info.exception
    error: BaseException = found.exc if isinstance(found, ExceptionWithTraceback) else found
    return error


class OpenRequest(Request):  # type: ignore[misc]
    """Celery's `Request`, with public names for what a subclass of ours has to change."""

    @property
    def context(self) -> Context:
        """The request as a task would see it."""
        return self._context

    def forget_times(self) -> None:
        """Have the worker neither hold the message for its ETA nor drop it as expired."""
        self._eta = None
        self._expires = None

    def on_revoked(self) -> None:
        """Takes the place of Celery's own handling, which would end the task."""

    def _announce_revoked(self, *args: Any, **kwargs: Any) -> None:
        self.on_revoked()


def pool_name(worker: Any) -> str:
    """As `--pool` has it. A subclass of one of Celery's pools counts as that pool."""
    modules = (each.__module__ for each in worker.pool_cls.__mro__)
    return next(filter(None, map(_POOLS.get, modules)), "custom")


def pool_spawns(worker: Any) -> bool:
    """Whether the pool was told not to fork, which it can be since Celery 5.7."""
    return getattr(worker, "pool_start_method", "fork") != "fork"


def pool_process(worker: Any, pid: int) -> Any:
    """The prefork pool's own object for one of its processes, or None."""
    return next((each for each in _pool_processes(worker) if each.pid == pid), None)


def _pool_processes(worker: Any) -> Any:
    return getattr(getattr(worker.pool, "_pool", None), "_pool", ())


def watch_dying_processes_again(worker: Any) -> None:
    """Before the pool joins a new connection's event loop.

    It stops watching a process as that dies, which may be before the process can be collected. If
    the broker is then lost, the pool tries to watch a descriptor of None, and the worker ends.
    """
    for process in _pool_processes(worker):
        if getattr(process, "_sentinel_poll", 0) is None:
            del process._sentinel_poll


def read_reports_whole(worker: Any) -> None:
    """Have the prefork pool finish reading a process's report before it does anything else.

    The report of a task that has raised, as a job does to leave its process, takes two writes.
    Celery forgets the first if it loses the broker before the second. It then misreads that pipe,
    so the process is never heard again, or the worker ends.
    """
    handler: Any = getattr(getattr(worker.pool, "_pool", None), "_result_handler", None)
    if not (stock := getattr(type(handler), "_recv_message", None)):
        return

    def read(add_reader: Any, pipe: int, callback: Any) -> Iterator[None]:
        # Twice for each task, so not by `multiprocessing`'s `wait`, which builds a selector.
        readable = select.poll()
        readable.register(pipe, select.POLLIN)
        if readable.poll(0):
            for _ in stock(handler, add_reader, pipe, callback):
                if not readable.poll(_SECONDS_TO_FINISH_A_REPORT * 1000):
                    yield

    handler._recv_message = read


def hear_of_revoking(listener: Callable[[Celery, list[str]], object]) -> None:
    """Celery has no signal for revoking a task that no worker holds, such as a parked job."""

    def telling(command: Callable[..., Any]) -> Callable[..., Any]:
        def revoke(state: Any, **arguments: Any) -> Any:
            listener(state.app, [str(each) for each in maybe_list(arguments["task_id"])])
            return command(state, **arguments)

        revoke.stock = command  # type: ignore[attr-defined]
        return revoke

    for name in ("revoke", "terminate"):
        Panel.data[name] = telling(getattr(Panel.data[name], "stock", Panel.data[name]))


def before_soft_shutdown(worker: Any, listener: Callable[[], object]) -> None:
    """The signal `worker_shutting_down` is sent only once a soft shutdown's time is up."""
    stock = worker.wait_for_soft_shutdown

    def tell_and_wait() -> None:
        listener()
        stock()

    worker.wait_for_soft_shutdown = tell_and_wait


def intercept_unknown_tasks(consumer: Any, handle: Callable[[Any], bool]) -> None:
    """`handle` gets each message whose task is not registered. If it returns False, Celery does.

    The signal `task_unknown` is sent only after Celery has stored FAILURE.
    """
    stock = consumer.on_unknown_task

    def on_unknown_task(body: Any, message: Any, error: Exception) -> None:
        if not handle(message):
            stock(body, message, error)

    consumer.on_unknown_task = on_unknown_task
