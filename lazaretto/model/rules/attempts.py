"""Charges attempts to a place, and decides the waits between them and what poison leads to."""

from lazaretto.model import events as ev
from lazaretto.model.events import fingerprint
from lazaretto.model.state import JobState

LONGEST_BACKOFF = 300.0
# Time put off is what ends a run of RetryLater, so each one has to take some.
SHORTEST_PUT_OFF = 0.1
MOST_RUNS_GOING_NOWHERE = 5
_UNIX_TIMES = 1e9
ONE_AT_A_TIME = ", so its units run one at a time"
_CHANGING_NAMES = "do stage names change from run to run?"
# The causes after which the unit's process is alive, and knows how the call ended.
IN_GOOD_ORDER = ("exception", "rejected")
_UNKNOWN = (
    "The unit is not idempotent, and may or may not have had its effect. Find out, then supply "
    "its output or retry it."
)
_UNKNOWN_STEP = (
    "The step is not idempotent, and may or may not have had its effect. Find out, then supply "
    "the step's output or retry it."
)


def backoff(first: float, earlier: int, luck: float) -> float:
    """Return the wait after `earlier` waits at one place: the upper half of a doubling span."""
    span = min(first * 2.0 ** min(earlier, 64), LONGEST_BACKOFF)
    return round(span * (1 + luck) / 2, 3)


def charge(
    state: JobState,
    place: ev.Place,
    cause: ev.Cause,
    evidence: ev.Evidence,
    policy: ev.Policy,
    luck: float,
    *,
    hopeless: bool = False,
    missed_failed_stage: bool = False,
) -> ev.Failure | ev.Requeued:
    """Charge one attempt to `place`. `hopeless` means that another one would not help."""
    # The log says which unit may have had its effect, even where the run's position is lost or old.
    intent = state.intent
    if intent and intent.once and (place.id != intent.place.id or place.last):
        place, policy, cause = intent.place, intent.policy, "outcome_unknown"
        evidence = evidence.model_copy(update={"input": intent.input})
    if place.last:
        why = f"the batch of {place} failed ({evidence.detail}){ONE_AT_A_TIME}"
        return ev.Requeued(why=why, split=place, died=cause not in IN_GOOD_ORDER)
    saved = state.saved_progress_of(place)
    open_steps = [intent.place.step for intent in saved.open_steps] if saved else []
    # Another attempt would begin anew, and so repeat the effects.
    if saved and saved.has_effects and evidence.error == "Unverified" and not place.step:
        hopeless = True
    if state.open_intents or open_steps:
        hopeless = True
        is_elsewhere = bool(open_steps) and place.step not in open_steps
        if cause not in IN_GOOD_ORDER or is_elsewhere:
            place = place.model_copy(update={"step": open_steps[0]}) if is_elsewhere else place
            detail = f"{evidence.detail} {_UNKNOWN_STEP if open_steps else _UNKNOWN}"
            cause = "outcome_unknown"
            evidence = evidence.model_copy(update={"detail": detail})
            if policy.on_poison != "defer":  # the other policies would close the question
                policy = _parking(policy)
    earlier = state.failures_at(place).attempts
    bigger = policy.escalate_to if cause == "out_of_memory" else None
    if missed_failed_stage and state.strays + 2 >= max(3, policy.max_attempts):
        # Each run fails at a place of its own, so no count would ever reach the cap.
        hint = f"Each run has failed in another stage: {_CHANGING_NAMES}"
        evidence = evidence.model_copy(update={"detail": f"{evidence.detail} {hint}"})
        hopeless = True
        policy = _parking(policy)
    if cause == "source_changed":  # no policy may drop an item that has never been tried
        policy = _parking(policy)
    poisoned = hopeless or earlier + 1 >= policy.max_attempts
    seconds = 0 if poisoned else backoff(policy.backoff_seconds, earlier, luck)
    return ev.Failure(
        place=place,
        cause=cause,
        evidence=evidence,
        fingerprint=fingerprint(state.task, place, cause, evidence),
        verdict=on_poison_at(state, place, policy) if poisoned else "retry",
        wait=ev.Wait(why="backing off after a failure", seconds=seconds) if seconds else None,
        queue=bigger,
        strayed=missed_failed_stage,
    )


def _parking(policy: ev.Policy) -> ev.Policy:
    return policy.model_copy(update={"on_poison": "park"})


