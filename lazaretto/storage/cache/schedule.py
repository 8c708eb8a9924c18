"""What supervisors have to look at, and when."""

import os
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from redis import ResponseError, WatchError

from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache

_HOST = uuid.uuid4().hex[:12]


class Due(NamedTuple):
    """`tag` is the number of the record whose wait is over, or else any word."""

    tag: str
    job_id: str


class Sent(Derived):
    """A message that the broker has confirmed, and no worker has claimed yet."""

    job_id: str
    dispatch: int
    queue: str | None
    at: float
    resends: int = 0


class Schedule:
    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache, self._lease = cache, lease_seconds
        self._due, self._unread = cache.key("due"), cache.key("unread")
        self._sent, self._sent_due = cache.key("sent"), cache.key("sent-due")

    def add(self, due: Due, seconds: float) -> None:
        """Keeps the earlier time if `due` is there already."""
        when = self._cache.now() + seconds
        with self._cache.redis() as client:
            client.zadd(self._due, {" ".join(due): when}, nx=True)

    def ping(self) -> None:
        with self._cache.redis() as client:
            client.ping()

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

    def sent(self, job_id: str) -> Sent | None:
        with self._cache.redis() as client:
            found = client.hget(self._sent, job_id)
        return Sent.model_validate_json(found) if found else None

    def watch_sent(self, sent: Sent, until: float) -> None:
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.hset(self._sent, sent.job_id, sent.model_dump_json())
            batch.zadd(self._sent_due, {sent.job_id: until})
            batch.execute()

    def forget_sent(self, job_id: str) -> None:
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.hdel(self._sent, job_id).zrem(self._sent_due, job_id).execute()

    def take_sent(self, limit: int) -> list[Sent]:
        ids = self._cache.take(self._sent_due, limit, self._lease)
        with self._cache.redis() as client:
            found = client.hmget(self._sent, ids) if ids else []
        return [Sent.model_validate_json(each) for each in found if each]

    def wait_for(self, other_id: str, job_id: str) -> None:
        with self._cache.redis() as client:
            client.sadd(self._cache.key("waiters", other_id), job_id)

    def wake_waiters(self, job_id: str) -> None:
        key = self._cache.key("waiters", job_id)
        with self._cache.redis() as client:
            for waiter in client.smembers(key):
                self.add(Due("awaited", waiter), 0)
                client.srem(key, waiter)

    def ask(self, job_id: str, action: str) -> None:
        """Tell the job's owner that the inbox holds a request, so it must `yield` or `kill`."""
        with self._cache.redis() as client:
            client.set(self._cache.key("ask", action, job_id), 1, px=int(self._lease * 2000))

    def asked(self, job_id: str, action: str) -> bool:
        with self._cache.redis() as client:
            return bool(client.delete(self._cache.key("ask", action, job_id)))

    def intact(self) -> bool:
        """False if Redis has restarted or lost our keys since the last `rebuild`."""
        with self._cache.redis() as client:
            return bool(client.get(self._cache.key("epoch")) == self._server())

    def complete(self) -> bool:
        """Whether the indexes know of every job that is not finished."""
        with self._cache.redis() as client:
            return self.intact() and not client.exists(self._unread)

    def rebuild(self, job_ids: Iterable[str]) -> None:
        """Have the logs of these jobs read again."""
        server, pending, flag = self._server(), iter(job_ids), self._cache.key("rebuilding")
        with self._cache.redis() as client, client.pipeline() as last, suppress(WatchError):
            # If Redis is emptied again meanwhile, the watch fails and another round starts over.
            client.set(flag, 1, nx=True)
            last.watch(flag)
            while batch := list(islice(pending, 1000)):
                client.sadd(self._unread, *batch)
            last.multi()
            last.set(self._cache.key("epoch"), server)
            last.set(self._cache.key("grace"), 1, px=int(self._lease * 1000))
            last.delete(flag).execute()

    def in_grace(self) -> bool:
        """Whether workers may not yet have had the time to tell a new Redis that they live."""
        with self._cache.redis() as client:
            return not self.intact() or bool(client.exists(self._cache.key("grace")))

    def unread(self, limit: int) -> list[str]:
        with self._cache.redis() as client:
            return list(client.srandmember(self._unread, limit))

    def mark_read(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.srem(self._unread, job_id)

    def bookmark(self, folder: str) -> str:
        """Where a slow sweep over these markers has got to."""
        with self._cache.redis() as client:
            return str(client.get(self._cache.key("bookmark", folder)) or "")

    def set_bookmark(self, folder: str, job_id: str) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key("bookmark", folder), job_id)

    def _server(self) -> str:
        # Changes at a restart or failover, after which our keys may be there but out of date.
        with self._cache.redis() as client, suppress(ResponseError):
            return str(client.info("server").get("run_id"))
        return "unknown"
