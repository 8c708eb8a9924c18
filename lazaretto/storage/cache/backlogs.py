"""Queued jobs whose messages are held back, so that thousands do not fill the broker's queue."""

from lazaretto.storage.cache.client import Cache

_KEPT_SECONDS = 86400

_ADMIT = """
local admitted = {}
while redis.call('SCARD', KEYS[2]) < tonumber(ARGV[1]) do
    local job = redis.call('ZPOPMIN', KEYS[1])[1]
    if not job then break end
    redis.call('SADD', KEYS[2], job)
    redis.call('EXPIRE', KEYS[2], ARGV[2])
    admitted[#admitted + 1] = job
end
return admitted
"""

_HOLD = """
if redis.call('SISMEMBER', KEYS[2], ARGV[1]) == 1 then return 0 end
if redis.call('EXISTS', KEYS[1]) == 0 and redis.call('SCARD', KEYS[2]) < tonumber(ARGV[3]) then
    redis.call('SADD', KEYS[2], ARGV[1])
    redis.call('EXPIRE', KEYS[2], ARGV[4])
    return 0
end
redis.call('ZADD', KEYS[1], 'NX', ARGV[2], ARGV[1])
return 1
"""


class Backlogs:
    """For each lane: the jobs that are held back, and a window of those that may have a message."""

    def __init__(self, cache: Cache, width: int) -> None:
        self._cache = cache
        self._width = width

    def hold(self, lane: str, job_id: str, rank: float) -> bool:
        """False if the job is in the window, or has room there. The lowest rank is let in first."""
        with self._cache.redis() as client:
            given = job_id, rank, self._width, _KEPT_SECONDS
            return bool(client.eval(_HOLD, 2, *self._keys(lane), *given))

    def admit(self, lane: str) -> list[str]:
        """Fill the window, and return those who are new in it."""
        with self._cache.redis() as client:
            return list(client.eval(_ADMIT, 2, *self._keys(lane), self._width, _KEPT_SECONDS))

    def remove(self, lane: str, *job_ids: str) -> None:
        held, window = self._keys(lane)
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.zrem(held, *job_ids).srem(window, *job_ids).execute()

    def window(self, lane: str) -> list[str]:
        with self._cache.redis() as client:
            return list(client.smembers(self._keys(lane)[1]))

    def holds_any(self, lane: str) -> bool:
        with self._cache.redis() as client:
            return bool(client.exists(self._keys(lane)[0]))

    def _keys(self, lane: str) -> tuple[str, str]:
        return self._cache.key("backlog", lane), self._cache.key("window", lane)
