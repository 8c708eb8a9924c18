"""Other prefixes in our Redis, under which workers of this very store may keep their leases."""

from contextlib import suppress

from redis import ResponseError

from lazaretto.storage.cache.client import Cache, Key
from lazaretto.storage.cache.prefix import prefix_of_url

_KEPT_SECONDS = 3600
_KEYS_AT_ONCE = 2000
_SECONDS_BETWEEN_STEPS = 0.25


class Neighbours:
    """Finds the prefixes in use beside ours, so that a sign of life can be left under each.

    A worker of release 0.1 makes its prefix from its own spelling of the store's address, and
    would take every worker under another for dead. So would any worker that has a folder mounted
    at another path. Under the prefix of another store, a sign of life is never looked at.
    """

    _found = Key("neighbours")
    _cursor = Key("neighbours-cursor")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def _are_possible(self) -> bool:
        return not self._cache.store.url.startswith("s3:") and not self._cache.is_cluster

    def prefixes(self) -> set[str]:
        if not self._are_possible():
            return set()
        with self._cache.redis() as client:
            found = client.zrange(self._found, 0, -1)
        return {*found, prefix_of_url(self._cache.store.url)} - {self._cache.key()}

    def look_around(self, lease_seconds: float) -> None:
        """A step at a time, since the database may hold millions of Celery's results.

        A worker under a new prefix judges nobody for a lease, so a round begins twice in one.
        """
        every = lease_seconds / 2 if self._are_possible() else _KEPT_SECONDS
        if not (self._cache.turn("neighbours", every) and self._are_possible()):
            return
        with self._cache.redis() as client, suppress(ResponseError):  # SCAN may be forbidden
            # Only a supervisor that is running takes turns.
            pattern = "lazaretto:????????????:turn:*"
            start = int(client.get(self._cursor) or 0)
            cursor, keys = client.scan(start, pattern, _KEYS_AT_ONCE)
            if found := {key.partition("turn:")[0] for key in keys} - {self._cache.key()}:
                now = self._cache.now()
                client.zadd(self._found, dict.fromkeys(found, now))
                client.zremrangebyscore(self._found, "-inf", now - _KEPT_SECONDS)
                client.expire(self._found, _KEPT_SECONDS)
            if cursor or start:
                client.set(self._cursor, cursor)
            if cursor:
                self._cache.keep_turn("neighbours", _SECONDS_BETWEEN_STEPS)
