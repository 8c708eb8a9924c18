"""Keeping a worker's consumer alive through what its broker answers.

Celery waits for a broker that is away. To it, a reply such as Redis's READONLY is a fatal error.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from amqp import PreconditionFailed, ResourceLocked
from celery.app.defaults import DEFAULTS
from celery.worker.state import maybe_shutdown
from kombu.exceptions import OperationalError
from kombu.transport import virtual
from redis import RedisError, ResponseError

from lazaretto.celery_internals.broker import redis_refusal, try_writing

_PAUSE_SECONDS = 1.0
_TRIES_BETWEEN_WARNINGS = 5

logger = logging.getLogger("lazaretto")


def never_give_up(consumer: Any) -> None:
    """By default Celery ends a worker whose broker has been away for 100 tries."""
    conf = consumer.app.conf
    if conf.broker_connection_max_retries == DEFAULTS["broker_connection_max_retries"]:
        conf.broker_connection_max_retries = None


def wait_out_refusals(consumer: Any) -> None:
    """Have a refusal count as a lost connection, and connect only once Redis takes a write.

    A new connection also finds the new master, after a failover. RabbitMQ's `consumer_timeout`
    counts too, which a plain task meets that is prefetched behind a long job.
    """
    recoverable = consumer.connection_errors
    if consumer.app.conf.broker_channel_error_retry:
        recoverable += consumer.channel_errors
    is_redis = consumer.conninfo.transport.driver_type == "redis"
    consumer.connection_errors += (
        (ResponseError, OperationalError) if is_redis else (PreconditionFailed, ResourceLocked)
    )
    connect = consumer.connect

    def sorting(handle: Callable[[Exception], None]) -> Callable[[Exception], None]:
        def on_error(error: Exception) -> None:
            # RabbitMQ may still keep the worker's control queue for its last connection.
            is_locked = isinstance(error, ResourceLocked) and consumer.restart_count > 0
            if is_locked or redis_refusal(error):
                time.sleep(_PAUSE_SECONDS)
            elif isinstance(error, PreconditionFailed) and "timed out" in str(error):
                # In good order, or the broker would keep its exclusive queues from the next one.
                with suppress(Exception):
                    consumer.connection.connection.close()
            elif not any(isinstance(each, recoverable) for each in (error, error.__cause__)):
                raise error
            handle(error)

        return on_error

    def connect_when_writable() -> Any:
        tries = 0
        while refusal := _refusal_of(consumer.app):
            if not tries % _TRIES_BETWEEN_WARNINGS:
                logger.warning("Lazaretto waits for the broker to accept writes. %s", refusal)
            tries += 1
            time.sleep(_PAUSE_SECONDS)
            maybe_shutdown()
        return connect()

    for name in ("on_connection_error_before_connected", "on_connection_error_after_connected"):
        setattr(consumer, name, sorting(getattr(consumer, name)))
    if is_redis:
        consumer.connect = connect_when_writable


def _refusal_of(app: Any) -> Exception | None:
    """Any other trouble is left for Celery to meet, and to treat as it was told to."""
    try:
        with app.connection_for_read() as connection:
            connection.ensure_connection(max_retries=0)
            try_writing(connection)
    except Exception as error:
        return error if redis_refusal(error) else None
    return None


class Bookkeeping:
    """Kombu's list in Redis of the messages that a worker holds, kept up through refusals.

    Kombu would drop a message that it cannot add to the list. One that it cannot take off would
    count against the prefetch limit for good, and run again after the visibility timeout.
    """

    def __init__(self) -> None:
        self._stock: dict[str, Callable[..., object]] = {}
        # By delivery tag: the method of kombu's that was refused, and its other arguments.
        self._owed: dict[str, tuple[str, dict[str, Any]]] = {}
        self._next_try = 0.0

    def take_over(self, channel: Any) -> None:
        """For each new connection. What is owed from the last one stays owed."""
        qos = channel.qos
        self._stock = {"ack": qos.ack, "reject": qos.reject}
        qos.ack = partial(self._settle, "ack")
        qos.reject = lambda tag, requeue=False: self._settle("reject", tag, requeue=requeue)
        qos.append = partial(_append, qos, qos.append)
        qos.restore_unacked = partial(self._restore, qos, qos.restore_unacked)

    def catch_up(self) -> None:
        """Makes no request unless something is owed."""
        if not self._owed or time.monotonic() < self._next_try:
            return
        try:
            for tag, (method, arguments) in [*self._owed.items()]:
                self._stock[method](tag, **arguments)
                self._owed.pop(tag, None)
        except RedisError:
            self._next_try = time.monotonic() + _PAUSE_SECONDS

    def _settle(self, method: str, tag: str, **arguments: Any) -> None:
        try:
            self._stock[method](tag, **arguments)
        except RedisError as error:
            self._owed[tag] = method, arguments
            if not redis_refusal(error):
                raise

    def _restore(self, qos: Any, restore: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """When the connection ends, the messages that were not started go back to their queues."""
        for tag in self._owed:
            qos._delivered.pop(tag, None)
        with suppress(RedisError):
            restore(*args, **kwargs)
        # Any that are left have been refused, or there was no connection to send them back by.
        for tag in qos._delivered.keys() - qos._dirty:
            self._owed[tag] = "reject", {"requeue": True}
        qos._delivered.clear()


def _append(qos: Any, append: Callable[[Any, str], object], message: Any, tag: str) -> None:
    try:
        append(message, tag)
    except RedisError as error:
        if not redis_refusal(error):
            raise
        virtual.QoS.append(qos, message, tag)
