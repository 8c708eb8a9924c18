"""Ordered sets of jobs in Redis, which are worked through a few at a time."""

from typing import Literal, NamedTuple, Self

from lazaretto.storage.cache.client import Cache, in_batches

# How many jobs of a set are dealt with in one step.
BATCH = 16

# A member's score is -1 for the label, 0 for a job that is ticked, and else the job's rank.
_TICK = """
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then return end
for index = 2, #ARGV do redis.call('ZADD', KEYS[1], 'XX', 0, ARGV[index]) end
"""

_ADD_OR_TICK = f"""
local has_room = redis.call('ZCARD', KEYS[1]) < {BATCH}
redis.call('ZADD', KEYS[1], 'NX', has_room and 0 or ARGV[2], ARGV[1])
return redis.call('ZSCORE', KEYS[1], ARGV[1])
"""

_TOP_UP = f"""
local room = math.max(0, {BATCH} - redis.call('ZCOUNT', KEYS[1], 0, 0))
local jobs = redis.call('ZRANGEBYSCORE', KEYS[1], '(0', '+inf', 'LIMIT', 0, room)
for _, job in ipairs(jobs) do redis.call('ZADD', KEYS[1], 0, job) end
return jobs
"""

# The smaller set is copied into the larger, or each step of a long line would copy all of it.
_MOVE = """
local was_member = redis.call('ZREM', KEYS[1], ARGV[1])
local from, to = KEYS[1], KEYS[2]
if redis.call('ZCARD', from) > redis.call('ZCARD', to) then from, to = to, from end
local jobs = redis.call('ZRANGE', from, 0, -1, 'WITHSCORES')
for index = 1, #jobs, 2 do redis.call('ZADD', to, jobs[index + 1], jobs[index]) end
redis.call('DEL', from)
if to ~= KEYS[2] then redis.call('RENAME', to, KEYS[2]) end
return was_member
"""


class Front(NamedTuple):
    """A set's label, with a batch of its ticked jobs and the next batch of the others."""

    label: str
    ticked: list[str]
    pending: list[str]

    @property
    def is_empty(self) -> bool:
        return not (self.ticked or self.pending)


class JobSet:
    """Holds job ids in order. Each is pending until it is ticked, and stays until it is removed.

    | kind | named after | members | a ticked one |
    |---|---|---|---|
    | `children` | their parent | the shards or children that have not ended | has been read |
    | `behind` | a job | the exclusive jobs that wait for it | |
    | `queued` | a backlog | its jobs that no worker has claimed | may have a message |
    """

    def __init__(
        self, cache: Cache, kind: Literal["children", "behind", "queued"], name: str
    ) -> None:
        self._cache = cache
        self._name = name
        self._key = cache.key("set", kind, name)

    def fill(self, label: str, job_ids: list[str]) -> None:
        """Replace the set with these jobs, all pending. `label` says what they are there for."""
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.delete(self._key).zadd(self._key, {label: -1})
            for some in in_batches(enumerate(job_ids, 1)):
                batch.zadd(self._key, {job_id: rank for rank, job_id in some})
            batch.execute()

    def add(self, job_id: str, rank: float) -> None:
        """Add a pending job, unless it is there. A rank is above 0, and the lowest comes first."""
        with self._cache.redis() as client:
            client.zadd(self._key, {job_id: rank}, nx=True)

    def add_or_tick(self, job_id: str, rank: float) -> bool:
        """Add a job, ticked if the set has less than a batch. Return whether it is ticked now."""
        return not float(self._cache.run(_ADD_OR_TICK, [self._key], [job_id, rank]))

    def tick(self, label: str, job_ids: list[str]) -> None:
        """Tick these jobs, unless the set has been filled under another label meanwhile."""
        self._cache.run(_TICK, [self._key], [label, *job_ids])

    def top_up(self) -> list[str]:
        """Tick the first pending jobs until a whole batch is ticked, and return those."""
        return list(self._cache.run(_TOP_UP, [self._key], []))

    def remove(self, *job_ids: str) -> None:
        if job_ids:
            with self._cache.redis() as client:
                client.zrem(self._key, *job_ids)

    def move_to(self, other: Self) -> bool:
        """Move all jobs to another set, but for the one that it is named after.

        Return whether that one was among them.
        """
        return bool(self._cache.run(_MOVE, [self._key, other._key], [other._name]))

    def expire(self, seconds: int) -> None:
        """Have Redis drop the set after this time, or at once if it is 0."""
        with self._cache.redis() as client:
            client.expire(self._key, seconds)

    def members(self, limit: int = -1) -> list[str]:
        """Return the first so many jobs, or all. The ticked ones come first."""
        with self._cache.redis() as client:
            return list(client.zrangebyscore(self._key, 0, "+inf", 0, limit))

    def front(self) -> Front:
        with self._cache.redis() as client, client.pipeline() as batch:
            for lowest, highest in ((-1, -1), (0, 0), ("(0", "+inf")):
                batch.zrangebyscore(self._key, lowest, highest, 0, BATCH)
            label, ticked, pending = batch.execute()
        return Front("".join(label), ticked, pending)
