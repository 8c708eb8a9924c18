"""Lazaretto in a worker's main process. It starts no thread: the pool forks from here."""

import logging
import os
import sys
import time
import uuid
from contextlib import suppress
from typing import Any

from celery import Celery, Task
from celery.app.task import Context

from lazaretto.dispatch.message import describe_request
from lazaretto.errors import LazarettoError, Unavailable
from lazaretto.storage.cache.leases import Lease
from lazaretto.worker.ipc.folder import Ticket, WorkerFolder
from lazaretto.worker.monitor.process import run_monitor
from lazaretto.worker.wiring import Wiring

logger = logging.getLogger("lazaretto")


def tracker_of(app: Celery) -> "MessageTracker":
    tracker: MessageTracker = app.lazaretto_tracker
    return tracker


class MessageTracker:
    """Keeps track of the job messages that the worker holds, and keeps its monitor process alive.

    It gives each message a ticket in the worker's folder, and reports there what the pool did.
    """

    def __init__(self, worker: Any, wiring: Wiring, pool: str) -> None:
        self._worker = worker
        self._wiring = wiring
        self._pid = os.getpid()
        self._monitor = 0
        self._requests: dict[str, Any] = {}
        self._store_down_until = 0.0
        self.lease = Lease(id=uuid.uuid4().hex, worker=worker.hostname, pool=pool)
        self.time_limits = worker.time_limit, worker.soft_time_limit
        self.folder = WorkerFolder.create()

    def start_monitor(self) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream:
                stream.flush()
        self._monitor = os.fork()
        if self._monitor == 0:
            try:
                run_monitor(self._wiring, self.folder, self.lease, self._pid)
            except BaseException:
                logger.exception("The monitor failed")
            finally:
                os._exit(0)

    def close(self) -> None:
        """Let the monitor record what became of the last runs, before a container ends it."""
        if os.getpid() == self._pid and self._monitor:
            self.folder.announce_stop()
            with suppress(OSError):
                (self.folder.path / "closed").touch()
            with suppress(ChildProcessError):
                os.waitpid(self._monitor, 0)
            self._monitor = 0
            self.folder.remove()

    def tick(self) -> None:
        # The pool itself can take five seconds to notice a death and replace the process.
        requests = list(self._requests.values())
        if self._worker.hub and any(r.process and r.process.exitcode is not None for r in requests):
            self._worker.pool.maintain_pool()
        for request in requests:
            if request.ticket.started and not self.holds(request):
                self.finish(request)
        if self._monitor and _has_exited(self._monitor):
            logger.error("Lazaretto's monitor process died, and is being started again")
            self.start_monitor()

    def adopt(self, task: Task, request: Context) -> bool:
        """Store a job that was sent by name. If that fails, the pool process does it."""
        # Plain tasks wait while we do, so an outage is not tried again for every message.
        if time.monotonic() < self._store_down_until:
            return False
        try:
            created = describe_request(task, request)
            version = task._definition.version
            log = self._wiring.dispatcher.catalog.create(created, self.lease.worker, version)
        except Unavailable:
            self._store_down_until = time.monotonic() + 3 * self._wiring.settings.lease_seconds
            return False
        except LazarettoError:
            return False
        return log.state.seq > 0

    def receive(self, request: Any, dispatch: int, time_limit: float | None) -> Ticket:
        ticket = Ticket(
            token=uuid.uuid4().hex,
            job_id=request.id,
            task=request.type,
            dispatch=dispatch,
            folder=str(self.folder.path),
            lease=self.lease.id,
            worker=self.lease.worker,
            main_pid=self._pid,
            time_limit=time_limit,
        )
        self.folder.hold(ticket)
        self._requests[ticket.token] = request
        return ticket

    def holds(self, request: Any) -> bool:
        """False once the run has ended in good order, or the monitor has seen to its death."""
        return (self.folder.path / "held" / str(request.ticket.token)).exists()

    def finish(self, request: Any) -> None:
        if self._requests.pop(request.ticket.token, None):
            request.ticket.exit_code = request.process.exitcode if request.process else None
            request.let_go(cleanly=request.ticket.exit_code is None and not self.holds(request))
            self.folder.report_over(request.ticket)

    def drop_unstarted(self) -> None:
        """Celery forgets what it had prefetched when it loses or closes its connection."""
        for token, request in list(self._requests.items()):
            if not request.ticket.started:
                self.folder.report_over(self._requests.pop(token).ticket)

    def pool_process(self, pid: int) -> Any:
        processes = getattr(getattr(self._worker.pool, "_pool", None), "_pool", ())
        return next((each for each in processes if each.pid == pid), None)


def _has_exited(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True
