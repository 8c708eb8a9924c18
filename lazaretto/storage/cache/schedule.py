"""What supervisors have to look at, and when."""

import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lazaretto.storage.cache.client import Cache, Key

_HOST = uuid.uuid4().hex[:12]
_LANES_TRIED = 100

_ADD_TO_LANE = """
if ARGV[4] == '1' then redis.call('ZREM', KEYS[1], ARGV[1]) end
redis.call('ZADD', KEYS[1], 'NX', ARGV[2], ARGV[1])
local next = redis.call('ZSCORE', KEYS[2], ARGV[3])
if not next or tonumber(next) > tonumber(ARGV[2]) then
    redis.call('ZADD', KEYS[2], ARGV[2], ARGV[3])
end
"""

# What is taken is only hidden for a while. The lane that has had its turn goes behind the others.
_TAKE_FROM_LANE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local item = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, 1)[1]
if item then redis.call('ZADD', KEYS[1], now + ARGV[2], item) end
local first = redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')[2]
if first then
    redis.call('ZADD', KEYS[2], math.max(now, tonumber(first)), ARGV[1])
else
    redis.call('ZREM', KEYS[2], ARGV[1])
end
return item
"""


class Due(NamedTuple):
    """`tag` is the number of the record whose wait is over, or else any word.

    `lane` names the job whose backlog it is part of, if that can be long.
    """

    tag: str
    job_id: str
    lane: str = ""

    @property
    def text(self) -> str:
        return f"{self.tag} {self.job_id}"


class Schedule:
    """The jobs that supervisors are to look at, each from a time on Redis's clock.

    Lanes take turns, an item at a time, so that a long one holds up nothing but itself.
    """

    _due = Key("due")
    # Each lane, with a time before which it has nothing due.
    _lanes = Key("due-lanes")

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._lease = lease_seconds

    def add(self, due: Due, seconds: float, *, replace: bool = False) -> None:
        """If `due` is there already it keeps its time, unless that is to be replaced."""
        when = self._cache.now() + seconds
        with self._cache.redis() as client:
            if due.lane:
                keys = self._key(due), self._lanes
                client.eval(_ADD_TO_LANE, 2, *keys, due.text, when, due.lane, int(replace))
            else:
                client.zadd(self._due, {due.text: when}, nx=not replace)
        self._cache.end_turn("due")

    def has(self, due: Due) -> bool:
        with self._cache.redis() as client:
            return client.zscore(self._key(due), due.text) is not None

    def take(self, limit: int) -> list[Due]:
        """Up to `limit` that are in no lane, and one that is. Each comes again unless `done`."""
        found = [(text, "") for text in self._cache.take(self._due, limit, self._lease)]
        with self._cache.redis() as client:
            first = client.zrange(self._lanes, 0, _LANES_TRIED - 1, withscores=True)
            now = self._cache.now() if first else 0
            for lane in (lane for lane, at in first if at <= now):
                keys = self._key(Due("", "", lane)), self._lanes
                if text := client.eval(_TAKE_FROM_LANE, 2, *keys, lane, self._lease):
                    found.append((text, lane))
                    break
        return [Due._make([*text.split(" ", 1), lane]) for text, lane in found]

    def done(self, due: Due) -> None:
        with self._cache.redis() as client:
            client.zrem(self._key(due), due.text)

    def _key(self, due: Due) -> str:
        return f"{self._lanes}:{due.lane}" if due.lane else self._due

    @contextmanager
    def guard(self, job_id: str) -> Iterator[None]:
        """If the block does not finish, a supervisor finishes its work from the log."""
        # Named by thread, so that trying again through an outage does not pile guards up.
        due = Due(f"guard-{_HOST}-{os.getpid()}-{threading.get_ident()}", job_id)
        self.add(due, self._lease)
        yield
        self.done(due)

    def bookmark(self, folder: str) -> str:
        """Where a slow sweep over these markers has got to."""
        with self._cache.redis() as client:
            return str(client.get(self._cache.key("bookmark", folder)) or "")

    def set_bookmark(self, folder: str, job_id: str) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key("bookmark", folder), job_id)
