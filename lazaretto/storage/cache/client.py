"""Gives access to one store's keys in Redis. All that they hold can be rebuilt from the store."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, TypeVar

import redis
from redis import WatchError

from lazaretto import shared_clock
from lazaretto.errors import Misconfigured, Unavailable
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.connecting import RedisAddress
from lazaretto.storage.naming import short_hash

T = TypeVar("T")

_TAKE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local items = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[1])
for _, item in ipairs(items) do redis.call('ZADD', KEYS[1], now + ARGV[2], item) end
return items
"""
# The longest that a duty rests, in seconds. Whoever adds work may die before it frees the lock.
LONGEST_REST = 10
_REST = f"""
local rest = {LONGEST_REST}000
for _, key in ipairs({{KEYS[1], KEYS[3]}}) do
  local first = redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  if first then
    local time = redis.call('TIME')
    rest = math.max(0, math.min(rest, math.ceil((first - time[1] - time[2] / 1e6) * 1000)))
  end
end
if rest > 0 then redis.call('SET', KEYS[2], 1, 'PX', rest) end
return rest
"""

# A cluster's answer about a key that another of its servers has. Some clients drop the first word.
_MOVED = re.compile(r"(?:MOVED )?\d+ (\S*):(\d+)")
# How redis-py begins an error's text, with the address that ours has already.
_PREAMBLE = re.compile(r"Error \S+ connecting to \S+\. ")


def in_batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Cut up a command's items, at two arguments each. ElastiCache Serverless takes about 4,000."""
    pending = iter(items)
    while batch := [*islice(pending, 1000)]:
        yield batch


