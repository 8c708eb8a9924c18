"""Sending a value to a job that waits for it, or is going to."""

import json
from datetime import UTC, datetime
from typing import Any

from lazaretto.errors import Refused, Rejected
from lazaretto.evidence.masking import storable
from lazaretto.model.records import untagged
from lazaretto.quarantine.actions import Actions
from lazaretto.storage.log.sent_values import SentValue, SentValues
from lazaretto.storage.log.writer import Log
from lazaretto.values.codec import Codec


def send(
    log: Log, name: str, value: Any, actions: Actions, *, who: str, why: str, dry_run: bool
) -> None:
    """Raises `Refused` unless the job has this very value for `name`, or now gets it."""
    state = log.state
    if not isinstance(name, str) or not 0 < len(name) <= 500 or name != storable(name):
        raise Refused(
            "Give the name that the job passes to wait_for(): 1 to 500 characters of text."
        )
    if state.is_shard:
        raise Refused(f"Job {state.id} is a shard. Send the value to job {state.public_id}.")
    try:
        data = Codec.encode_given(value)
    except Rejected as error:
        raise Refused(f"The value is {error}") from None
    values = SentValues(log.reader)
    ours = SentValue(name=name, who=who, why=why, at=datetime.now(UTC), value=data)
    if not (first := values.get(name)):
        _check_is_wanted(log, name)
    if not (dry_run or state.ending):
        with actions.waking(state.id):
            first = first or values.offer(ours)
    if first and first.timed_out:
        raise Refused(f'Job {state.id} has stopped waiting for "{name}": its time was up.')
    if first and _as_text(first.value) != _as_text(data):
        raise Refused(f'Job {state.id} has been sent another value for "{name}", by {first.who}.')


def _check_is_wanted(log: Log, name: str) -> None:
    state = log.state
    stage = state.stages.get(name)
    if state.review_of(name):
        raise Refused(f'"{name}" of job {state.id} is a review. Use `lazaretto review answer`.')
    if state.ending:
        raise Refused(f"Job {state.id} is {state.name}, and waits for nothing.")
    if stage and (stage.sealed or stage.kind != "wait"):
        raise Refused(f'Job {state.id} has a stage "{name}", and that does not wait for a value.')


def _as_text(data: Any) -> str:
    return json.dumps(untagged(data), sort_keys=True)
