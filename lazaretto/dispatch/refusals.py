"""Tells a server that will never take one thing from a server that takes nothing just now.

A job whose own message the broker will never take is parked.

RabbitMQ and SQS say which it is. Redis answers OOM in both cases, or just closes the connection. So
it is given something small after each failure. If it keeps taking that, the fault is not its own.
"""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Celery, Task, states
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend
from kombu.exceptions import ChannelError, EncodeError, SerializerNotInstalled

from lazaretto.celery_internals.broker import close_idle_connections, redis_refusal, try_writing
from lazaretto.dispatch.producer import SMALL, size_of
from lazaretto.dispatch.results import Outage, TooLarge, outages, reason_of
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import size
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.storage.log.writer import Log

# How often in a row it must fail, each time followed by a small write that succeeds.
_REFUSALS = 4
_PAUSE_SECONDS = 0.25


class NeverTaken(Exception):
    """Sending it again would not help. The message is the server's reason."""


def insist(send: Callable[[], object], holder: Celery | Task, size: Callable[[], int]) -> None:
    """Call `send`. Raises `Unavailable` in an outage, and else `NeverTaken` if it keeps failing.

    `holder` has the result backend, and `size` gives the bytes that are being sent.
    """
    for _ in range(_REFUSALS):
        try:
            with outages("broker or result backend"):
                send()
        except (EncodeError, SerializerNotInstalled) as error:
            raise NeverTaken(f"it cannot be encoded: {reason_of(error)}") from error
        except TooLarge as error:
            raise NeverTaken(str(error)) from error
        except (Outage, ChannelError) as error:
            failure = error
        else:
            return
        if _is_outage(failure, size):
            raise failure
        app = holder if isinstance(holder, Celery) else holder.app
        try:
            if redis_refusal(failure) == "OOM":
                _free_buffers(app, holder.backend)
            time.sleep(_PAUSE_SECONDS)
            # Both, since sending a task may write to the backend, and storing a result may send.
            _probe_broker(app)
            _probe_backend(holder.backend)
        except Exception as error:
            raise Outage(str(failure)) from error
    raise NeverTaken(reason_of(failure.__cause__ or failure)) from failure


def _is_outage(failure: Exception, size: Callable[[], int]) -> bool:
    refusal = redis_refusal(failure)
    # A Redis that is all but full takes some small writes and refuses others.
    return refusal is not None and (refusal != "OOM" or size() <= SMALL)


def _free_buffers(app: Celery, backend: Any) -> None:
    """Redis keeps a connection's buffer for seconds, so what it refused would itself fill it."""
    if isinstance(backend, RedisBackend):
        backend.client.connection_pool.disconnect(inuse_connections=False)
    with app.producer_or_acquire() as producer:
        close_idle_connections(producer)


def _probe_broker(app: Celery) -> None:
    with app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        try_writing(connection, SMALL)


def _probe_backend(backend: Any) -> None:
    name = f"lazaretto-probe-{uuid.uuid4()}"
    if isinstance(backend, RedisBackend):
        backend.client.set(backend.get_key_for_task(name), bytes(SMALL), px=1)
    elif not isinstance(backend, DisabledBackend | RPCBackend):
        backend.store_result(name, None, states.SUCCESS)
        with suppress(NotImplementedError):
            backend.forget(name)


def send_or_park(
    app: Celery, log: Log, send: Callable[[Any, Any], object], args: Any, kwargs: Any
) -> bool:
    """Publish a queued job's message, or park the job if the broker will never take it.

    `send` publishes it with the given arguments. Returns whether it was sent.
    """
    weight = size_of([args, kwargs])
    try:
        if weight > SMALL:
            insist(partial(send, args, kwargs), app, lambda: weight)
        else:
            with outages("broker or result backend"):
                send(args, kwargs)
    except (NeverTaken, TooLarge) as refusal:
        if not log.state.ending:
            _park(log, Masker().text(str(refusal)).rstrip("."), weight)
            return False
        # Only its ending is left to deliver, and that needs no arguments.
        with outages("broker or result backend"):
            send((), {})
    return True


def _park(log: Log, reason: str, weight: int) -> None:
    dispatch = log.state.since
    evidence = ev.Evidence(
        detail=f"The broker refuses the job's message ({reason}). Its arguments are "
        f"{size(weight)}. Make room or raise the broker's limit, and retry. Or cancel the job, "
        "and pass it less, such as a path."
    )
    place = ev.Place(part="code")
    log.update(
        lambda state: (
            rules.charge(state, place, "rejected", evidence, state.policy, 0, hopeless=True)
            if rules.claimable(state, dispatch)
            else None
        )
    )
