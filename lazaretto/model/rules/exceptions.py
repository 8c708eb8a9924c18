"""Decides what it means for a job when its code raises.

That includes which failures leave the run going, when many of them are an outage, and when a
`setup=` value is made anew, since one that has died must not poison a unit.
"""

import re
from dataclasses import dataclass
from itertools import islice

from lazaretto import errors
from lazaretto.model import events as ev
from lazaretto.model.limits import Delay
from lazaretto.model.parts import FailedAlike, PlaceFailures
from lazaretto.model.position import Position
from lazaretto.model.rules.attempts import (
    IN_GOOD_ORDER,
    LONGEST_BACKOFF,
    ONE_AT_A_TIME,
    charge,
    is_last_attempt,
    on_poison_at,
    park_at_once,
    put_off,
)
from lazaretto.model.rules.deaths import shutdowns_are_free
from lazaretto.model.state import JobState

# The value of a stage's `transient=`.
Transient = tuple[type[BaseException], ...]

# The first that matches gives the cause, and whether another attempt would be in vain.
_CAUSES: list[tuple[type[BaseException], ev.Cause, bool]] = [
    (errors.Poison, "exception", True),
    (errors.UsageError, "exception", True),
    (errors.ChildFailed, "exception", True),
    (errors.Unreadable, "exception", True),
    (errors.TimedOut, "timeout", False),
    (errors.Rejected, "rejected", True),
    (errors.Unverified, "rejected", False),
    (errors.SourceChanged, "source_changed", True),
    (errors.OutcomeUnknown, "outcome_unknown", True),
    (MemoryError, "out_of_memory", False),
    (SystemExit, "exit", False),
    (BaseException, "exception", False),
]


@dataclass(frozen=True)
class Raised:
    """An exception that a run has caught, with its circumstances."""

    error: BaseException
    # The same, or of an exception group the member that decides; and that one's masked message.
    deciding: BaseException
    message: str
    evidence: ev.Evidence
    position: Position
    transient: Transient
    at_shutdown: bool = False
    # The call was given a `setup=` value that had not been made just for it.
    on_old_setup: bool = False


def exception_raised(
    state: JobState, raised: Raised, luck: float
) -> ev.Ended | ev.Requeued | ev.Waiting | ev.Failure:
    """Return the record with which an exception ends the run."""
    error = raised.deciding
    evidence = raised.evidence
    place = raised.position.place
    policy = raised.position.policy
    uncaught = isinstance(error, errors.UnitFailed) and place.part == "code"
    if uncaught or isinstance(error, errors.Fail):
        why = raised.message
        return ev.Ended(outcome="failed", why=why, unit_failed=uncaught, stage=place.stage)
    if isinstance(error, errors.HandedOver):
        return ev.Requeued(why=raised.message)
    if raised.at_shutdown and shutdowns_are_free(state):
        return ev.Requeued(why=f"{type(error).__name__} while the worker shut down")
    if is_put_off(state, raised.error, raised.transient):
        return put_off(state, place, evidence, policy, _wait_asked_for(error), luck)
    if isinstance(error, errors.WrongForStage):
        return park_at_once(state, place, evidence, policy)
    cause, hopeless = _cause_of(error)
    if isinstance(error, errors.ChildFailed):
        policy = policy.model_copy(update={"on_poison": "raise"})
    may_be_setup = raised.on_old_setup and not hopeless
    if may_be_setup and setup_is_in_doubt(state, place, policy, evidence.detail):
        return _again_on_new_setup(state, place, evidence.detail)
    missed_failed_stage = raised.position.missed_failed_stage
    return charge(
        state,
        place,
        cause,
        evidence,
        policy,
        luck,
        hopeless=hopeless,
        missed_failed_stage=missed_failed_stage,
    )


def is_put_off(state: JobState, error: BaseException | None, transient: Transient) -> bool:
    """Return whether `error` is an outage or the like, which uses no attempt."""
    if isinstance(error, BaseExceptionGroup):
        if isinstance(error, transient):  # as it is under `transient=Exception`
            return not any(_is_final(each) for each in members_of(error))
        return all(is_put_off(state, each, transient) for each in members_of(error))
    if isinstance(error, errors.Unavailable) and not isinstance(error, errors.ConfigError):
        return not state.open_intents
    named = isinstance(error, transient) and not _is_final(error)
    return named or isinstance(error, errors.RetryLater | errors.HandedOver)


def deciding_member(state: JobState, error: BaseException, transient: Transient) -> BaseException:
    """Return the gravest member of an exception group. Which task failed first plays no part."""

    def rank(member: BaseException) -> tuple[int, float, str]:
        gravity = (
            isinstance(member, errors.CorruptLog),
            isinstance(member, errors.Fail),
            _is_final(member),
            not is_put_off(state, member, transient),
            True,
        )
        return gravity.index(True), -(_wait_asked_for(member) or 0), type(member).__name__

    return min(members_of(error), key=rank)


