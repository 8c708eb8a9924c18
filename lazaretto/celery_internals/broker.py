"""Works with kombu's connections and channels, and has RabbitMQ confirm a message."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from kombu import pools
from kombu.messaging import Producer

_confirms = ContextVar("confirms", default=False)


def is_rabbitmq(connection: Any) -> bool:
    return bool(connection.transport.driver_type == "amqp")


def confirming(connection: Any) -> Any:
    """Return a copy whose messages RabbitMQ answers for. Or its refusal would reach a later one."""
    if not is_rabbitmq(connection):
        return connection
    options = {**connection.transport_options, "confirm_publish": True}
    return connection.clone(transport_options=options)


@contextmanager
def confirmed(app: Any) -> Iterator[None]:
    """Have all that this thread sends go by `confirming` connections, from a pool of their own.

    Celery takes no producer for a chain or a chord, so the app's way of getting one is replaced.
    """
    if "producer_or_acquire" not in vars(app):
        can_confirm = is_rabbitmq(app.connection_for_write())
        stock = app.producer_or_acquire
        app.producer_or_acquire = partial(_acquire, app, stock) if can_confirm else stock
    token = _confirms.set(True)
    try:
        yield
    finally:
        _confirms.reset(token)


def _acquire(app: Any, stock: Any, producer: Any = None, *args: Any, **kwargs: Any) -> Any:
    if producer is None and _confirms.get():
        return pools.producers[confirming(app.connection_for_write())].acquire(block=True)
    return stock(producer, *args, **kwargs)


# What a Redis that is up answers while it takes no writes from anybody.
_REFUSALS = (
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "NOREPLICAS",
    "OOM",
    "READONLY",
    "TRYAGAIN",
    "UNBLOCKED",
)
# For these, redis-py has a class, and takes the code out of the text.
_CLASSES = {
    "BusyLoadingError": "LOADING",
    "MasterDownError": "MASTERDOWN",
    "ClusterDownError": "CLUSTERDOWN",
    "OutOfMemoryError": "OOM",
    "ReadOnlyError": "READONLY",
    "TryAgainError": "TRYAGAIN",
}
# RabbitMQ's words for it, and SQS's.
_TOO_LARGE = re.compile(r"PRECONDITION_FAILED - message size|must be (shorter|less) than \d+ bytes")
_OF_ONE_DELIVERY = re.compile(
    r"redelivered|x-(?:delivery|acquired)-count|x-(?:\w+-)?death(?:-\w+)?"
)
_KEPT_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")


def is_of_one_delivery(header: str) -> bool:
    """Return whether kombu or the broker has added this header to a message."""
    return _OF_ONE_DELIVERY.fullmatch(header) is not None


class Received(NamedTuple):
    """All that is needed to send a message again. Kombu has decompressed its body."""

    body: Any
    content_type: str | None
    content_encoding: str | None
    headers: dict[str, Any]
    properties: dict[str, Any]
    exchange: str
    routing_key: str

    @classmethod
    def of(cls, message: Any) -> "Received":
        content = message.body, message.content_type, message.content_encoding
        return cls.of_parts(*content, message.headers, message.properties, message.delivery_info)

    @classmethod
    def of_parts(cls, *parts: Any) -> "Received":
        body, content_type, encoding, headers, given, came_by = parts
        kept = {name: given[name] for name in _KEPT_PROPERTIES if name in given}
        route = came_by.get("exchange") or "", came_by.get("routing_key") or ""
        return cls(body, content_type, encoding, headers or {}, kept, *route)

    @property
    def data(self) -> bytes:
        """The body as bytes, which some brokers' clients hand over as text."""
        body = self.body
        return (
            body.encode(self.content_encoding or "utf-8") if isinstance(body, str) else bytes(body)
        )


def says_too_large(error: BaseException | None) -> bool:
    """Return whether a broker has refused a message for its size.

    Redis only closes the connection.
    """
    return bool(error and (_TOO_LARGE.search(str(error)[:500]) or says_too_large(error.__cause__)))


def publish_again(
    connection: Any, message: Received, queue: str | None, declare: Sequence[Any] = ()
) -> None:
    """Send a copy of a message that was received: to `queue`, or else the way that it came."""
    headers = {name: each for name, each in message.headers.items() if not is_of_one_delivery(name)}
    Producer(connection).publish(
        message.data,
        exchange="" if queue else message.exchange,
        routing_key=queue or message.routing_key,
        compression=headers.pop("compression", None),
        headers=headers,
        declare=declare,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        **message.properties,
    )


def redis_refusal(error: BaseException | None) -> str | None:
    """Return the code of Redis's refusal, such as "OOM", if one has caused `error`."""
    from redis import RedisError  # which `import lazaretto` must not load

    while error and not isinstance(error, RedisError):
        error = error.__cause__
    if not error:
        return None
    if code := _CLASSES.get(type(error).__name__):
        return code
    # A pipeline puts its command first, and a transaction that is dropped its own excuse.
    reply = str(error).rpartition(" caused error: ")[2].rpartition(" because of: ")[2]
    return next((code for code in _REFUSALS if reply.lstrip("(\"'").startswith(f"{code} ")), None)


def met_closed_channel(error: BaseException) -> bool:
    """Return whether `error` comes from kombu publishing on a channel that it has closed.

    It does so when it has to reconnect to declare a queue.
    """
    if not (isinstance(error, AttributeError) and error.obj is None and error.__traceback__):
        return False
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("kombu.")


def try_writing(connection: Any, size: int = 1) -> None:
    """Raise if the broker takes no message now. Nothing is left there."""
    channel = connection.default_channel
    if connection.transport.driver_type == "redis":
        with channel.conn_or_acquire() as client:
            client.set("lazaretto-probe", bytes(size), px=1)
    elif is_rabbitmq(connection):  # which drops what has no queue
        Producer(channel).publish(b"", routing_key="lazaretto-probe", timeout=3, confirm_timeout=3)


def close_idle_connections(producer: Any) -> None:
    """Close a producer's idle connections to Redis. The next message opens another."""
    if producer.connection.transport.driver_type == "redis":
        producer.channel.pool.disconnect(inuse_connections=False)


def is_empty(connection: Any, queue: str) -> bool:
    """Return whether no message waits in `queue`."""
    # On Redis a passive declaration asks whether a key exists, and leaves `global_keyprefix` out
    # of that key. An active one creates nothing there.
    passive = connection.transport.driver_type != "redis"
    try:
        found = connection.default_channel.queue_declare(queue, passive=passive)
    except connection.channel_errors as error:
        return "NOT_FOUND" in str(error)
    return not found.message_count
