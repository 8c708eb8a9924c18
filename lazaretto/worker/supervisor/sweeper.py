"""Finding a job that every quicker way has missed."""

import random
from collections.abc import Callable

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.log.reader import LogReader

_SWEPT_AT_ONCE = 3
# Of the jobs that the sweep finds at rest, the share whose logs it reads all the same.
_SHARE_READ_AT_REST = 0.05


class Sweeper:
    """The part of a supervisor that goes round the unfinished jobs, a few at a time."""

    def __init__(
        self, dispatcher: Dispatcher, lease: float, examine: Callable[[str], bool]
    ) -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._schedule = dispatcher.schedule
        self._lease = lease
        self._examine = examine

    def sweep(self) -> None:
        """It costs the same however many jobs there are."""
        if self._dispatcher.cache.turn("sweep", 3 * self._lease):
            ids = self._catalog.page("live", self._schedule.bookmark("live"), _SWEPT_AT_ONCE)
            for job_id in ids:
                if random.random() < _SHARE_READ_AT_REST or not self._is_at_rest(job_id):
                    self._examine(job_id)
            self._schedule.set_bookmark("live", ids[-1] if len(ids) == _SWEPT_AT_ONCE else "")

    def _is_at_rest(self, job_id: str) -> bool:
        """Whether Redis knows what the job waits for, and its log has not grown since."""
        if not (job := self._dispatcher.index.get(job_id)):
            return False
        if job.phase == "queued":
            sent = self._dispatcher.sent.get(job_id)
            is_awaited = bool(sent and sent.dispatch == job.since)
        elif job.phase == "waiting":
            is_awaited = (
                job.stuck or job.in_review or self._schedule.has(Due(str(job.since), job_id))
            )
        else:
            is_awaited = job.phase in ("quarantined", "paused")
        return is_awaited and not LogReader(self._catalog.store, job_id).fetch(job.seq + 1)
