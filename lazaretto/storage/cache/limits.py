"""The limits that all the workers of a store share."""

from collections.abc import Sequence

from lazaretto.model.limits import LimitState, Setting, User
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.client import Cache, Key
from lazaretto.storage.cache.index import Index
from lazaretto.storage.cache.rebuild import Rebuild
from lazaretto.storage.limits import LimitSettings, T, Update
from lazaretto.storage.naming import short_hash

_KEPT_SECONDS = 7 * 86400

# The first key lists the limits. For each of the others come its name, old state and new state.
_REPLACE = f"""
for n = 2, #KEYS do
  if (redis.call('GET', KEYS[n]) or '') ~= ARGV[3 * n - 4] then return 0 end
end
local now = redis.call('TIME')[1]
for n = 2, #KEYS do
  redis.call('SET', KEYS[n], ARGV[3 * n - 3], 'EX', {_KEPT_SECONDS})
  redis.call('ZADD', KEYS[1], now, ARGV[3 * n - 5])
end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - {_KEPT_SECONDS})
return 1
"""


class RedisLimits:
    """Holds limits' states as JSON in Redis, each replaced only if it is as it was read."""

    _list = Key("limits")

    def __init__(self, cache: Cache, rebuild: Rebuild, store: Store) -> None:
        self._cache = cache
        self._index = Index(cache)
        self._rebuild = rebuild
        self._settings = LimitSettings(store)

    def change(self, names: Sequence[str], update: Update[T]) -> T:
        keys = [*map(self._key, names)]
        while True:
            old, now = self._fetch(keys)
            states = [*map(_parsed, names, old)]
            result = update(states, now)
            new = [state.model_dump_json() for state in states]
            if new == old:
                return result
            values = [value for each in zip(names, old, new, strict=True) for value in each]
            with self._cache.redis() as client:
                if client.eval(_REPLACE, 1 + len(keys), self._list, *keys, *values):
                    return result

    def read(self, name: str) -> tuple[LimitState, float]:
        """Return a limit's state and the time, with nothing written."""
        [text], now = self._fetch([self._key(name)])
        return _parsed(name, text), now

    def _key(self, name: str) -> str:
        return self._cache.key("limit", short_hash(name))

    def _fetch(self, keys: list[str]) -> tuple[list[str], float]:
        with self._cache.redis() as client, client.pipeline(transaction=False) as batch:
            found, (seconds, microseconds) = batch.mget(keys).time().execute()
        return [text or "" for text in found], seconds + microseconds / 1e6

    def setting(self, name: str) -> Setting:
        return self._settings.get(name)

    def has_ended(self, user: User) -> bool:
        """Return whether a user's run is over, by the index, which follows the log.

        So a lost worker's permits go with its lease.
        """
        if not (job := self._index.get(user.log)) or job.seq < user.claim:
            return self._rebuild.complete()
        return (job.phase, job.since) != ("running", user.claim)

    def names(self) -> list[str]:
        """Return the names of the limits that have been used in the last week."""
        with self._cache.redis() as client:
            return list(client.zrange(self._list, 0, -1))


def _parsed(name: str, text: str) -> LimitState:
    return LimitState.model_validate_json(text) if text else LimitState(name=name)