@lru_cache
def _digest(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


class Cache:
    """A Redis client, and the prefix of one store's keys. Both are found at the first use.

    On a cluster the prefix is a hash tag, so all our keys are on one server, which we follow.
    """

    def __init__(self, address: Callable[[], RedisAddress], store: Store) -> None:
        self._find_address = address
        self.store = store
        # On a cluster, the server that we were last sent to.
        self._node: redis.Redis | None = None
        self._prefix = ""

    @cached_property
    def _address(self) -> RedisAddress:
        return self._find_address()

    @cached_property
    def _client(self) -> "redis.Redis":
        return self._address.client()

    @property
    def is_cluster(self) -> bool:
        return self.key().startswith("{")

    def key(self, *parts: str) -> str:
        self._prefix = self._prefix or self._find_prefix()
        return self._prefix + ":".join(parts)

    def _find_prefix(self) -> str:
        plain = prefix_of(self.store)
        tagged = f"{{{plain[:-1]}}}:"
        with self._errors():
            try:
                # `INFO` would not do: a proxy in front of a cluster may deny that it is one.
                self._client.mget([f"{plain}probe:{number}" for number in range(4)])
            except redis.ResponseError as error:
                if "slot" not in str(error).lower():
                    raise
            else:
                return plain
        self._find_node(tagged)
        return tagged

    def _find_node(self, prefix: str) -> None:
        self._node = None
        with self._errors():
            try:
                self._client.exists(prefix)
            except redis.ResponseError as error:
                if not (moved := _MOVED.fullmatch(str(error))):
                    raise
                self._node = self._address.on_node(moved[1], int(moved[2])).client()
            else:
                self._node = self._client

    @contextmanager
    def redis(self) -> Iterator[Any]:
        """Give the client, with its errors turned into `Unavailable`."""
        if self.is_cluster and not self._node:
            self._find_node(self._prefix)
        with self._errors():
            yield self._node or self._client

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            self._node = None  # Our keys may have moved.
            reason = _PREAMBLE.sub("", str(error).rpartition(" caused error: ")[2]).rstrip(".")
            raise Unavailable(
                f"Redis at {self._address} is unreachable or refuses requests ({reason}). "
                "Start it, or correct the broker URL or LAZARETTO_REDIS_URL."
            ) from error

    def ping(self) -> None:
        with self._errors():
            (self._node or self._client).ping()

    def now(self) -> float:
        """Return the time on Redis's clock, which is the one that due times are compared on."""
        return shared_clock.read(self._time)

    def note_time(self, theirs: float, began: float) -> None:
        """Take note of Redis's time, which a script that `began` then has just returned."""
        shared_clock.note(theirs, began, self._time)

    def _time(self) -> float:
        with self.redis() as client:
            seconds, microseconds = client.time()
        return float(seconds + microseconds / 1e6)

    def run(self, script: str, keys: list[str], values: list[Any]) -> Any:
        """Run a Lua script. Its text is sent only if the server does not have it yet."""
        with self.redis() as client:
            try:
                return client.evalsha(_digest(script), len(keys), *keys, *values)
            except redis.exceptions.NoScriptError:
                return client.eval(script, len(keys), *keys, *values)

    def take(self, key: str, limit: int, seconds: float) -> list[str]:
        """Members of a sorted set whose time has come.

        They are only hidden for `seconds`, so a supervisor that dies with them loses nothing.
        """
        with self.redis() as client:
            return list(client.eval(_TAKE, 1, key, limit, seconds))

    def rest_until_due(self, name: str) -> float:
        """Return the seconds until the sorted set `name` has work, and take its lock till then."""
        keys = self.key(name), self.lock_key(name), self.key(f"{name}-backlogs")
        with self.redis() as client:
            return int(client.eval(_REST, 3, *keys)) / 1000

    def read(self, names: list[str]) -> dict[str, str | None]:
        return dict(zip(names, self.values(map(self.key, names)), strict=True))

    def values(self, keys: Iterable[str]) -> list[str | None]:
        """Return the values of any number of keys, as `MGET` would."""
        with self.redis() as client:
            return [value for some in in_batches(keys) for value in client.mget(some)]

    def fields(self, key: str, names: Iterable[str]) -> list[str | None]:
        """Return any number of a hash's fields, as `HMGET` would."""
        with self.redis() as client:
            return [value for some in in_batches(names) for value in client.hmget(key, some)]

    def lock_key(self, work: str) -> str:
        return self.key("turn", work)

    def try_lock(self, work: str, every: float) -> bool:
        """Take the lock of a periodic duty for `every` seconds, and return whether it was free.

        So one caller works in each period, and more supervisors do not mean more load.
        """
        with self.redis() as client:
            return bool(client.set(self.lock_key(work), 1, nx=True, px=int(every * 1000)))

    def keep_lock(self, work: str, seconds: float) -> None:
        """Have a duty's lock last so long from now, unless it has been freed."""
        with self.redis() as client:
            client.set(self.lock_key(work), 1, xx=True, px=max(1, int(seconds * 1000)))

    def unlock(self, work: str) -> None:
        """Free a duty's lock, so that the duty is done although its period is not over."""
        with self.redis() as client:
            client.delete(self.lock_key(work))


class Key:
    """A key of a class that has `_cache`. It is named when used, since that may need a request."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, holder: Any, owner: type) -> str:
        cache: Cache = holder._cache
        return cache.key(self._name)


PREFIX_KEY = "settings/redis-prefix"


def prefix_of(store: Store) -> str:
    """Return the prefix of a store's keys, which is made from its URL.

    A database has many addresses, and a folder may be mounted at many paths. So the first process
    to use one keeps its own prefix there, or workers would not see each other's leases.
    """
    own = f"lazaretto:{short_hash(store.url)[:12]}:"
    if not store.url.startswith(("postgresql:", "file:")):
        return own
    if stored := store.get(PREFIX_KEY):
        return stored.decode()
    try:
        store.create(PREFIX_KEY, own.encode())
    except Misconfigured:  # an operator who may only read
        return own
    return (store.get(PREFIX_KEY) or own.encode()).decode()


def transaction(client: Any, change: Callable[[Any], T], key: str) -> T:
    """Change a key on the strength of what it holds, trying again after a conflict.

    Redis-py's own takes a closed connection for a conflict too, and tries again at once.

    That would never end for a value so large that Redis closes the connection over it.
    """
    was_cut_off = False
    while True:
        try:
            with client.pipeline() as batch:
                batch.watch(key)
                result = change(batch)
                batch.execute()
                return result
        except WatchError as error:
            if "while watching" in str(error):
                if was_cut_off:
                    raise
                was_cut_off = True
