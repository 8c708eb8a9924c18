"""What supervisors have to look at, and when."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from lazaretto.storage.cache.client import Cache, Key

_HOST = uuid.uuid4().hex[:12]
_BACKLOGS_TRIED = 100

# It returns Redis's time, and whether the last key exists. Supervisors are woken only if they would
# otherwise rest for too long.
_ADD = """
local items, backlogs, lock = unpack(KEYS)
local item, seconds, backlog, replace = unpack(ARGV)
local time = redis.call('TIME')
local when = string.format('%.6f', time[1] + time[2] / 1e6 + seconds)
if replace == '1' then redis.call('ZREM', items, item) end
redis.call('ZADD', items, 'NX', when, item)
if backlog ~= '' then
    local next = redis.call('ZSCORE', backlogs, backlog)
    if not next or tonumber(next) > tonumber(when) then
        redis.call('ZADD', backlogs, when, backlog)
    end
end
if redis.call('PTTL', lock) > seconds * 1000 then redis.call('DEL', lock) end
return {time[1], time[2], redis.call('EXISTS', KEYS[#KEYS])}
"""

# What is taken is only hidden for a while. The backlog that was served goes behind the others.
_TAKE_FROM_BACKLOG = """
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
    """An item of the schedule.

    Attributes:
        tag: the number of the record whose wait is over, or else any word.
        job_id: the job to look at.
        backlog: the backlog that the item is part of, if it may be one of thousands.
    """

    tag: str
    job_id: str
    backlog: str = ""

    @property
    def text(self) -> str:
        return f"{self.tag} {self.job_id}"


@dataclass
class Guard:
    """An item that stands in the schedule while somebody works on a job.

    Attributes:
        lease_is_alive: what was found of the lease that was named when it was left.
        is_lifted: whether the script that changes the job's row has taken it out.
    """

    due: Due
    lease_is_alive: bool
    is_lifted: bool = False


class Schedule:
    """The jobs that supervisors are to look at, each from a time on Redis's clock.

    Backlogs are served in rotation, an item at a time, so that a long one holds up only itself.
    """

    _due = Key("due")
    # Each backlog, with a time before which it has nothing due.
    _backlogs = Key("due-backlogs")

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._lease = lease_seconds

    def add(self, due: Due, seconds: float, *, replace: bool = False) -> None:
        """Add an item. One that is there already keeps its time, unless that is to be replaced."""
        self._add(due, seconds, replace, "")

    def _add(self, due: Due, seconds: float, replace: bool, lease_id: str) -> bool:
        """Add an item and read Redis's clock, and return whether that lease is alive."""
        cache = self._cache
        keys = [self._key(due), self._backlogs, cache.lock_key("due"), cache.key("alive", lease_id)]
        began = time.monotonic()
        *now, is_alive = cache.run(_ADD, keys, [due.text, seconds, due.backlog, int(replace)])
        cache.note_time(int(now[0]) + int(now[1]) / 1e6, began)
        return bool(is_alive)

    def has(self, due: Due) -> bool:
        with self._cache.redis() as client:
            return client.zscore(self._key(due), due.text) is not None

    def take(self, limit: int) -> list[Due]:
        """Return up to `limit` items of no backlog, and one of a backlog, whose time has come.

        Each comes again after a lease, unless it is `done`.
        """
        found = [(text, "") for text in self._cache.take(self._due, limit, self._lease)]
        with self._cache.redis() as client:
            first = client.zrange(self._backlogs, 0, _BACKLOGS_TRIED - 1, withscores=True)
            now = self._cache.now() if first else 0
            for backlog in (backlog for backlog, at in first if at <= now):
                keys = self._key(Due("", "", backlog)), self._backlogs
                if text := client.eval(_TAKE_FROM_BACKLOG, 2, *keys, backlog, self._lease):
                    found.append((text, backlog))
                    break
        return [Due._make([*text.split(" ", 1), backlog]) for text, backlog in found]

    def done(self, due: Due) -> None:
        with self._cache.redis() as client:
            client.zrem(self._key(due), due.text)

    def repeat_while(self, has_work: Callable[[], bool], due: Due, seconds: float) -> None:
        """Have an item that was taken come again after `seconds`, unless its work is done."""
        if not has_work():
            self.done(due)
        # Asked again, since whoever has added work just now found `due` still in the schedule.
        if has_work():
            self.add(due, seconds, replace=True)

    def _key(self, due: Due) -> str:
        return f"{self._backlogs}:{due.backlog}" if due.backlog else self._due

    def leave_guard(self, job_id: str, lease_id: str = "") -> Guard:
        """Have a supervisor look at the job after a lease, unless the guard is lifted by then."""
        # Named by thread, so that trying again through an outage does not pile guards up.
        due = Due(f"guard-{_HOST}-{os.getpid()}-{threading.get_ident()}", job_id)
        return Guard(due, self._add(due, self._lease, False, lease_id))

    @contextmanager
    def guard(self, job_id: str, lease_id: str = "") -> Iterator[Guard]:
        """Have a supervisor finish the block's work from the job's log, if the block does not."""
        guard = self.leave_guard(job_id, lease_id)
        yield guard
        self.lift(guard)

    def lift(self, guard: Guard) -> None:
        if not guard.is_lifted:
            self.done(guard.due)

    def bookmark(self, folder: str) -> str:
        """Return where a slow sweep over these markers has got to."""
        with self._cache.redis() as client:
            return str(client.get(self._cache.key("bookmark", folder)) or "")

    def set_bookmark(self, folder: str, job_id: str) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key("bookmark", folder), job_id)
