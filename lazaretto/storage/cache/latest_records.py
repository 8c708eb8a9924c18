"""Some records that Redis has lately been told of, which show if the store goes back in time."""

import json
from typing import Any, NamedTuple

from lazaretto import shared_clock
from lazaretto.model.summary import Summary
from lazaretto.storage.cache.client import Cache, Key

_MOST = 64
# The last may be that of a job which has been deleted, whose id is not to stay for good.
_KEPT_SECONDS = 7 * 86400


class Noted(NamedTuple):
    """One record of one job."""

    job_id: str
    seq: int
    hash: str


class LatestRecords:
    """Has the last record of each second.

    A store that goes back loses its newest writes, and takes none for a while. So one of these is
    lost if any is, and checking them costs the same however many jobs there are.
    """

    _key = Key("latest-records")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def note(self, batch: Any, job: Summary) -> None:
        """Add the job's last record, as part of a pipeline."""
        if job.hash and job.updated_at:
            at = min(job.updated_at, shared_clock.now()).timestamp()
            batch.zremrangebyscore(self._key, int(at), at)
            batch.zadd(self._key, {json.dumps([job.id, job.seq, job.hash]): at})
            batch.zremrangebyrank(self._key, 0, -_MOST - 1).expire(self._key, _KEPT_SECONDS)

    def read(self) -> list[Noted]:
        """Return them all, oldest first."""
        with self._cache.redis() as client:
            return [Noted(*json.loads(each)) for each in client.zrange(self._key, 0, -1)]

    def drop(self, records: list[Noted]) -> None:
        if records:
            with self._cache.redis() as client:
                client.zrem(self._key, *map(json.dumps, records))