def members_of(error: BaseException) -> list[BaseException]:
    """Return the members of an exception group, however nested, or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        return [member for each in error.exceptions for member in members_of(each)]
    return [error]


def _cause_of(error: BaseException) -> tuple[ev.Cause, bool]:
    return next((cause, hopeless) for kind, cause, hopeless in _CAUSES if isinstance(error, kind))


def _is_final(error: BaseException) -> bool:
    return _cause_of(error)[1] or isinstance(error, errors.Fail)


def _wait_asked_for(error: BaseException) -> float | None:
    return error.after if isinstance(error, errors.RetryLater) else None


def _again_on_new_setup(state: JobState, place: ev.Place, detail: str) -> ev.Requeued:
    last = place.unit or 0
    if state.split and state.split.stage == place.stage:  # the units that failed beside it
        last = max(last, state.split.last or 0)
    why = f"{place} failed ({detail}), and is run again on a new setup= value"
    return ev.Requeued(why=why, split=place.model_copy(update={"last": last}))


# A run that has nothing to do for longer than this frees its worker.
LONGEST_IDLE = 4.0
# How many units must fail alike to be an outage: as many as run at once, within these bounds.
_FEWEST_SIGNS = 5
_MOST_SIGNS = 20

FailedCallEvent = ev.Failure | ev.Waiting | ev.Halved


def mid_run_event(verdict: ev.Event, *, has_copy: bool, is_batch: bool) -> FailedCallEvent | None:
    """Return what the owner records mid-run of a call that raised, or None if the run must end.

    `verdict` is the record that would end it. With `has_copy`, the items can be given again as the
    source gave them.
    """
    match verdict:
        case ev.Requeued(split=ev.Place() as batch, died=False) if has_copy and is_batch:
            why = verdict.why.removesuffix(ONE_AT_A_TIME)
            return ev.Halved(place=batch, why=why, usd=verdict.usd, audit=verdict.audit)
        case ev.Failure(verdict="skip" | "defer") if verdict.cause in IN_GOOD_ORDER:
            return verdict
        case ev.Failure(verdict="retry") if has_copy and verdict.cause in IN_GOOD_ORDER:
            return verdict
        case ev.Waiting() if has_copy:
            return verdict
    return None


def free_worker(place: ev.Place, delay: Delay) -> ev.Waiting:
    """Return the wait of a run that can start nothing for longer than `LONGEST_IDLE`."""
    seconds = delay.seconds
    if delay.limit:  # back in line before its turn, and in time to find that the limit has changed
        seconds = min(seconds - 1, LONGEST_BACKOFF)
    wait = ev.Wait(why=delay.why, seconds=round(seconds, 3), limit=delay.limit)
    return ev.Waiting(wait=wait, stage=place.stage)


def may_be_outage(error: BaseException) -> bool:
    """Return whether an outage could have caused `error`.

    It could not if the unit has said that the fault is its own, or it lies in the unit's output.
    """
    if isinstance(error, errors.RetryLater):
        return not error.alone
    own = (
        errors.Poison,
        errors.Rejected,
        errors.Unverified,
        errors.UsageError,
        errors.ChildFailed,
        errors.Unreadable,
    )
    return not isinstance(error, own)


def outages(state: JobState, concurrency: int) -> dict[str, FailedAlike]:
    """Return the sets of units that failed alike, if so many that the fault may not be theirs."""
    enough = min(max(concurrency, _FEWEST_SIGNS), _MOST_SIGNS)
    return {like: alike for like, alike in state.streaks.items() if alike.signs >= enough}


def second_tries(state: JobState, concurrency: int) -> list[ev.SecondTry]:
    """Return one more try for each unit that an outage may have poisoned, after a success."""
    names = {name for alike in outages(state, concurrency).values() for name in alike.units}
    found = filter(None, map(state.failed_places.get, sorted(names)))
    return [
        ev.SecondTry(place=failed.place)
        for failed in found
        if failed.fate in ("skip", "defer")
        and not failed.second_try
        and not state.supplies_step(failed.place)
    ]


def may_run_beside_others(failed: PlaceFailures) -> bool:
    """Return whether a unit that has failed may be tried again beside other units.

    It may not after a crash, which could not be blamed exactly, nor after an operator's action.
    """
    return not failed.order and (failed.fate is not None or failed.cause in IN_GOOD_ORDER)


# A dead connection may raise what `transient=` names. An outage does too, so the gaps grow.
_RENEW_AFTER_WAITS = (2, 8, 32, 128)
_POISONED_RECALLED = 100


def needs_new_setup(
    state: JobState, place: ev.Place, policy: ev.Policy, *, idempotent: bool, has_transient: bool
) -> bool:
    """Return whether the value is to be made anew before the unit at `place` is called."""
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
    """Return whether a unit that has failed on an old value gets a free call on a new one.

    That is only for `max_attempts=1`, which has no last attempt before which to renew the value.
    """
    if policy.max_attempts != 1 or place.last:
        return False
    if state.open_intents or state.failures_at(place).failures or state.must_run_alone(place):
        return False
    return _may_blame_setup(state, place, policy, failure)


def _may_blame_setup(state: JobState, place: ev.Place, policy: ev.Policy, failure: str) -> bool:
    """Return whether a dead `setup=` value may be why a unit has failed with the detail `failure`.

    Not if an earlier unit of the stage was left out for the same error, which was on a new value.
    That spares a reload for each bad row. A row straight after another, or one that would park the
    job, always has the benefit of the doubt.
    """
    if on_poison_at(state, place, policy) not in ("defer", "skip"):
        return True
    parked = state.failure_index.parked[place.stage].values()
    poisoned = [*islice(reversed(parked), _POISONED_RECALLED)]
    if any(each.place.unit == (place.unit or 0) - 1 for each in poisoned):
        return True
    return all(_wording(each.detail) != _wording(failure) for each in poisoned)


def _wording(detail: str) -> str:
    """Return an error's text without the numbers and quoted values in which bad rows differ."""
    return re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", detail)
