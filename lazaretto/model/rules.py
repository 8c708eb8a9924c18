"""Resume or park. Workers and supervisors all call these rules; none has a copy.

`luck` is a random number from 0 to 1, passed in so that the rules stay pure.
"""

import re

from lazaretto.model import events as ev
from lazaretto.model.fingerprint import fingerprint
from lazaretto.model.state import JobState

LONGEST_BACKOFF = 300.0
# Time put off is what ends a run of RetryLater, so each one has to take some.
SHORTEST_PUT_OFF = 0.1
FREE_SHUTDOWNS = 25
MOST_DETOURS = 5
_CHANGING_NAMES = "do stage names change from run to run?"
_IN_GOOD_ORDER = ("exception", "rejected")
_UNKNOWN = (
    "The unit is not idempotent, and may or may not have had its effect. Find out, then supply "
    "its output or retry it."
)


def backoff(first: float, earlier: int, luck: float) -> float:
    """The wait after `earlier` waits at the same place: the upper half of a doubling span."""
    span = min(first * 2.0 ** min(earlier, 64), LONGEST_BACKOFF)
    return round(span * (1 + luck) / 2, 3)


def claimable(state: JobState, dispatch: int) -> bool:
    return state.phase == "queued" and state.since == dispatch


def charge(
    state: JobState,
    place: ev.Place,
    cause: ev.Cause,
    evidence: ev.Evidence,
    policy: ev.Policy,
    luck: float,
    *,
    hopeless: bool = False,
    strayed: bool = False,
) -> ev.Failure | ev.Requeued:
    """Charge one attempt to `place`. `hopeless` means that another one would not help."""
    if place.last:
        why = f"the batch of {place} failed ({evidence.detail}), so its units run one at a time"
        return ev.Requeued(why=why, split=place, died=cause not in _IN_GOOD_ORDER)
    if mid_effect(state):
        hopeless = True
        if cause not in _IN_GOOD_ORDER:
            detail = f"{evidence.detail} {_UNKNOWN}"
            cause, evidence = "outcome_unknown", evidence.model_copy(update={"detail": detail})
            if policy.on_poison != "defer":  # the other policies would close the question
                policy = policy.model_copy(update={"on_poison": "park"})
    earlier = state.failures_at(place).attempts
    bigger = policy.escalate_to if cause == "out_of_memory" else None
    if strayed and state.strays + 2 >= max(3, policy.max_attempts):
        # Each run fails at a place of its own, so no count would ever reach the cap.
        hint = f"Each run has failed in another stage: {_CHANGING_NAMES}"
        evidence = evidence.model_copy(update={"detail": f"{evidence.detail} {hint}"})
        hopeless, policy = True, policy.model_copy(update={"on_poison": "park"})
    if cause == "source_changed":  # no policy may drop an item that has never been tried
        policy = policy.model_copy(update={"on_poison": "park"})
    poisoned = hopeless or earlier + 1 >= policy.max_attempts
    seconds = 0 if poisoned else backoff(policy.backoff_seconds, earlier, luck)
    return ev.Failure(
        place=place,
        cause=cause,
        evidence=evidence,
        fingerprint=fingerprint(state.task, place, cause, evidence),
        verdict=_fate(state, place, policy) if poisoned else "retry",
        wait=ev.Wait(why="backing off after a failure", seconds=seconds) if seconds else None,
        queue=bigger,
        strayed=strayed,
    )


def mid_effect(state: JobState) -> bool:
    """Whether a unit that must not run twice has been started, and has no outcome."""
    return state.intent is not None and state.intent.once


def release(state: JobState, why: str, *, suspect: bool = False) -> ev.Requeued | ev.Failure:
    """Take the job from an owner that was stopped through no fault of the job's."""
    if not (state.intent and state.intent.once):
        return ev.Requeued(why=why, suspect=suspect, died=suspect)
    worker = state.owner.worker if state.owner else None
    evidence = ev.Evidence(
        detail=f"It was cut short: {why}.", worker=worker, input=state.intent.input
    )
    return charge(state, state.intent.place, "outcome_unknown", evidence, state.intent.policy, 0)


def unclear(state: JobState, place: ev.Place, detail: str) -> ev.Requeued:
    """The process died at `place` with other work unsaved or under way. Once is free."""
    why = f"it died at {place}, beside unsaved work ({detail}), so that is run alone"
    # If the last such death led nowhere, care must begin with the very next unit.
    return ev.Requeued(
        why=why, split=place, died=True, suspect=bool(state.split and state.releases)
    )


def _fate(state: JobState, place: ev.Place, policy: ev.Policy) -> ev.OnPoison:
    if place.part != "unit" or not place.stage:
        return "park"
    if policy.on_poison in ("defer", "skip"):
        set_aside = sum(bool(each.parked_at) for each in state.failed_units(place.stage))
        return policy.on_poison if set_aside < policy.max_poisoned else "park"
    return policy.on_poison


