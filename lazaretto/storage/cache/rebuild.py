"""Having logs read again, once Redis has lost our keys or it or the store has gone back in time."""

import random
from collections.abc import Iterable
from contextlib import suppress

from redis import ResponseError, WatchError

from lazaretto.storage.cache.client import Cache, Key, in_batches

# A rebuild starts the pulse at the time in microseconds. One that is far lower has had no rebuild.
_LOWEST_PULSE = 10**12
_SHARE_IN_FULL = 0.02


class Rebuild:
    """How far supervisors have come in filling Redis from the store."""

    _unread = Key("unread")
    # A number that only grows, under the id of the server that was last rebuilt.
    _pulse = Key("pulse")

    def __init__(self, cache: Cache, lease_seconds: float = 0) -> None:
        self._cache = cache
        self._lease = lease_seconds
        self._last_pulse = 0

    def look_for_loss(self) -> bool:
        """For a supervisor, on each of its rounds: whether a rebuild is due.

        A pulse that has dropped shows a restore that has kept the run id. One that was never
        started shows a new server, or one that release 0.1 has left with too few of our keys.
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
            client.delete(self._pulse, self._cache.key("epoch"))

    def intact(self) -> bool:
        """False if Redis has restarted or lost our keys since the last `begin`."""
        with self._cache.redis() as client:
            return bool(client.get(self._cache.key("epoch")) == server_id(self._cache))

    def complete(self) -> bool:
        """Whether the indexes know of every job that is not finished."""
        with self._cache.redis() as client:
            return self.intact() and not client.exists(self._unread)

    def begin(self, job_ids: Iterable[str]) -> None:
        """Have the logs of these jobs read again."""
        server = server_id(self._cache)
        flag = self._cache.key("rebuilding")
        with self._cache.redis() as client, client.pipeline() as last, suppress(WatchError):
            # If Redis is emptied again meanwhile, the watch fails and another round starts over.
            client.set(flag, 1, nx=True)
            last.watch(flag)
            for batch in in_batches(job_ids):
                client.sadd(self._unread, *batch)
            pulse = int(self._cache.now() * 1e6)
            last.multi()
            last.delete(self._pulse).hset(self._pulse, server, pulse)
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

    def done(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.srem(self._unread, job_id)


def server_id(cache: Cache) -> str:
    """Changes at a restart or failover, after which our keys may be there but out of date."""
    with cache.redis() as client, suppress(ResponseError):
        return str(client.info("server").get("run_id"))
    return "unknown"
