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
from lazaretto.model.summary import Running, Summary
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.fleet import Fleet
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.limits.in_redis import RedisLimits
from lazaretto.storage.log.writer import Log

_HANG_SECONDS = 1.0
_SHUN_SECONDS = 10.0

logger = logging.getLogger("lazaretto")


class Channel:
    """With only the store, changes are left in its inbox, and supervisors do the rest."""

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
        """On Redis's clock if that can be reached, by which later records are then dated too."""
        return shared_clock.now()

    def reader(self, catalog: Catalog | None = None) -> JobReader:
        """Return a reader of jobs, for one answer. `catalog` may be a view that remembers."""
        return JobReader(catalog or self._catalog)

    def summary(self, job_id: str) -> Summary | None:
        """The latest that the job's worker has reported, which may be newer than its log."""
        return None

    def running(self, job_ids: list[str]) -> list[Running]:
        """What the workers of these jobs last saw them doing."""
        return []

    def whole_index(self) -> Index | None:
        """The index in Redis, if it can be reached and knows every unfinished job."""
        return None

    def cache(self) -> Cache | None:
        return None

    def limits(self) -> RedisLimits | None:
        return None

    def limits_in_use(self) -> list[tuple[LimitState, float]]:
        """Each with the time on Redis's clock. Empty if that cannot be reached."""
        return []

    def fleet(self) -> Fleet | None:
        """The living workers, if Redis can be reached."""
        return None


class WatchingChannel(Channel):
    """Reads what workers have told Redis, if that is there. Changes go by the store."""

    def __init__(self, catalog: Catalog, cache: Cache) -> None:
        super().__init__(catalog)
        self._cache = cache
        self._index = Index(cache)
        self._shunned_until = 0.0

    @contextmanager
    def _unless_it_hangs(self) -> Iterator[None]:
        """An action on many jobs or shards waits for one timeout, and not for one each."""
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
            self._cache.now()
        return super().now()

    def summary(self, job_id: str) -> Summary | None:
        with suppress(Unavailable), self._unless_it_hangs():
            return self._index.get(job_id)
        return None

    def running(self, job_ids: list[str]) -> list[Running]:
        with suppress(Unavailable), self._unless_it_hangs():
            return self._index.running(job_ids) if job_ids else []
        return []

    def reader(self, catalog: Catalog | None = None) -> JobReader:
        return JobReader(catalog or self._catalog, self._cache, self._unless_it_hangs)

    def cache(self) -> Cache:
        return self._cache


class RedisChannel(WatchingChannel):
    """With the app's Redis and broker. While those are away it falls back on the store."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.catalog, dispatcher.cache)
        self._dispatcher = dispatcher

    def enqueue(self, created: Created, by: str, version: str | None) -> None:
        self._dispatcher.enqueue(created, by, version)

    def sync(self, log: Log, *, paced: bool = False) -> bool:
        try:
            with self._unless_it_hangs():
                self._dispatcher.sync(log, paced=paced)
        except Unavailable as error:
            job = f"Job {log.state.id} is {log.state.name}"
            logger.warning("%s, and Celery will be told after the outage. %s", job, error)
            with suppress(Unavailable):
                super().sync(log)
            return False
        return True

    def hurry(self, job_id: str) -> None:
        with suppress(Unavailable), self._unless_it_hangs():
            self._dispatcher.schedule.add(Due("request", job_id), 0)

    def forget(self, job_id: str) -> None:
        try:
            self._dispatcher.forget(job_id)
        except Unavailable:
            super().forget(job_id)

    def whole_index(self) -> Index | None:
        try:
            return self._dispatcher.index if self._dispatcher.rebuild.complete() else None
        except Unavailable as error:
            logger.warning("Reading the store instead of Redis, which is slower. %s", error)
            return None

    def limits(self) -> RedisLimits:
        return self._dispatcher.limits

    def limits_in_use(self) -> list[tuple[LimitState, float]]:
        with suppress(Unavailable), self._unless_it_hangs():
            return [*map(self.limits().read, self.limits().names())]
        return []

    def fleet(self) -> Fleet | None:
        with suppress(Unavailable), self._unless_it_hangs():
            return self._dispatcher.statuses.fleet()
        return None
