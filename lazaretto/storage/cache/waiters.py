"""The exclusive jobs that wait for a turn, of which one at a time is woken."""

import uuid

from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.schedule import Due, Schedule

# Returns whether the job that they now stand behind was one of them. The smaller set is copied.
_MOVE = """
local was_one = redis.call('SREM', KEYS[1], ARGV[1])
local from, to = KEYS[1], KEYS[2]
if redis.call('SCARD', from) > redis.call('SCARD', to) then from, to = to, from end
for _, job in ipairs(redis.call('SMEMBERS', from)) do redis.call('SADD', to, job) end
redis.call('DEL', from)
if to ~= KEYS[2] then redis.call('RENAME', to, KEYS[2]) end
return was_one
"""


class Waiters:
    """Each stands behind one job. The one that is woken takes all the others along behind it.

    Whatever then becomes of that one, `Dispatcher.announce` moves them on.
    """

    def __init__(self, cache: Cache, schedule: Schedule) -> None:
        self._cache = cache
        self._schedule = schedule

    def join(self, job_id: str, holder: str) -> None:
        """Put a job behind `holder`, with all who stand behind it."""
        with self._cache.redis() as client:
            client.sadd(self._key(holder), job_id)
            has_followers = client.exists(self._key(job_id))
        if has_followers:
            self._move(job_id, holder)

    def wake_one(self, job_id: str) -> None:
        """Of those behind a job that has ended, or that is held up."""
        with self._cache.redis() as client:
            waiter = client.srandmember(self._key(job_id))
        if waiter:
            self._move(job_id, waiter)

    def _move(self, from_id: str, to_id: str) -> None:
        with self._schedule.guard(to_id), self._cache.redis() as client:
            if client.eval(_MOVE, 2, self._key(from_id), self._key(to_id), to_id):
                # A tag of its own, or it could be taken for one that is being seen to.
                self._schedule.add(Due(f"turn-{uuid.uuid4().hex[:12]}", to_id), 0)

    def _key(self, job_id: str) -> str:
        return self._cache.key("waiters", job_id)
