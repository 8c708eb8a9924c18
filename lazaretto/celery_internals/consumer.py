"""Keeps a worker's consumer alive, and within the broker's limits on the messages it holds.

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
from celery.worker.state import active_requests, maybe_shutdown
from kombu.exceptions import OperationalError
from kombu.transport import virtual
from redis import RedisError, ResponseError

from lazaretto.celery_internals.broker import (
    Received,
    confirming,
    is_rabbitmq,
    publish_again,
    redis_refusal,
    try_writing,
)

logger = logging.getLogger("lazaretto")

_PAUSE_SECONDS = 1.0
_TRIES_BETWEEN_WARNINGS = 5


def never_give_up(consumer: Any) -> None:
    """Have the worker wait for its broker for ever. By default Celery ends it after 100 tries."""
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
    """Return the error with which Redis refuses a write now, if it does.

    Any other trouble is left for Celery to meet, and to treat as it was told to.
    """
    try:
        with app.connection_for_read() as connection:
            connection.ensure_connection(max_retries=0)
            try_writing(connection)
    except Exception as error:
        return error if redis_refusal(error) else None
    return None


class Bookkeeping:
    """Keeps up kombu's list in Redis of the messages that a worker holds, through refusals.

    Kombu would drop a message that it cannot add to the list. One that it cannot take off would
    count against the prefetch limit for good, and run again after the visibility timeout.
    """

    def __init__(self) -> None:
        self._stock: dict[str, Callable[..., object]] = {}
        # By delivery tag: the method of kombu's that was refused, and its other arguments.
        self._owed: dict[str, tuple[str, dict[str, Any]]] = {}
        self._next_try = 0.0

    def take_over(self, channel: Any) -> None:
        """Take over a new connection's acknowledgements. What is owed from the last stays owed."""
        qos = channel.qos
        self._stock = {"ack": qos.ack, "reject": qos.reject}
        qos.ack = partial(self._settle, "ack")
        qos.reject = lambda tag, requeue=False: self._settle("reject", tag, requeue=requeue)
        qos.append = partial(_append, qos, qos.append)
        qos.restore_unacked = partial(self._restore, qos, qos.restore_unacked)

    def catch_up(self) -> None:
        """Make the calls that Redis has refused. There is no request unless one is owed."""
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
        """Give the messages that were not started back to their queues, as the connection ends."""
        for tag in self._owed:
            qos._delivered.pop(tag, None)
        # Kombu would use the connection that it has just torn down. While Redis is away that ends
        # the worker, and one that is busy with jobs has always prefetched some messages.
        if qos.channel.connection.client:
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


class Intake:
    """Holds one consumer's messages and gives them back, in the worker's main process.

    Attributes:
        has_deadline: whether messages must be acknowledged soon, and can be while the pool is full.
    """

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        # Kombu's consumer, if we have told it to take no messages. Each connection has its own.
        self._stopped: Any = None
        self._is_full = False
        # With no event loop, as on gevent, the consumer is blocked while the pool is full.
        self.has_deadline = bool(consumer.hub) and is_rabbitmq(consumer.conninfo)

    def soon(self, call: Callable[[], object]) -> None:
        """Have the consumer's own loop make a call, since no other thread may use its channel."""
        self._consumer.call_soon(call)

    def allow_for(self, waiting: int) -> bool:
        """Take no messages while so many wait here. True once those may be acknowledged.

        The broker then no longer counts them against the prefetch limit, and would send them all.
        """
        consumer = self._consumer
        if not (taker := consumer.task_consumer):
            return False
        is_busy = len(active_requests) >= consumer.pool.num_processes
        self._is_full = waiting > 0 and (is_busy or waiting >= consumer.max_prefetch_count)
        must_stop = self._is_full and bool(_queues_to_stop(taker))
        if must_stop or (not self._is_full and self._stopped is taker):
            self.soon(partial(self._adjust, taker))
        return not must_stop

    def _adjust(self, taker: Any) -> None:
        """Stop or restart the consumer by what is wanted now, since its calls come in any order."""
        if taker is not self._consumer.task_consumer:  # Its connection was lost meanwhile.
            return
        self._stopped = taker if self._is_full else None
        if not self._is_full:
            taker.consume()
            return
        # Kombu's own `cancel_by_queue` would also forget the queue.
        for name in _queues_to_stop(taker):
            taker.channel.basic_cancel(taker._active_tags.pop(name))

    def way_back(self, message: Any) -> Callable[[], None]:
        """Return what puts a message that has just arrived back into its queue.

        It sends a copy, since a quorum queue or SQS may drop a message that is often delivered.
        """
        tags = self._consumer.task_consumer._active_tags
        tag = message.delivery_info.get("consumer_tag")
        queue = next((name for name in tags if tags[name] == tag), None)
        return partial(self._give_back, message, queue)

    def _give_back(self, message: Any, queue: str | None) -> None:
        errors = self._consumer.connection_errors
        try:
            with confirming(self._consumer.app.connection_for_read()) as connection:
                connection.ensure_connection(max_retries=0)
                publish_again(connection, Received.of(message), queue)
        except Exception as error:
            logger.warning("A message cannot be sent again, and is requeued instead: %r", error)
            message.reject_log_error(logger, errors, requeue=True)
        else:
            message.ack_log_error(logger, errors)


def _queues_to_stop(taker: Any) -> list[str]:
    """Return the queues being consumed, but for those deleted with their last consumer."""
    return [
        each.name for each in taker.queues if taker.consuming_from(each) and not each.auto_delete
    ]
