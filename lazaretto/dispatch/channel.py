"""How an operator's process reaches the workers: by Redis and the broker, or by the store alone."""

import logging
from contextlib import suppress

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import Unavailable
from lazaretto.model.events import Created
from lazaretto.model.summary import Running, Summary
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.fleet import Fleet
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.schedule import Due
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.limits.in_redis import RedisLimits
from lazaretto.storage.log.writer import Log

logger = logging.getLogger("lazaretto")


class Channel:
    """With only the store, changes are left in its inbox, and supervisors do the rest."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def enqueue(self, created: Created, by: str, version: str | None) -> None:
        """Store a new job, and have it sent to a worker."""
        self._catalog.create(created, by, version)
        self._catalog.inbox.leave(created.id)

    def sync(self, log: Log) -> bool:
        """Do what the log's last record implies. False if a supervisor has to do the rest."""
        self._catalog.update_markers(log.state)
        return False

    def hurry(self, job_id: str) -> None:
        """Have a supervisor look at the job's requests now, and not on its next round."""

    def forget(self, job_id: str) -> None:
        """Take a job that has been deleted out of the lists."""
        self._catalog.note_unlisted_deletion()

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

    def fleet(self) -> Fleet | None:
        """The living workers, if Redis can be reached."""
        return None


class WatchingChannel(Channel):
    """Reads what workers have told Redis, if that is there. Changes go by the store."""

    def __init__(self, catalog: Catalog, cache: Cache) -> None:
        super().__init__(catalog)
        self._cache = cache
        self._index = Index(cache)

    def summary(self, job_id: str) -> Summary | None:
        with suppress(Unavailable):
            return self._index.get(job_id)
        return None

    def running(self, job_ids: list[str]) -> list[Running]:
        with suppress(Unavailable):
            return self._index.running(job_ids) if job_ids else []
        return []

    def cache(self) -> Cache:
        return self._cache


class RedisChannel(WatchingChannel):
    """With the app's Redis and broker. While those are away it falls back on the store."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__(dispatcher.catalog, dispatcher.cache)
        self._dispatcher = dispatcher

    def enqueue(self, created: Created, by: str, version: str | None) -> None:
        self._dispatcher.enqueue(created, by, version)

    def sync(self, log: Log) -> bool:
        try:
            self._dispatcher.sync(log)
        except Unavailable as error:
            logger.warning("Recorded; job %s will go on after the outage. %s", log.state.id, error)
            return False
        return True

    def hurry(self, job_id: str) -> None:
        with suppress(Unavailable):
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
            logger.warning("Reading the store instead. %s", error)
            return None

    def limits(self) -> RedisLimits:
        return self._dispatcher.limits

    def fleet(self) -> Fleet | None:
        with suppress(Unavailable):
            return self._dispatcher.statuses.fleet()
        return None
