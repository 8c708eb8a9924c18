"""How an operator's process reaches the workers: by Redis and the broker, or by the store alone."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from lazaretto import shared_clock
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.reader import JobReader
from lazaretto.dispatch.waits import cancel_descendants
from lazaretto.errors import Unavailable
from lazaretto.model.events import Created
from lazaretto.model.limits import LimitState
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.limits import RedisLimits
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.cache.workers import Fleet
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

_HANG_SECONDS = 1.0
_SHUN_SECONDS = 10.0

logger = logging.getLogger("lazaretto")


class Channel:
    """Reaches workers by the store alone: it leaves changes in the inbox, for supervisors.

    Attributes:
        dispatcher: the app's Redis and broker, which only a `RedisChannel` has.
    """

    dispatcher: Dispatcher | None = None

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def enqueue(self, created: Created, by: str, version: str | None) -> None:
        """Store a new job, and have it sent to a worker."""
        self._catalog.create(created, by, version)
        self._catalog.inbox.leave(created.id)

    def sync(self, log: Log, *, paced: bool = False) -> bool:
        """Do what the log's last record implies. Returns False if a supervisor has to do the rest.

        With `paced`, the job's message waits for its place in its parent's backlog.
        """
        self._catalog.update_markers(log.state)
        cancel_descendants(self._catalog, log.state)
        return False

    def hurry(self, job_id: str) -> None:
        """Have a supervisor look at the job's requests now, and not on its next round."""

    def forget(self, job_id: str) -> None:
        """Take a job that has been deleted out of the lists."""
        self._catalog.note_unlisted_deletion()

    def now(self) -> datetime:
        """Return the time, by Redis's clock if that can be reached. Later records follow it."""
        return shared_clock.now()

    def reader(self, catalog: Catalog | None = None) -> JobReader:
        """Return a reader of jobs, for one answer. `catalog` may be a view that remembers."""
        return JobReader(catalog or self._catalog)

    def cache(self) -> Cache | None:
        return None

    def limits(self) -> RedisLimits | None:
        return None

    def limits_in_use(self) -> list[tuple[LimitState, float]]:
        """Return each limit with the time on Redis's clock, or none if Redis is away."""
        return []

    def fleet(self) -> Fleet | None:
        """Return the living workers, if Redis can be reached."""
        return None


class RedisChannel(Channel):
    """Reaches workers by the app's Redis and broker, and by the store while those are away."""

    dispatcher: Dispatcher

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.catalog)
        self.dispatcher = dispatcher
        self._shunned_until = 0.0

    @contextmanager
    def _unless_it_hangs(self) -> Iterator[None]:
        """Refuse at once for a while after a timeout, so that many jobs wait for only one."""
        if (began := time.monotonic()) < self._shunned_until:
            raise Unavailable("Redis, the broker or the result backend has not answered in time.")
        try:
            yield
        except Unavailable:
            if time.monotonic() - began > _HANG_SECONDS:
                self._shunned_until = time.monotonic() + _SHUN_SECONDS
            raise

    def now(self) -> datetime:
        with suppress(Unavailable), self._unless_it_hangs():
            self.dispatcher.cache.now()
        return super().now()

    def reader(self, catalog: Catalog | None = None) -> JobReader:
        return JobReader(catalog or self._catalog, self.dispatcher.cache, self._unless_it_hangs)

    def cache(self) -> Cache:
        return self.dispatcher.cache

    def enqueue(self, created: Created, by: str, version: str | None) -> None:
        self.dispatcher.enqueue(created, by, version)

    def sync(self, log: Log, *, paced: bool = False) -> bool:
        try:
            with self._unless_it_hangs():
                self.dispatcher.sync(log, paced=paced)
        except Unavailable as error:
            job = f"Job {log.state.id} is {log.state.name}"
            logger.warning("%s, and Celery will be told after the outage. %s", job, error)
            with suppress(Unavailable):
                super().sync(log)
            return False
        return True

    def hurry(self, job_id: str) -> None:
        with suppress(Unavailable), self._unless_it_hangs():
            self.dispatcher.schedule.add(Due("request", job_id), 0)

    def forget(self, job_id: str) -> None:
        try:
            self.dispatcher.index.forget(job_id)
        except Unavailable:
            super().forget(job_id)

    def limits(self) -> RedisLimits:
        return self.dispatcher.limits

    def limits_in_use(self) -> list[tuple[LimitState, float]]:
        with suppress(Unavailable), self._unless_it_hangs():
            return [*map(self.limits().read, self.limits().names())]
        return []

    def fleet(self) -> Fleet | None:
        with suppress(Unavailable), self._unless_it_hangs():
            return self.dispatcher.statuses.fleet()
        return None
