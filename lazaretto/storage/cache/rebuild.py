"""Notices that Redis or the store has lost data, and has the logs read again."""

import json
import random
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from redis import ResponseError, WatchError

from lazaretto import shared_clock
from lazaretto.model.summary import Summary
from lazaretto.storage.cache.client import Cache, Key, in_batches

# The key with the id of the server that was last rebuilt.
EPOCH = "rows:epoch"
# A rebuild starts the pulse at the time in microseconds. One that is far lower has had no rebuild.
_LOWEST_PULSE = 10**12
_SHARE_IN_FULL = 0.02
# Rows are compared again after this long, for what leaves no sign, such as a `gc` that was killed.
_FILLED_SECONDS = 86400
_EARLIER_KEYS = re.compile(r"(job|group|list):|(live|recent|queue|entries|fingerprints|pulse)$")


class Rebuild:
    """How far Redis has been filled from the store.

    Supervisors read the jobs that are not finished. Whoever next lists jobs reads the others.
    """

    _unread = Key("unread")
    _epoch = Key(EPOCH)
    # A number that only grows, under the server's id.
    _pulse = Key("rows:pulse")
    # The id of the server on which a reader has last filled in the rows of finished jobs.
    _filled = Key("rows:filled")

    def __init__(self, cache: Cache, lease_seconds: float = 0) -> None:
        self._cache = cache
        self._lease = lease_seconds
        self._last_pulse = 0

    def look_for_loss(self) -> bool:
        """Say whether a rebuild is due. A supervisor asks on each of its rounds.

        A pulse that has dropped shows a restore that has kept the run id. One that was never
        started shows a new server, or one that an earlier release has left with other keys.
        """
        server = server_id(self._cache)
        with self._cache.redis() as client:
            pulse = client.hincrby(self._pulse, server)
        if _LOWEST_PULSE < pulse <= self._last_pulse:
            self.call_for()
            pulse = 0
        self._last_pulse = pulse
        # The epoch alone may have been evicted.
        return pulse < _LOWEST_PULSE or (random.random() < _SHARE_IN_FULL and not self.intact())

    def call_for(self) -> None:
        """Have a supervisor begin one. Until it is done, the lists are made from the store."""
        with self._cache.redis() as client:
            client.delete(self._pulse, self._epoch)

    def intact(self) -> bool:
        """Say whether Redis has neither restarted nor lost our keys since the last `begin`."""
        with self._cache.redis() as client:
            return bool(client.get(self._epoch) == server_id(self._cache))

    def complete(self) -> bool:
        """Say whether every job that is not finished, or has an entry, has its row."""
        with self._cache.redis() as client:
            return self.intact() and not client.exists(self._unread)

    def begin(self, job_ids: Iterable[str]) -> None:
        """Have the logs of these jobs read again."""
        server = server_id(self._cache)
        self._drop_earlier_layout()
        flag = self._cache.key("rebuilding")
        with self._cache.redis() as client, client.pipeline() as last, suppress(WatchError):
            # If Redis is emptied again meanwhile, the watch fails and another round starts over.
            client.set(flag, 1, nx=True)
            last.watch(flag)
            for batch in in_batches(job_ids):
                client.sadd(self._unread, *batch)
            pulse = int(self._cache.now() * 1e6)
            last.multi()
            last.delete(self._pulse, self._filled).hset(self._pulse, server, pulse)
            last.set(self._epoch, server)
            last.set(self._cache.key("grace"), 1, px=int(self._lease * 1000))
            last.delete(flag).execute()

    def _drop_earlier_layout(self) -> None:
        """Free the memory of the lists that releases 0.1 and 0.2 kept, which nothing reads."""
        prefix = self._cache.key()
        with self._cache.redis() as client:
            if client.exists(f"{prefix}epoch"):
                found = client.scan_iter(f"{prefix}*", count=1000)
                old = (key for key in found if _EARLIER_KEYS.match(key, len(prefix)))
                for keys in in_batches(old):
                    client.unlink(*keys)
                client.delete(f"{prefix}epoch")

    def has_all_rows(self) -> bool:
        """Say whether a reader has lately compared the rows with the store, on this very server."""
        with self._cache.redis() as client:
            return bool(client.get(self._filled) == server_id(self._cache))

    def doubt_rows(self) -> None:
        """Have the next reader of the list compare the rows with the store."""
        with self._cache.redis() as client:
            client.delete(self._filled)

    @contextmanager
    def filling_rows(self) -> Iterator[None]:
        """Make `has_all_rows` true after this block, unless Redis has lost data meanwhile."""
        draft = f"{self._filled}:{uuid.uuid4().hex}"
        with self._cache.redis() as client:
            client.set(draft, server_id(self._cache), ex=_FILLED_SECONDS)
        yield
        with self._cache.redis() as client, suppress(ResponseError):
            client.rename(draft, self._filled)

    def in_grace(self) -> bool:
        """Say whether workers may not yet have had the time to tell a new Redis that they live."""
        with self._cache.redis() as client:
            return not self.intact() or bool(client.exists(self._cache.key("grace")))

    def unread(self, limit: int) -> list[str]:
        with self._cache.redis() as client:
            return list(client.srandmember(self._unread, limit))

    def done(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.srem(self._unread, job_id)


def server_id(cache: Cache) -> str:
    """Changes at a restart or failover, after which our keys may be there but out of date."""
    with cache.redis() as client, suppress(ResponseError):
        return str(client.info("server").get("run_id"))
    return "unknown"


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
