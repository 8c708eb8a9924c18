"""Tracks the messages in a worker's main process, and keeps its monitor process alive.

It starts no thread, because the pool forks from here.
"""

import logging
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from typing import Any

from celery import Celery, Task

from lazaretto.celery_internals.consumer import Intake
from lazaretto.celery_internals.worker import pool_spawns
from lazaretto.errors import ConfigError, Unavailable
from lazaretto.model.events import Created
from lazaretto.model.summary import summarize
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.cache.workers import Lease, WorkerStatus
from lazaretto.tasks.definition import Definitions
from lazaretto.worker.ipc.dumps import WorkerDumps
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.fresh import AppLocation, FreshMonitor, changed_settings
from lazaretto.worker.monitor.process import leave_parent_behind, run_monitor
from lazaretto.worker.wiring import Wiring

logger = logging.getLogger("lazaretto")

_TICK = 0.1
# A message that waits longer for a pool process is acknowledged where it is.
_UNACKNOWLEDGED_SECONDS = 1.0


def tracker_of(app: Celery) -> "MessageTracker":
    tracker: MessageTracker = app.lazaretto_tracker
    return tracker


def _has_died(request: Any) -> bool:
    return request.process is not None and request.process.exitcode is not None


class MessageTracker:
    """Keeps track of the job messages that the worker holds, and keeps its monitor process alive.

    It gives each message a ticket in the worker's folder, and reports there what the pool did.
    """

    # Set by the consumer's step, before any message arrives.
    intake: Intake

    def __init__(self, worker: Any, wiring: Wiring, pool: str) -> None:
        self.worker = worker
        self._wiring = wiring
        self.pid = os.getpid()
        self._requests: dict[str, Any] = {}
        self._store_down_until = 0.0
        self.lease = Lease(id=uuid.uuid4().hex, worker=worker.hostname, pool=pool)
        watches_tasks = bool(wiring.settings.quarantine_tasks)
        store = wiring.dispatcher.catalog.store.url if watches_tasks else None
        self.folder = WorkerFolder.create(store)
        self._monitor = MonitorKeeper(worker, wiring, self.folder, self.lease)
        self._offered: tuple[int, list[str]] | None = None
        self._closed = False
        self._stopping = False
        self._next_tick = 0.0

    def start(self) -> None:
        self._offer()
        self._monitor.start()
        if self.lease.pool != "prefork":
            WorkerDumps(self.folder).enable()

    def _offer(self) -> None:
        """Tell the monitor what this worker can do. A remote command can change its queues."""
        app = self.worker.app
        queues = sorted(app.amqp.queues.consume_from)
        if self._offered != (len(app.tasks), queues):
            tasks = sorted(filter(Definitions(app).get, app.tasks))
            self.folder.offer(WorkerStatus(tasks=tasks, queues=queues).model_dump_json())
            self._offered = len(app.tasks), queues

    def announce_stop(self) -> None:
        self._stopping = True
        with suppress(OSError):
            self._restore_folder()
        self.folder.announce_stop()

    def _restore_folder(self) -> None:
        """Put back what a cleaner of temporary files has taken."""
        if self._closed or self.folder.is_whole():
            return
        logger.warning(
            "The worker's folder %s was emptied, and is being restored. Exclude it from whatever "
            "cleans temporary files, or set TMPDIR to another folder.",
            self.folder.path,
        )
        self.folder.set_up()
        # For a run that has just ended, this only has the monitor look at the log.
        for request in self._requests.values():
            self._hand_to_monitor(request)
        if self._stopping:
            self.folder.announce_stop()
        self._offered = None
        self._offer()

    def _hand_to_monitor(self, request: Any) -> None:
        if request.unstored:
            self.folder.report_unstored(request.ticket.token, request.unstored)
        self.folder.hold(request.ticket)

    def close(self) -> None:
        """Let the monitor record what became of the last runs, before a container ends it."""
        if os.getpid() == self.pid and not self._closed:
            self.announce_stop()
            self._closed = True
            with suppress(OSError):
                (self.folder.path / "closed").touch()
            self._monitor.wait_for_end()
            self.folder.remove()

    def tick(self) -> None:
        """Look after the folder, the monitor and the messages, on the consumer's timer."""
        if not self._closed:
            self._restore_folder()
            self._offer()
            self._monitor.tick()
        self._follow_requests()

    def _follow_requests(self) -> None:
        # The pool itself can take five seconds to notice a death and replace the process.
        requests = list(self._requests.values())
        dead = [*filter(_has_died, requests)]
        if self.worker.hub and dead:
            self.worker.pool.maintain_pool()
        for request in requests:
            if request.has_returned or (request in dead and not self.holds(request)):
                self.finish(request)
        if self.intake.has_deadline and not self._stopping:
            self._acknowledge_the_stored()
        self._follow_soon()

    def _acknowledge_the_stored(self) -> None:
        """Acknowledge the messages that have been held for long, if their jobs are stored.

        A supervisor sends such a job again if this worker is lost, or loses its connection.
        """
        long_ago = time.monotonic() - _UNACKNOWLEDGED_SECONDS
        due = [r for r in self._requests.values() if r.received_at < long_ago and r.is_stored]
        if self.intake.allow_for(sum(not request.ticket.started for request in due)):
            for request in due:
                request.acknowledge()

    def _follow_soon(self) -> None:
        """Look at the messages in hand again shortly, between the consumer's own ticks."""
        if self._requests and (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + _TICK * 0.9
            self.worker.timer.call_after(_TICK, self._follow_requests)

    def adopt(self, created: Created, task: Task) -> bool:
        """Store a job that was sent by name. If that fails, the monitor goes on trying."""
        dispatcher = self._wiring.dispatcher
        # Should this worker die between the job's first record and its markers, a supervisor adds
        # them. Unlike a guard, this lets the job be stored when Redis is down.
        reminder = Due("received", created.id)
        with suppress(Unavailable):
            dispatcher.schedule.add(reminder, dispatcher.lease_seconds)
        # Plain tasks wait while we do, so an outage is not tried again for every message.
        if time.monotonic() < self._store_down_until:
            return False
        try:
            log = dispatcher.catalog.create(created, self.lease.worker, task._definition.version)
        except Unavailable:
            self._store_down_until = time.monotonic() + 3 * dispatcher.lease_seconds
            return False
        with suppress(Unavailable):
            dispatcher.schedule.done(reminder)
            if log.state.seq == 1:  # It may be long before a pool process is free to announce it.
                dispatcher.rows.put(log, summarize(log.state), task._definition, created)
        return True

    def receive(self, request: Any) -> None:
        self._restore_folder()
        self._hand_to_monitor(request)
        self._requests[request.ticket.token] = request
        self._follow_soon()

    def holds(self, request: Any) -> bool:
        """Return whether a message is still in hand.

        It is not once the run has ended well, or the monitor has seen to its death.
        """
        self._restore_folder()
        return (self.folder.path / "held" / str(request.ticket.token)).exists()

    def finish(self, request: Any) -> None:
        self._restore_folder()
        if self._requests.pop(request.ticket.token, None):
            request.ticket.exit_code = request.process.exitcode if request.process else None
            request.let_go(cleanly=request.ticket.exit_code is None and not self.holds(request))
            self.folder.report_over(request.ticket)

    def drop_unstarted(self) -> None:
        """Give up the prefetched messages, which Celery forgets when its connection ends."""
        self._restore_folder()
        for token, request in list(self._requests.items()):
            if not request.ticket.started:
                self.folder.report_over(self._requests.pop(token).ticket)


# One that has lived this long is started again at once. After shorter lives the wait doubles,
# up to a lease: until then the worker holds messages, and can start none.
_STEADY_SECONDS = 10
_FIRST_WAIT = 0.1


class MonitorKeeper:
    """Starts the monitor from the main process, and starts it again when it dies.

    A fork is quick, shares the app's memory and keeps what the app has set up. But on macOS it is
    never safe, and nor is it once jobs run on this process's threads or greenlets.
    """

    def __init__(self, worker: Any, wiring: Wiring, folder: WorkerFolder, lease: Lease) -> None:
        self._worker = worker
        self._wiring = wiring
        self._folder = folder
        self._lease = lease
        self._may_fork = sys.platform == "linux" and not pool_spawns(worker)
        self._location: AppLocation | None = None
        if not self._may_fork or lease.pool != "prefork":
            self._location = AppLocation.of(worker.app)
        self._forked = 0
        self._fresh: subprocess.Popen[bytes] | None = None
        self._started_at = 0.0
        self._wait = 0.0
        self._restart_at: float | None = None

    def start(self) -> None:
        """Start the monitor before the pool, while a fork has no connections or jobs to inherit."""
        if not self._location and self._lease.pool in ("gevent", "eventlet"):
            raise ConfigError(
                f"On the {self._lease.pool} pool, Lazaretto's monitor must be able to import the "
                "Celery app. Assign the app to a variable at the top level of a module."
            )
        self._launch(fork=self._may_fork)

    def _launch(self, *, fork: bool) -> None:
        self._started_at = time.monotonic()
        if fork or not self._location:
            self._fork()
            return
        self._fresh = FreshMonitor(
            self._location,
            changed_settings(self._worker.app),
            self._wiring.settings,
            str(self._folder.path),
            self._lease,
            os.getpid(),
            self._worker.loglevel,
            self._worker.logfile,
        ).start()

    def _fork(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream:
                stream.flush()
        main_pid = os.getpid()
        self._forked = os.fork()
        if self._forked == 0:
            try:
                leave_parent_behind(self._worker.app)
                run_monitor(self._wiring, self._folder, self._lease, main_pid)
            except BaseException:
                logger.exception("Lazaretto's monitor process has failed")
            finally:
                os._exit(0)

    def tick(self) -> None:
        now = time.monotonic()
        if self._has_just_died():
            was_steady = now - self._started_at > _STEADY_SECONDS
            wait = 0 if was_steady else self._wait
            self._wait = min(2 * wait or _FIRST_WAIT, self._wiring.settings.lease_seconds)
            self._restart_at = now + wait
            logger.error("Lazaretto's monitor process died, and will be restarted in %g s", wait)
        if self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            try:
                self._launch(fork=self._may_fork and self._lease.pool == "prefork")
            except OSError as error:  # no memory, or too many processes
                logger.error("Lazaretto's monitor process cannot be started: %s", error)
                self._restart_at = now + _STEADY_SECONDS

    def _has_just_died(self) -> bool:
        if self._fresh:
            has_died = self._fresh.poll() is not None
        else:
            has_died = bool(self._forked) and _has_exited(self._forked)
        if has_died:
            self._fresh = None
            self._forked = 0
        return has_died

    def wait_for_end(self) -> None:
        """Wait for a monitor that has been told to end. It is not started again."""
        self._restart_at = None
        if self._fresh:
            self._fresh.wait()
        elif self._forked:
            with suppress(ChildProcessError):
                os.waitpid(self._forked, 0)
        self._fresh = None
        self._forked = 0


def _has_exited(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True
