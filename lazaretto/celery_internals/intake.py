"""How a worker holds messages and gives them back, within its broker's limits on both."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker.state import active_requests

from lazaretto.celery_internals.broker import publish_again
from lazaretto.celery_internals.confirms import confirming, is_rabbitmq

logger = logging.getLogger("lazaretto")


class Intake:
    """Works on one consumer, in the worker's main process.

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
        """Goes by what is wanted now, since the consumer makes its calls in any order."""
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
                publish_again(connection, message, queue)
        except Exception as error:
            logger.warning("A message cannot be sent again, and is requeued instead: %r", error)
            message.reject_log_error(logger, errors, requeue=True)
        else:
            message.ack_log_error(logger, errors)


def _queues_to_stop(taker: Any) -> list[str]:
    """Leave out those that the broker would delete with their last consumer."""
    return [
        each.name for each in taker.queues if taker.consuming_from(each) and not each.auto_delete
    ]