def on_poison_at(state: JobState, place: ev.Place, policy: ev.Policy) -> ev.OnPoison:
    """Return what becomes of `place` if it is poisoned now."""
    if place.part != "unit" or not place.stage:
        return "park"
    if policy.on_poison in ("defer", "skip"):
        left_out = len(state.failure_index.parked[place.stage])
        return policy.on_poison if left_out < policy.max_poisoned else "park"
    return policy.on_poison


def why_stage_cannot_finish(state: JobState, stage: str, policy: ev.Policy) -> ev.Parked | None:
    """Return why a stage that is through its source must wait for a person, if it must."""
    verdicts = [failed.fate for failed in state.failed_units(stage) if failed.parked_at]
    if deferred := verdicts.count("defer"):
        return ev.Parked(why=f'stage "{stage}" is done except for {_units(deferred)} deferred')
    if len(verdicts) > policy.max_poisoned:
        skipped = _units(len(verdicts))
        return ev.Parked(why=f'stage "{stage}" has skipped {skipped}, more than its max_poisoned')
    return None


def _units(count: int) -> str:
    return "1 unit" if count == 1 else f"{count} units"


def put_off(
    state: JobState,
    place: ev.Place,
    evidence: ev.Evidence,
    policy: ev.Policy,
    after: float | None,
    luck: float,
) -> ev.Waiting | ev.Failure | ev.Requeued:
    """Wait without charge, unless that would put the place off for more than `retry_for` in all."""
    most = f"retry_for ({policy.retry_for:g} s)"
    if after is not None and not after <= policy.retry_for:
        hint = " That looks like a Unix time, and after= takes a duration." * (after > _UNIX_TIMES)
        why = f"It asks to wait {after:.0f} s, which is longer than {most}.{hint}"
        return park_at_once(state, place, _prefixed(evidence, why), policy)
    left = patience_left(state, place, policy.retry_for)
    if left <= 0 or (after or 0) > left:
        if state.goes_nowhere_at(place.stage) and state.detour_seconds:
            policy = _parking(policy)  # A policy that went on would only meet the next name.
        evidence = _prefixed(evidence, f"Postponed for longer than {most}:")
        return charge(state, place, "exception", evidence, policy, luck, hopeless=True)
    if after is None:
        earlier = state.failures_at(place).put_off
        after = min(left, backoff(policy.backoff_seconds or SHORTEST_PUT_OFF, earlier, luck))
    seconds = max(SHORTEST_PUT_OFF, after)
    return ev.Waiting(
        wait=ev.Wait(why=evidence.detail, seconds=seconds),
        place=place,
        lost=seconds + (evidence.seconds or 0),
    )


def patience_left(state: JobState, place: ev.Place, retry_for: float) -> float:
    """Return the seconds for which `place` may still be put off."""
    elsewhere = state.detour_seconds if state.goes_nowhere_at(place.stage) else 0
    return retry_for - state.failures_at(place).put_off_seconds - elsewhere


def park_at_once(
    state: JobState, place: ev.Place, evidence: ev.Evidence, policy: ev.Policy
) -> ev.Failure | ev.Requeued:
    """Park the job for what every unit would meet, so that no batch is halved and none skipped."""
    first = place.model_copy(update={"last": None})
    return charge(state, first, "exception", evidence, _parking(policy), 0, hopeless=True)


def _prefixed(evidence: ev.Evidence, words: str) -> ev.Evidence:
    return evidence.model_copy(update={"detail": f"{words} {evidence.detail}"})


def goes_nowhere(state: JobState) -> str | None:
    """Return why the job must not be run again, if its runs keep leaving their work behind."""
    if state.detours < MOST_RUNS_GOING_NOWHERE:
        return None
    return (
        f"{state.detours} runs in a row have each begun a new stage, and none came back to the "
        f"stage of the run before: {_CHANGING_NAMES} Give them names that stay the same, and retry."
    )


def steps_run_alone(state: JobState, place: ev.Place, policy: ev.Policy) -> bool:
    """Return whether a unit's inner steps take turns, to name the one whose crash parks it."""
    failed = state.failures_at(place)
    crashed = failed.attempts > 0 and failed.cause not in (*IN_GOOD_ORDER, "timeout")
    return crashed and is_last_attempt(state, place, policy)


def is_last_attempt(state: JobState, place: ev.Place, policy: ev.Policy) -> bool:
    """Return whether one more failure at `place` would poison it."""
    failed = state.failures_at(place)
    return failed.attempts + 1 >= policy.max_attempts or (
        failed.put_off_seconds >= policy.retry_for
    )
