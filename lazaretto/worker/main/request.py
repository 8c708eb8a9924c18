"""Handles a job's message in the worker's main process.

Stock handling of a death, a time limit or a revocation would end the task. Here each is only
reported to the monitor, and the task stays pending.
"""

import logging
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from celery.exceptions import Ignore, Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state as worker_state

from lazaretto.celery_internals.worker import OpenRequest, error_of, pool_process
from lazaretto.dispatch.message import DISPATCH_HEADER, describe_request
from lazaretto.errors import LazarettoError
from lazaretto.model.events import Created
from lazaretto.worker.ipc.folder import TICKET, Ticket
from lazaretto.worker.main.message_tracker import MessageTracker, tracker_of

# The pool has no way to say "no limit" where the worker has a default.
_NEVER = 365 * 86400
_DEATHS = WorkerLostError | Terminated | TimeLimitExceeded

logger = logging.getLogger("lazaretto")


def _shortest(*limits: Sequence[float | None]) -> float | None:
    return min((limit for pair in limits for limit in pair if limit), default=None)


class JobRequest(OpenRequest):
    """Celery's `Request`, changed so that a death or a time limit does not end the task."""

    time_limits: Sequence[float | None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tracker: MessageTracker = tracker_of(self.app)
        dispatch = self.request_dict.get(DISPATCH_HEADER)
        self._stored = isinstance(dispatch, int)
        # The first record of a job that was sent by name, if the monitor has to store it.
        self.unstored: Created | None = None
        if not self._stored:
            with suppress(LazarettoError):  # The pool process meets that too, and reports it.
                created = describe_request(self.task, self.context)
                self._stored = self._tracker.adopt(created, self.task)
                self.unstored = None if self._stored else created
        # The log keeps both. A message held for its ETA would also crash the worker when
        # Redis restarts.
        self.forget_times()
        of_task = self.task.time_limit, self.task.soft_time_limit
        of_worker = self._tracker.worker.time_limit, self._tracker.worker.soft_time_limit
        limit = _shortest(self.time_limits) or _shortest(of_task, of_worker)
        if limit:
            self.time_limits = (_NEVER, _NEVER)
        self.ticket = Ticket(
            token=uuid.uuid4().hex,
            job_id=self.id,
            task=self.type,
            dispatch=dispatch or 1,
            folder=str(self._tracker.folder.path),
            lease=self._tracker.lease.id,
            worker=self._tracker.lease.worker,
            main_pid=self._tracker.pid,
            time_limit=limit,
            stored=self._stored,
        )
        self.request_dict[TICKET] = self.ticket.model_dump()
        self.process: Any = None
        self._was_active = False
        self.received_at = time.monotonic()
        self._give_back = self._tracker.intake.way_back(self.message)
        self._tracker.receive(self)

    def revoked(self) -> bool:
        """Return False: the pool process must get the message, to cancel or to deliver the job."""
        super().revoked()
        return False

    def on_revoked(self) -> None:
        self.request_dict[TICKET]["revoked"] = True

    def terminate(self, pool: Any, signal: Any = None) -> None:
        self._tracker.folder.report_revoked([self.id])

    def cancel(self, pool: Any, signal: Any = None, emit_retry: bool = True) -> None:
        """Kill the job's process, as Celery asks in a cold shutdown."""
        self._tracker.announce_stop()
        if self.process:
            pool.terminate_job(self.worker_pid, 9)

    def acknowledge(self) -> None:
        # Until the store has the job, the message is all there is of it.
        if self.is_stored:
            super().acknowledge()

    @property
    def is_stored(self) -> bool:
        if self.unstored and self._tracker.folder.has_been_stored(self.ticket.token):
            self._stored = True
        return self._stored

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.ticket.started = True
        self.process = pool_process(self._tracker.worker, pid)
        super().on_accepted(pid, time_accepted)
        self._was_active = True
        self.acknowledge()

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """Do nothing. The pool goes on to kill the process, and that is reported like any death."""

    @property
    def has_returned(self) -> bool:
        return self._was_active and self not in worker_state.active_requests

    def on_failure(
        self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False
    ) -> None:
        error = error_of(exc_info)
        if return_ok and not isinstance(error, Ignore) and not self._tracker.holds(self):
            self.send_event("task-failed", exception=repr(error), traceback=exc_info.traceback)
        elif not isinstance(error, _DEATHS | Ignore):
            logger.error("Job %s cannot be started in this worker's pool: %r", self.id, error)
        worker_state.task_ready(self)
        self._tracker.finish(self)

    def let_go(self, *, cleanly: bool) -> None:
        if cleanly or self.is_stored:
            super().acknowledge()
        else:
            self._tracker.intake.soon(self._give_back)
