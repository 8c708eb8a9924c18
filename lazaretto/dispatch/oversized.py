"""Sending a job's own message, which its arguments may make too large for the broker."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery

from lazaretto.dispatch.refusals import NeverTaken, insist
from lazaretto.dispatch.results import TooLarge, outages
from lazaretto.dispatch.sizes import SMALL, size_of
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import size
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.storage.log.writer import Log


def send_or_park(
    app: Celery, log: Log, send: Callable[[Any, Any], object], args: Any, kwargs: Any
) -> bool:
    """`send` publishes the queued job's message with the given arguments. False if it has not."""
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
