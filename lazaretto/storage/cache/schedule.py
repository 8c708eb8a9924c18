"""What supervisors have to look at, and when."""

import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lazaretto.storage.cache.client import Cache, Key

_HOST = uuid.uuid4().hex[:12]


class Due(NamedTuple):
    """`tag` is the number of the record whose wait is over, or else any word."""

    tag: str
    job_id: str


class Schedule:
    """The jobs that supervisors are to look at, each from a time on Redis's clock."""

    _due = Key("due")

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._lease = lease_seconds

    def add(self, due: Due, seconds: float) -> None:
        """Keeps the earlier time if `due` is there already."""
        when = self._cache.now() + seconds
        with self._cache.redis() as client:
            client.zadd(self._due, {" ".join(due): when}, nx=True)
        self._cache.end_turn("due")

    def has(self, due: Due) -> bool:
        with self._cache.redis() as client:
            return client.zscore(self._due, " ".join(due)) is not None

    def take(self, limit: int) -> list[Due]:
        items = self._cache.take(self._due, limit, self._lease)
        return [Due(*item.split(" ", 1)) for item in items]

    def done(self, due: Due) -> None:
        with self._cache.redis() as client:
            client.zrem(self._due, " ".join(due))

    @contextmanager
    def guard(self, job_id: str) -> Iterator[None]:
        """If the block does not finish, a supervisor finishes its work from the log."""
        # Named by thread, so that trying again through an outage does not pile guards up.
        due = Due(f"guard-{_HOST}-{os.getpid()}-{threading.get_ident()}", job_id)
        self.add(due, self._lease)
        yield
        self.done(due)

    def wait_for(self, other_id: str, job_id: str) -> None:
        with self._cache.redis() as client:
            client.sadd(self._cache.key("waiters", other_id), job_id)

    def wake_waiters(self, job_id: str) -> None:
        key = self._cache.key("waiters", job_id)
        with self._cache.redis() as client:
            for waiter in client.smembers(key):
                self.add(Due("awaited", waiter), 0)
                client.srem(key, waiter)

    def bookmark(self, folder: str) -> str:
        """Where a slow sweep over these markers has got to."""
        with self._cache.redis() as client:
            return str(client.get(self._cache.key("bookmark", folder)) or "")

    def set_bookmark(self, folder: str, job_id: str) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key("bookmark", folder), job_id)
