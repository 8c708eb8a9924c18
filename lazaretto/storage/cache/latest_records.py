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


def to_note(job: Summary) -> dict[str, Any] | None:
    """Return what the script that writes a job's row needs in order to add its last record."""
    if not (job.hash and job.updated_at):
        return None
    at = min(job.updated_at, shared_clock.now()).timestamp()
    text = json.dumps([job.id, job.seq, job.hash])
    limits = {"most": _MOST, "kept_seconds": _KEPT_SECONDS}
    return {"text": text, "at": repr(at), "second": int(at), **limits}


class LatestRecords:
    """The last record of each second, of those that rows were written from.

    A store that goes back loses its newest writes, and takes none for a while. So one of these is
    lost if any is, and checking them costs the same however many jobs there are.
    """

    _key = Key("latest-records")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def read(self) -> list[Noted]:
        """Return them all, oldest first."""
        with self._cache.redis() as client:
            return [Noted(*json.loads(each)) for each in client.zrange(self._key, 0, -1)]

    def drop(self, records: list[Noted]) -> None:
        if records:
            with self._cache.redis() as client:
                client.zrem(self._key, *map(json.dumps, records))
