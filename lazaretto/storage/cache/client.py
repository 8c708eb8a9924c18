"""Our corner of Redis. All that is kept there can be rebuilt from the store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from lazaretto.errors import ConfigError, Unavailable
from lazaretto.storage.naming import short_hash

_TAKE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local items = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now, 'LIMIT', 0, ARGV[1])
for _, item in ipairs(items) do redis.call('ZADD', KEYS[1], now + ARGV[2], item) end
return items
"""


class RedisAddress(NamedTuple):
    """What redis-py needs to connect."""

    url: str
    # For the client, such as TLS settings.
    options: dict[str, Any]


class Cache:
    """A Redis client, and the prefix of one store's keys. `address` is asked at the first use."""

    def __init__(self, address: Callable[[], RedisAddress], store_url: str) -> None:
        self._find_address = address
        self._prefix = f"lazaretto:{short_hash(store_url)[:12]}:"

    @cached_property
    def _client(self) -> "redis.Redis":
        url, options = self._find_address()
        try:
            return redis.Redis.from_url(
                _in_redis_dialect(url),
                decode_responses=True,
                socket_timeout=3,
                socket_connect_timeout=2,
                # Once, for a pooled connection that a restart has closed.
                retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
                **options,
            )
        except ValueError:
            raise ConfigError(
                "The Redis URL is not understood. Use redis://host:port/db, rediss:// or unix://."
            ) from None

    def key(self, *parts: str) -> str:
        return self._prefix + ":".join(parts)

    @contextmanager
    def redis(self) -> Iterator[Any]:
        """The client, with its errors turned into `Unavailable`."""
        try:
            yield self._client
        except redis.RedisError as error:
            reason = str(error).rstrip(".").rpartition(". ")[2]
            parts = urlsplit(self._find_address().url)
            where = parts.netloc.rpartition("@")[2] or parts.path
            raise Unavailable(
                f"Redis at {where} is unreachable or refuses us ({reason}). "
                "Start it, or correct the broker URL or LAZARETTO_REDIS_URL."
            ) from error

    def ping(self) -> None:
        with self.redis() as client:
            client.ping()

    def now(self) -> float:
        """The one clock that due times are compared on."""
        with self.redis() as client:
            seconds, microseconds = client.time()
        return float(seconds + microseconds / 1e6)

    def take(self, key: str, limit: int, seconds: float) -> list[str]:
        """Members of a sorted set whose time has come.

        They are only hidden for `seconds`, so a supervisor that dies with them loses nothing.
        """
        with self.redis() as client:
            return list(client.eval(_TAKE, 1, key, limit, seconds))

    def turn(self, work: str, every: float) -> bool:
        """True for one caller in each period, so that more supervisors do not mean more load."""
        with self.redis() as client:
            return bool(client.set(self.key("turn", work), 1, nx=True, px=int(every * 1000)))


def _in_redis_dialect(url: str) -> str:
    """Celery spells some things in a broker URL differently from redis-py."""
    address, _, query = url.replace("redis+socket://", "unix://", 1).partition("?")
    options = dict(parse_qsl(query))
    if "virtual_host" in options:
        options["db"] = options.pop("virtual_host")
    if "ssl_cert_reqs" in options:
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    return f"{address}?{urlencode(options)}" if options else address
