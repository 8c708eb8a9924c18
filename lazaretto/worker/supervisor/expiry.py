"""Finding the jobs that `retention` is to delete, at a low cost while there are none."""

import random
from datetime import UTC, datetime, timedelta

from lazaretto.dispatch.channel import RedisChannel
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.storage.backends.base import PAGE

_READ_AT_ONCE = 100
# Where requests are paid for: a round reads so many logs to no purpose, and so many more for
# each job that it has deleted.
_IN_VAIN = 2
_IN_VAIN_FOR_EACH_DELETED = 10


class Expiry:
    """The part of a supervisor that goes round the store's jobs, a page each minute."""

    def __init__(self, dispatcher: Dispatcher, retention: float, name: str) -> None:
        self._dispatcher = dispatcher
        self._catalog = dispatcher.catalog
        self._schedule = dispatcher.schedule
        self._retention = retention
        self._collector = Collector(dispatcher.catalog, RedisChannel(dispatcher), retention, name)

    def collect(self) -> None:
        """Delete a page of old jobs, and go on to the next for as long as pages are worth it."""
        if self._dispatcher.cache.try_lock("retention", min(60, max(1, self._retention / 10))):
            while self._collect_page(self._schedule.bookmark("jobs")):
                pass

    def _collect_page(self, after: str) -> bool:
        if (created := self._catalog.creation_times(after)) is not None:
            return self._collect_oldest(created)
        ids = self._catalog.page("jobs", after, _READ_AT_ONCE)
        self._schedule.set_bookmark("jobs", ids[-1] if len(ids) == _READ_AT_ONCE else "")
        return self._deleted_of(ids) >= _READ_AT_ONCE / 10

    def _collect_oldest(self, created: dict[str, datetime]) -> bool:
        """Delete old jobs, reading only the logs of those that were created long enough ago."""
        cutoff = datetime.now(UTC) - timedelta(seconds=self._retention)
        old = [job_id for job_id, at in created.items() if at < cutoff]
        young = [job_id for job_id, at in created.items() if at >= cutoff]
        # In a store that was copied, every object looks young.
        if young and self._deleted_of([random.choice(young)]):
            old = [*created]
        deleted = 0
        read = 0
        while read < len(old):
            allowed = _IN_VAIN + deleted * _IN_VAIN_FOR_EACH_DELETED - (read - deleted)
            if allowed <= 0:
                self._schedule.set_bookmark("jobs", old[read - 1])
                return False
            batch = old[read : read + min(allowed, _READ_AT_ONCE)]
            deleted += self._deleted_of(batch)
            read += len(batch)
        is_last = len(created) < PAGE
        self._schedule.set_bookmark("jobs", "" if is_last else [*created][-1])
        return deleted > 0 and not is_last

    def _deleted_of(self, ids: list[str]) -> int:
        return len(self._collector.collect(ids).deleted)