def unsealable(state: JobState, stage: str, policy: ev.Policy) -> ev.Parked | None:
    """Why a stage that is through its source must wait for a person, if it must."""
    fates = [failed.fate for failed in state.failed_units(stage) if failed.parked_at]
    if deferred := fates.count("defer"):
        return ev.Parked(why=f'stage "{stage}" is done but for {deferred} deferred')
    if len(fates) > policy.max_poisoned:
        return ev.Parked(why=f'stage "{stage}" has skipped {len(fates)}, past its max_poisoned')
    return None


def put_off(
    state: JobState,
    place: ev.Place,
    evidence: ev.Evidence,
    policy: ev.Policy,
    after: float | None,
    luck: float,
) -> ev.Waiting | ev.Failure | ev.Requeued:
    """Wait without charge, until the place has been put off for `retry_for` in all."""
    failed = state.failures_at(place)
    elsewhere = state.detour_seconds if state.is_detour(place.stage) else 0
    if failed.put_off_seconds + elsewhere >= policy.retry_for:
        if elsewhere:  # a policy that went on would only meet the next name
            policy = policy.model_copy(update={"on_poison": "park"})
        detail = f"Put off for longer than retry_for ({policy.retry_for:g} s): {evidence.detail}"
        evidence = evidence.model_copy(update={"detail": detail})
        return charge(state, place, "exception", evidence, policy, luck, hopeless=True)
    if after is None:
        after = backoff(policy.backoff_seconds or SHORTEST_PUT_OFF, failed.put_off, luck)
    seconds = max(SHORTEST_PUT_OFF, after)
    return ev.Waiting(
        wait=ev.Wait(why=evidence.detail, seconds=seconds),
        place=place,
        lost=seconds + (evidence.seconds or 0),
    )


def goes_nowhere(state: JobState) -> str | None:
    """Why the job must not be run again, if its runs keep leaving their work behind."""
    if state.detours < MOST_DETOURS:
        return None
    return (
        f"{state.detours} runs in a row have each begun a new stage, and none came back to the "
        f"stage of the run before: {_CHANGING_NAMES} Give them names that stay the same, and retry."
    )


def is_last_attempt(state: JobState, place: ev.Place, policy: ev.Policy) -> bool:
    failed = state.failures_at(place)
    return failed.attempts + 1 >= policy.max_attempts or (
        failed.put_off_seconds >= policy.retry_for
    )


def may_blame_setup(state: JobState, place: ev.Place, policy: ev.Policy, failure: str) -> bool:
    """Whether a dead `setup=` value may be why a unit has failed with the detail `failure`.

    Not if an earlier unit of the stage was set aside for the same error, which was on a new value.
    That spares a reload for each bad row. A row straight after another, or one that would park the
    job, always has the benefit of the doubt.
    """
    if _fate(state, place, policy) not in ("defer", "skip"):
        return True
    poisoned = [each for each in state.failed_units(place.stage or "") if each.parked_at]
    if any(each.place.unit == (place.unit or 0) - 1 for each in poisoned):
        return True
    return all(_wording(each.detail) != _wording(failure) for each in poisoned)


def _wording(detail: str) -> str:
    """Without the numbers and quoted values in which two bad rows would differ."""
    return re.sub(r"\d+|'[^']*'|\"[^\"]*\"", "", detail)


def shutdowns_are_free(state: JobState) -> bool:
    """So many, with no unit finished between them, are no deploys: the job is their cause."""
    return state.releases < FREE_SHUTDOWNS and not mid_effect(state)


def outside_units(state: JobState) -> ev.Place:
    """Where a job is when all that is known is that it is in no unit."""
    return ev.Place(part="delivery") if state.ending else ev.Place(part="code", stage=state.stage)


def worker_lost(state: JobState, luck: float, *, was_stopping: bool) -> ev.Requeued | ev.Failure:
    """The owner's lease ran out. Any job on that worker may be why, or none: once is free."""
    verdict = _verdict_on_loss(state, luck, was_stopping)
    return (
        verdict.model_copy(update={"lost": True}) if isinstance(verdict, ev.Requeued) else verdict
    )


def _verdict_on_loss(state: JobState, luck: float, was_stopping: bool) -> ev.Requeued | ev.Failure:
    assert state.owner
    worker = state.owner.worker
    if was_stopping and shutdowns_are_free(state):
        return ev.Requeued(why=f"worker {worker} was ended while it shut down")
    if not state.suspect or mid_effect(state):
        return release(state, f"worker {worker} was lost", suspect=True)
    intent = state.intent or ev.Intent(place=outside_units(state), policy=state.policy)
    evidence = ev.Evidence(
        detail=f"The whole worker {worker} was lost, again with the job at this place.",
        worker=worker,
        input=intent.input,
    )
    return charge(state, intent.place, "worker_lost", evidence, intent.policy, luck)


def on_last_chance(state: JobState) -> bool:
    """Whether one more lost worker could park this job."""
    return state.suspect and any(
        failed.cause == "worker_lost" and failed.attempts + 1 >= state.policy.max_attempts
        for failed in state.failed_places.values()
        if not failed.fate
    )
