"""What it means for a job when its code raises."""

from dataclasses import dataclass

from lazaretto import errors
from lazaretto.model import events as ev
from lazaretto.model.position import Position
from lazaretto.model.rules.attempts import charge, mid_effect, park_at_once, put_off
from lazaretto.model.rules.deaths import shutdowns_are_free
from lazaretto.model.rules.setups import setup_is_in_doubt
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
    """The record that ends the run."""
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
    if isinstance(error, errors.NoKeyForBatch):
        return park_at_once(state, place, evidence, policy)
    cause, hopeless = _cause_of(error)
    if isinstance(error, errors.ChildFailed):
        policy = policy.model_copy(update={"on_poison": "raise"})
    may_be_setup = raised.on_old_setup and not hopeless
    if may_be_setup and setup_is_in_doubt(state, place, policy, evidence.detail):
        return _again_on_new_setup(state, place, evidence.detail)
    strayed = raised.position.strayed
    return charge(state, place, cause, evidence, policy, luck, hopeless=hopeless, strayed=strayed)


def is_put_off(state: JobState, error: BaseException | None, transient: Transient) -> bool:
    """Whether `error` is an outage or the like, which uses no attempt."""
    if isinstance(error, BaseExceptionGroup):
        if isinstance(error, transient):  # as it is under `transient=Exception`
            return not any(_is_final(each) for each in members_of(error))
        return all(is_put_off(state, each, transient) for each in members_of(error))
    if isinstance(error, errors.Unavailable) and not isinstance(error, errors.ConfigError):
        return not mid_effect(state)
    named = isinstance(error, transient) and not _is_final(error)
    return named or isinstance(error, errors.RetryLater | errors.HandedOver)


def deciding_member(state: JobState, error: BaseException, transient: Transient) -> BaseException:
    """Of a group's members the gravest decides. Which task failed first plays no part."""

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
    """Those of an exception group, such as a `TaskGroup` raises, however nested."""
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
