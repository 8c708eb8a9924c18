"""From a URL, or from Celery's broker, to a Redis client."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from kombu.connection import Connection
from kombu.utils.imports import symbol_by_name
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel

from lazaretto.errors import ConfigError

_TIMEOUTS = {"socket_timeout": 3, "socket_connect_timeout": 2}
# Since version 8, redis-py would refuse the 101st thread that waits for an answer.
_UNLIMITED = 2**31
_REDIS_PORT = 6379
_SENTINEL_PORT = 26379


@dataclass(frozen=True)
class Sentinels:
    """The sentinels that know which server is the master."""

    addresses: list[tuple[str, int]]
    master_name: str
    # For the connections to the sentinels themselves.
    options: dict[str, Any] = field(default_factory=dict)
    min_others: int = 0


@dataclass(frozen=True)
class RedisAddress:
    """What redis-py needs to connect. `options` are those of its connection pool."""

    options: dict[str, Any]
    sentinels: Sentinels | None = None

    def __str__(self) -> str:
        """Return the address without its password."""
        if self.sentinels:
            hosts = ", ".join(f"{host}:{port}" for host, port in self.sentinels.addresses)
            return f"{self.sentinels.master_name}, by the sentinels at {hosts},"
        host = self.options.get("host", "localhost")
        return str(self.options.get("path") or f"{host}:{self.options.get('port', _REDIS_PORT)}")

    def on_node(self, host: str, port: int) -> Self:
        """Another server of the same cluster. With no `host`, it is on the same one."""
        node = {"host": host or self.options.get("host"), "port": port}
        return replace(self, options=self.options | node)

    def client(self) -> "redis.Redis":
        """Makes no request yet."""
        # Once, for a pooled connection that a restart has closed.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
        usual: dict[str, Any] = {**_TIMEOUTS, "retry": retry, "max_connections": _UNLIMITED}
        options: dict[str, Any] = usual | self.options | {"decode_responses": True}
        if not (found := self.sentinels):
            return redis.Redis(connection_pool=redis.ConnectionPool(**options))
        options["ssl"] = options.pop("connection_class", None) is redis.SSLConnection
        sentinel = Sentinel(found.addresses, found.min_others, usual | found.options, **options)
        master: redis.Redis = sentinel.master_for(found.master_name)
        return master


def address_of_broker(broker: Any) -> RedisAddress:
    """Kombu has read the URL and Celery's settings, so we connect just as the worker does."""
    is_sentinel = broker.transport_cls in ("sentinel", "sentinels")
    if not is_sentinel and (broker.transport_cls not in ("redis", "rediss") or len(broker.alt) > 1):
        raise ConfigError(
            "Lazaretto needs Redis, and the broker is not a single Redis server or Sentinel. Set "
            "LAZARETTO_REDIS_URL=redis://host:6379/0, or pass redis_url= to Lazaretto()."
        )
    if "://" in (broker.hostname or ""):
        return _address_of_server(broker.hostname.replace("socket://", "unix://", 1))
    options = {
        "db": _database(broker.virtual_host),
        "username": broker.userid,
        "password": broker.password,
        "credential_provider": getattr(broker, "credential_provider", None),  # since kombu 5.6
    }
    if isinstance(broker.ssl, Mapping) and broker.ssl:
        options |= {"connection_class": redis.SSLConnection, **broker.ssl}
    if is_sentinel:
        return RedisAddress(_with_credentials(options), _sentinels(broker))
    server = {"host": broker.hostname or "127.0.0.1", "port": broker.port or _REDIS_PORT}
    return RedisAddress(_with_credentials(options | server))


def address_of_url(url: str, broker_options: Mapping[str, Any]) -> RedisAddress:
    """Return the address in `redis_url`. `?master_name=` or the broker names Sentinel's master."""
    if not url.startswith("sentinel://"):
        return _address_of_server(url.replace("redis+socket://", "unix://", 1))
    given = dict(parse_qsl(urlsplit(url.rpartition(";")[2]).query))
    return address_of_broker(Connection(url, transport_options={**broker_options, **given}))


def _address_of_server(url: str) -> RedisAddress:
    # Celery spells some things differently from redis-py.
    address, _, query = url.partition("?")
    given = dict(parse_qsl(query))
    if "virtual_host" in given:
        given["db"] = given.pop("virtual_host")
    if "ssl_cert_reqs" in given:
        given["ssl_cert_reqs"] = given["ssl_cert_reqs"].lower().removeprefix("cert_")
    try:
        return RedisAddress(_with_credentials(dict(parse_url(f"{address}?{urlencode(given)}"))))
    except ValueError:
        raise ConfigError(
            "The Redis URL is not understood. Use redis://host:port/db, rediss://, unix:// or "
            "sentinel://."
        ) from None


def _database(virtual_host: object) -> int:
    name = str(virtual_host or "").strip("/") or "0"
    if not name.isdecimal():
        raise ConfigError(
            f"A Redis URL's database must be a number, as in redis://host:6379/0, not {name!r}."
        )
    return int(name)


def _with_credentials(options: dict[str, Any]) -> dict[str, Any]:
    """Add what a `credential_provider` gives, which names a class and replaces a password."""
    if not (provider := options.pop("credential_provider", None)):
        return options
    try:
        made = symbol_by_name(provider)() if isinstance(provider, str) else provider
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"The credential_provider {provider} is not found: {error}. Name it as module.Class."
        ) from None
    return options | {"username": None, "password": None, "credential_provider": made}


def _sentinels(broker: Any) -> Sentinels:
    given = broker.transport_options
    if not given.get("master_name"):
        raise ConfigError(
            "Sentinel needs the name of its master. Set master_name in broker_transport_options, "
            "or end redis_url with ?master_name=NAME."
        )
    listed = [(each.hostname or "localhost", each.port) for each in map(urlsplit, broker.alt)]
    addresses = listed or [(broker.hostname, broker.port)]
    return Sentinels(
        [(host, port or _SENTINEL_PORT) for host, port in addresses],
        given["master_name"],
        dict(given.get("sentinel_kwargs") or {}),
        int(given.get("min_other_sentinels", 0)),
    )
