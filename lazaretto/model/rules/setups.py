"""When a `setup=` value is made anew. One that has died must not poison a unit."""

import re
from itertools import islice

from lazaretto.model import events as ev
from lazaretto.model.rules.attempts import fate_of, is_last_attempt, mid_effect
from lazaretto.model.state import JobState

# A dead connection may raise what `transient=` names. An outage does too, so the gaps grow.
_RENEW_AFTER_WAITS = (2, 8, 32, 128)
_POISONED_RECALLED = 100


def needs_new_setup(
    state: JobState, place: ev.Place, policy: ev.Policy, *, idempotent: bool, has_transient: bool
) -> bool:
    """Whether the value is to be made anew before the unit at `place` is called."""
    if not idempotent:  # it has no attempt to spare for finding out
        return True
    failed = state.failures_at(place)
    if failed.put_off in _RENEW_AFTER_WAITS[0 if has_transient else 1 :]:
        return True
    if not is_last_attempt(state, place, policy):
        return False
    if failed.failures or failed.put_off:
        return _may_blame_setup(state, place, policy, failed.detail)
    return state.must_run_alone(place)


def setup_is_in_doubt(state: JobState, place: ev.Place, policy: ev.Policy, failure: str) -> bool:
    """Whether a unit that has failed on an old value gets a free call on a new one.

    That is only for `max_attempts=1`, which has no last attempt before which to renew the value.
    """
    if policy.max_attempts != 1 or place.last:
        return False
    if mid_effect(state) or state.failures_at(place).failures or state.must_run_alone(place):
        return False
    return _may_blame_setup(state, place, policy, failure)


def _may_blame_setup(state: JobState, place: ev.Place, policy: ev.Policy, failure: str) -> bool:
    """Whether a dead `setup=` value may be why a unit has failed with the detail `failure`.

    Not if an earlier unit of the stage was set aside for the same error, which was on a new value.
    That spares a reload for each bad row. A row straight after another, or one that would park the
    job, always has the benefit of the doubt.
    """
    if fate_of(state, place, policy) not in ("defer", "skip"):
        return True
    parked = state.failure_index.parked[place.stage].values()
    poisoned = [*islice(reversed(parked), _POISONED_RECALLED)]
    if any(each.place.unit == (place.unit or 0) - 1 for each in poisoned):
        return True
    return all(_wording(each.detail) != _wording(failure) for each in poisoned)


def _wording(detail: str) -> str:
    """Without the numbers and quoted values in which two bad rows would differ."""
    return re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", detail)
