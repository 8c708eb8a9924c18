"""The steps that put Lazaretto into every `celery worker` of an app."""

import atexit
import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.utils.functional import maybe_list
from celery.worker.control import Panel

from lazaretto.errors import LazarettoError
from lazaretto.worker.log_lines import label_lines
from lazaretto.worker.main.message_tracker import MessageTracker, tracker_of
from lazaretto.worker.wiring import Wiring, check_servers

# Imported before the pool forks, so that no pool process has to.
importlib.import_module("lazaretto.worker.pool.execution")

logger = logging.getLogger("lazaretto")


class WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks the set-up, and starts the monitor process before the pool."""

    def __init__(self, worker: Any, **options: Any) -> None:
        try:
            wiring: Wiring = worker.app.lazaretto._wiring
            check_servers(wiring.dispatcher)
        except LazarettoError as error:
            print(f"Error: {error}", file=sys.__stderr__)
            raise SystemExit(1) from None
        pool = worker.pool_cls.__module__.rpartition(".")[2].replace("thread", "threads")
        if pool != "prefork":
            logger.warning(
                "The %s pool runs jobs inside the worker itself. Lazaretto checkpoints and resumes "
                "them, but cannot enforce unit_timeout, unit_memory or a time limit, or stop a "
                "unit that is cancelled; and a crash ends the worker, so it is recorded as "
                "worker_lost, without a stack. The prefork pool lacks none of this.",
                pool,
            )
        self._tracker = worker.app.lazaretto_tracker = MessageTracker(worker, wiring, pool)
        label_lines()
        # Now, while this process has no connections or pool for the monitor to inherit.
        self._tracker.start_monitor()
        signals.worker_shutting_down.connect(self.close, weak=False)
        signals.worker_shutdown.connect(self._after_pool, weak=False)
        atexit.register(self._tracker.close)
        for command in ("revoke", "terminate"):
            Panel.data[command] = _also_cancelling(Panel.data[command])

    def close(self, *args: Any, **kwargs: Any) -> None:
        self._tracker.folder.announce_stop()

    def _after_pool(self, **kwargs: Any) -> None:
        self._tracker.close()


def _also_cancelling(command: Callable[..., Any]) -> Callable[..., Any]:
    """Celery has no signal for revoking a task that no worker holds, such as a parked job."""
    command = getattr(command, "stock", command)

    def revoke(state: Any, **arguments: Any) -> Any:
        if tracker := getattr(state.app, "lazaretto_tracker", None):
            tracker.folder.report_revoked([str(each) for each in maybe_list(arguments["task_id"])])
        return command(state, **arguments)

    revoke.stock = command  # type: ignore[attr-defined]
    return revoke


def _survive_lost_connection(channel: Any) -> None:
    """Kombu hands prefetched messages back through the connection that it has just torn down.

    While Redis is away that ends the worker, and one that is busy with jobs always has some.
    """
    restore = channel.qos.restore_unacked

    def restore_if_connected(*args: Any, **kwargs: Any) -> Any:
        return restore(*args, **kwargs) if channel.connection.client else None

    channel.qos.restore_unacked = restore_if_connected


class ConsumerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Runs the message tracker on the consumer's timer, for as long as that is connected."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None

    def start(self, consumer: Any) -> None:
        self._timer = consumer.timer.call_repeatedly(0.1, tracker_of(consumer.app).tick)
        if consumer.connection.transport.driver_type == "redis":
            _survive_lost_connection(consumer.task_consumer.channel)

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            tracker_of(consumer.app).drop_unstarted()

    shutdown = stop
