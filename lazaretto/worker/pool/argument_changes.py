"""What a task's base class has done to a job's arguments, between the message and the call."""

from typing import Any

from celery.app.task import Context

from lazaretto.dispatch.headers import DISPATCH_HEADER
from lazaretto.model.events import Call
from lazaretto.values.arguments import ArgumentChanges
from lazaretto.values.comparing import difference


def argument_changes(
    call: Call, request: Context, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ArgumentChanges:
    """`call` is as stored, `request` as received, and the arguments as they have reached us."""
    # A message that we did not send may be another call under the same id.
    sent = call.kwargs if request.get(DISPATCH_HEADER) else request.kwargs or {}
    added = {name: value for name, value in kwargs.items() if name not in sent}
    added |= _changed(request.kwargs or {}, kwargs)
    removed = sent.keys() - kwargs.keys()
    received, now = (dict(enumerate(each or ())) for each in (request.args, args))
    replaced = _changed(received, now)
    if not replaced and len(received) == len(now):
        return ArgumentChanges(added, removed)
    beyond = {slot: now[slot] for slot in range(min(len(call.args), len(received)), len(now))}
    return ArgumentChanges(added, removed, len(now), replaced | beyond)


def _changed(before: dict[Any, Any], now: dict[Any, Any]) -> dict[Any, Any]:
    return {
        slot: value
        for slot, value in now.items()
        if slot in before and value is not before[slot] and difference(before[slot], value)
    }
