"""Our corner of Redis. All that is kept there can be rebuilt from the store."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, TypeVar

import redis

from lazaretto import shared_clock
from lazaretto.errors import Unavailable
from lazaretto.storage.backends.base import Store
from lazaretto.storage.cache.connecting import RedisAddress
from lazaretto.storage.cache.prefix import prefix_of

T = TypeVar("T")

_TAKE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local items = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[1])
for _, item in ipairs(items) do redis.call('ZADD', KEYS[1], now + ARGV[2], item) end
return items
"""
# The longest that a duty rests, in seconds. Whoever adds work may die before it ends the turn.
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
        """The client, with its errors turned into `Unavailable`."""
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
        """The one clock that due times are compared on."""
        return shared_clock.read(self._time)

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
        """The seconds until the sorted set `name` or a backlog of it has work. Takes its turn."""
        keys = self.key(name), self.turn_key(name), self.key(f"{name}-backlogs")
        with self.redis() as client:
            return int(client.eval(_REST, 3, *keys)) / 1000

    def read(self, names: list[str]) -> dict[str, str | None]:
        return dict(zip(names, self.values(map(self.key, names)), strict=True))

    def values(self, keys: Iterable[str]) -> list[str | None]:
        """`MGET` for any number of keys."""
        with self.redis() as client:
            return [value for some in in_batches(keys) for value in client.mget(some)]

    def fields(self, key: str, names: Iterable[str]) -> list[str | None]:
        """`HMGET` for any number of fields."""
        with self.redis() as client:
            return [value for some in in_batches(names) for value in client.hmget(key, some)]

    def turn_key(self, work: str) -> str:
        return self.key("turn", work)

    def turn(self, work: str, every: float) -> bool:
        """True for one caller in each period, so that more supervisors do not mean more load."""
        with self.redis() as client:
            return bool(client.set(self.turn_key(work), 1, nx=True, px=int(every * 1000)))

    def keep_turn(self, work: str, seconds: float) -> None:
        """Have a turn last so long from now, unless it has been ended."""
        with self.redis() as client:
            client.set(self.turn_key(work), 1, xx=True, px=max(1, int(seconds * 1000)))

    def end_turn(self, work: str) -> None:
        """Let the next caller of `turn` have it, though the period is not over."""
        with self.redis() as client:
            client.delete(self.turn_key(work))


class Key:
    """A key of a class that has `_cache`. It is named when used, since that may need a request."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, holder: Any, owner: type) -> str:
        cache: Cache = holder._cache
        return cache.key(self._name)
