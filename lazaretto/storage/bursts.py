"""Parkings that wait for the webhook, gathered by fingerprint."""

from typing import NamedTuple

from lazaretto.model.summary import Entry
from lazaretto.storage.cache import Cache

_GATHER_SECONDS = 5
# After a message, more of the same are gathered for this long.
_QUIET_SECONDS = 300
_SENDING_SECONDS = 60


class Burst(NamedTuple):
    first: Entry
    size: int
    tries: int


class Bursts:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._due = cache, cache.key("bursts")

    def add(self, entry: Entry) -> None:
        mark, due = entry.fingerprint, self._cache.now() + _GATHER_SECONDS
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.rpush(self._cache.key("burst", mark), entry.model_dump_json())
            batch.zadd(self._due, {mark: due}, nx=True).execute()

    def take(self) -> Burst | None:
        with self._cache.redis() as client:
            while marks := self._cache.take(self._due, 1, _SENDING_SECONDS):
                if burst := self._open(marks[0]):
                    return burst
                client.zrem(self._due, marks[0])
                if client.exists(self._cache.key("burst", marks[0])):  # added just now
                    client.zadd(self._due, {marks[0]: 0})
        return None

    def _open(self, mark: str) -> Burst | None:
        key = self._cache.key("burst", mark)
        with self._cache.redis() as client:
            if not (first := client.lindex(key, 0)):
                return None
            tries = client.incr(self._cache.key("burst-tries", mark))
            return Burst(Entry.model_validate_json(first), client.llen(key), tries)

    def retry(self, burst: Burst, seconds: float) -> None:
        with self._cache.redis() as client:
            client.zadd(self._due, {burst.first.fingerprint: self._cache.now() + seconds})

    def done(self, burst: Burst) -> None:
        mark = burst.first.fingerprint
        self.retry(burst, _QUIET_SECONDS)
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.ltrim(self._cache.key("burst", mark), burst.size, -1)
            batch.delete(self._cache.key("burst-tries", mark)).execute()
