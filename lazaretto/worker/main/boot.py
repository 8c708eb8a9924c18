"""Puts Lazaretto into every `celery worker` of an app.

A message for a job that this worker's code lacks, as in a rolling deploy, is left for another.
"""

import atexit
import gc
import importlib
import logging
import os
import sys
import time
from functools import partial
from typing import Any

from celery import Celery, bootsteps, signals

from lazaretto.celery_internals.broker import redis_refusal
from lazaretto.celery_internals.consumer import (
    Bookkeeping,
    Intake,
    never_give_up,
    wait_out_refusals,
)
from lazaretto.celery_internals.plain_requests import hear_of_discarded, intercept_ready_requests
from lazaretto.celery_internals.worker import (
    before_soft_shutdown,
    hear_of_revoking,
    intercept_unknown_tasks,
    pool_name,
    read_reports_whole,
    watch_dying_processes_again,
)
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.message import DISPATCH_HEADER
from lazaretto.errors import ConfigError, LazarettoError, Unavailable
from lazaretto.evidence.processes import limiting_group
from lazaretto.settings import Settings
from lazaretto.worker.main.message_tracker import MessageTracker, tracker_of
from lazaretto.worker.main.task_watcher import TaskWatcher
from lazaretto.worker.monitor.fresh import IS_MONITOR
from lazaretto.worker.pool.plain_tasks import watch_from_pool
from lazaretto.worker.reporting import label_lines, report_for_monitor
from lazaretto.worker.wiring import Wiring, check_servers

logger = logging.getLogger("lazaretto")

# Imported before the pool forks, so that no pool process has to.
importlib.import_module("lazaretto.worker.pool.execution")


class WorkerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks the set-up, and starts the monitor process before the pool."""

    def __init__(self, worker: Any, **options: Any) -> None:
        try:
            self._start_monitor(worker)
        except LazarettoError as error:
            print(f"Error: {error}", file=sys.__stderr__)
            raise SystemExit(1) from None
        signals.worker_shutting_down.connect(self.close, weak=False)
        signals.worker_shutdown.connect(self._after_pool, weak=False)
        # After the app's own receivers, which may set Sentry or OpenTelemetry up.
        signals.worker_process_init.connect(self._in_pool_process, weak=False)
        before_soft_shutdown(worker, self._hand_jobs_over)
        hear_of_revoking(_cancel_the_revoked)

    def _start_monitor(self, worker: Any) -> None:
        if os.environ.get(IS_MONITOR):
            raise ConfigError(
                "Importing the app starts a worker, and Lazaretto's monitor process has to import "
                'it. Start the worker only under `if __name__ == "__main__":`.'
            )
        wiring: Wiring = worker.app.lazaretto._wiring
        _wait_for_servers(wiring)
        pool = pool_name(worker)
        _check_limits(pool, wiring.settings)
        self._tracker = worker.app.lazaretto_tracker = MessageTracker(worker, wiring, pool)
        atexit.register(self._tracker.close)
        label_lines()
        self._tracker.start()
        if wiring.settings.quarantine_tasks:
            watch_from_pool(self._tracker.folder, wiring.dispatcher.cache)

    def close(self, *args: Any, **kwargs: Any) -> None:
        self._tracker.announce_stop()

    def _hand_jobs_over(self) -> None:
        """Give up the messages in hand, since the main process is about to sleep and start none."""
        self._tracker.announce_stop()
        self._tracker.drop_unstarted()

    def _in_pool_process(self, **kwargs: Any) -> None:
        # Rows that wait in blocks set off full collections, each of which would go through all
        # that has been imported. That took longer than everything else that is done for a row.
        gc.freeze()
        report_for_monitor(self._tracker.folder)

    def _after_pool(self, **kwargs: Any) -> None:
        self._tracker.close()


def _wait_for_servers(wiring: Wiring) -> None:
    """Check the servers, and wait for a Redis that says why it cannot serve us yet.

    That one is the right one, so it is not given up on.
    """
    may_wait = wiring.dispatcher.app.conf.broker_connection_retry_on_startup is not False
    while True:
        try:
            return check_servers(wiring.dispatcher)
        except Unavailable as error:
            if not (may_wait and redis_refusal(error)):
                raise
            logger.warning("Lazaretto waits to start. %s", error)
            time.sleep(1)


def _check_limits(pool: str, settings: Settings) -> None:
    if settings.memory_guard and pool != "prefork":
        raise ConfigError(
            f"memory_guard cannot stop a unit on the {pool} pool. Use --pool=prefork, or remove "
            "the setting."
        )
    if pool != "prefork":
        logger.warning(
            "The %s pool runs jobs inside the worker itself. So a crash ends the whole worker, "
            "unit_memory is refused, and a cancelled unit runs to its end. unit_timeout "
            "can stop a unit only if it %s; other overruns are only reported. Use --pool=prefork "
            "to avoid these limits.",
            pool,
            "is waiting for I/O or sleeping" if pool == "gevent" else "is async",
        )
    elif settings.memory_guard and not limiting_group():
        logger.warning(
            "memory_guard does nothing here: this worker's cgroup has no memory limit. Give its "
            "container a limit, or remove the setting."
        )


def _cancel_the_revoked(app: Celery, ids: list[str]) -> None:
    if tracker := getattr(app, "lazaretto_tracker", None):
        tracker.folder.report_revoked(ids)


class ConsumerStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Runs the message tracker on the consumer's timer, for as long as that is connected."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    _timer: Any = None
    _watcher: TaskWatcher | None = None

    def __init__(self, consumer: Any, **options: Any) -> None:
        wiring: Wiring = consumer.app.lazaretto._wiring
        dispatcher = wiring.dispatcher
        tracker = tracker_of(consumer.app)
        tracker.intake = Intake(consumer)
        if wiring.settings.quarantine_tasks:
            self._watcher = TaskWatcher(consumer, tracker.folder, wiring.settings, tracker.lease)
            intercept_ready_requests(consumer, self._watcher.admit)
            hear_of_discarded(consumer, self._watcher.discarded)
        intercept_unknown_tasks(consumer, partial(pass_on, dispatcher, tracker, consumer))
        self._bookkeeping = Bookkeeping()
        never_give_up(consumer)
        wait_out_refusals(consumer)

    def start(self, consumer: Any) -> None:
        watch_dying_processes_again(consumer.controller)
        read_reports_whole(consumer.controller)
        self._timer = consumer.timer.call_repeatedly(0.5, self._tick, (consumer.app,))
        if consumer.connection.transport.driver_type == "redis":
            self._bookkeeping.take_over(consumer.task_consumer.channel)

    def _tick(self, app: Celery) -> None:
        tracker_of(app).tick()
        self._bookkeeping.catch_up()
        if self._watcher:
            self._watcher.tick()

    def stop(self, consumer: Any) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            tracker_of(consumer.app).drop_unstarted()
            if self._watcher:
                self._watcher.disconnect()

    shutdown = stop


# Or the message would come straight back here.
_HOLD_SECONDS = 1


def pass_on(dispatcher: Dispatcher, tracker: MessageTracker, consumer: Any, message: Any) -> bool:
    """Leave a job for another worker, where Celery would fail it. False if it is no job."""
    headers = message.headers or {}
    task = headers.get("task")
    job_id = headers.get("id")
    if not (isinstance(task, str) and isinstance(job_id, str)):
        return False
    if isinstance(headers.get(DISPATCH_HEADER), int):
        # The store has it, so supervisors send it again. In the queue it would hold up the rest.
        tracker.folder.report_unknown(job_id)
        message.ack_log_error(logger, consumer.connection_errors)
    elif _is_known_elsewhere(dispatcher, task, message):
        consumer.timer.call_after(_HOLD_SECONDS, tracker.intake.way_back(message))
    else:
        return False
    logger.warning("Job %r is left for another worker: this one has no task %r.", job_id, task)
    return True


def _is_known_elsewhere(dispatcher: Dispatcher, task: str, message: Any) -> bool:
    """Return whether another worker has this job.

    The message was sent by name, and so may be for a plain task.
    """
    try:
        fleet = dispatcher.statuses.fleet()
    except Unavailable:
        return False
    # The key names the queue, unless the app has exchanges of its own.
    queue = (message.delivery_info or {}).get("routing_key")
    return fleet.is_known(task, queue if queue and fleet.may_serve(queue) else None)
