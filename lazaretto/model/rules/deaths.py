"""Decides what it means for a job when its process, or its whole worker, dies."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from lazaretto.model import events as ev
from lazaretto.model.position import FIRST_CALL, LOWEST, REACHED, RUNNING, InStep, Position
from lazaretto.model.rules.attempts import charge, is_last_attempt
from lazaretto.model.state import JobState

FREE_SHUTDOWNS = 25


@dataclass(frozen=True)
class Death:
    """Describes a run that ended without a final record, by what it left in its slot.

    A worker's monitor makes one for a real crash, and `lazaretto.testing` for a simulated one.
    """

    cause: ev.Cause
    evidence: ev.Evidence
    # The last position and inner step that the run published, and its counters at the end.
    position: Position | None = None
    step: InStep | None = None
    counters: Sequence[int] = (0,) * FIRST_CALL
    # It ended as a deploy would end it, while its worker was shutting down.
    at_shutdown: bool = False


def process_died(
    state: JobState, death: Death, policy: ev.Policy, luck: float
) -> ev.Requeued | ev.Failure:
    """Return the record that a crash leads to: a failed attempt, or a new run that uses none.

    `policy` is the job's own, which holds if the run was in no stage.
    """
    if state.intents or state.open_steps:
        return _all_unknown(state, death.evidence)
    # A process manager may well stop the whole worker because of a kill for memory.
    deploy = death.at_shutdown and death.cause in ("signal", "exit", "exception")
    if deploy and shutdowns_are_free(state):
        return ev.Requeued(why=f"worker {death.evidence.worker} was ended while it shut down")
    position = death.position.in_step(death.step) if death.position else None
    if position and position.shared and not state.open_intents:
        return _beside_unsaved_work(state, _suspects(death, position), death.evidence.detail)
    # It may have died after the unit's checkpoint, before it could publish its next position.
    if not position or position.seq < state.progressed:
        position = Position(place=_outside_units(state), policy=policy)
    evidence = death.evidence.model_copy(update={"input": position.input})
    return charge(
        state,
        position.place,
        death.cause,
        evidence,
        position.policy,
        luck,
        missed_failed_stage=position.missed_failed_stage,
    )


def _suspects(death: Death, position: Position) -> ev.Place:
    """Return the units that may have caused a crash at a position that several of them share."""
    if not position.counting:
        return position.place
    running = death.counters[LOWEST] or death.counters[RUNNING]
    reached = death.counters[REACHED]
    if not running and (on_threads := [*filter(None, death.counters[FIRST_CALL::2])]):
        running, reached = min(on_threads), max(on_threads)
    units = {"unit": running or reached, "last": max(running, reached)}
    return position.place.model_copy(update=units)


def _beside_unsaved_work(state: JobState, place: ev.Place, detail: str) -> ev.Requeued:
    """Return the record that has the units at `place` run apart, with no attempt used."""
    detail = detail.rstrip(".")
    why = (
        f"it died at {place} ({detail}) during a wait, or with other work running or unsaved. "
        "That work now runs one unit at a time, to find the one at fault"
    )
    # If the last such death led nowhere, care must begin with the very next unit.
    suspect = bool(state.split and state.releases)
    return ev.Requeued(why=why, split=place, died=True, suspect=suspect)


def batch_size_in_split(state: JobState) -> int:
    """Return how many of the units that may have caused a failure may share one call."""
    split = state.split
    return (len(state.units_to_run_alone(split.stage)) + 1) // 2 if split and state.halves else 1


def cut_short(state: JobState, why: str, *, suspect: bool = False) -> ev.Requeued | ev.Failure:
    """Take the job from an owner that was stopped through no fault of the job's."""
    if not (state.open_intents or state.open_steps):
        return ev.Requeued(why=why, suspect=suspect, died=suspect)
    worker = state.owner.worker if state.owner else None
    return _all_unknown(state, ev.Evidence(detail=f"It was cut short: {why}.", worker=worker))


def _all_unknown(state: JobState, evidence: ev.Evidence) -> ev.Failure:
    """Return one record for all the units that must not run twice, and were under way."""
    failures = []
    for intent in {each.place.id: each for each in state.open_intents + state.open_steps}.values():
        own = evidence.model_copy(update={"input": intent.input})
        failure = charge(state, intent.place, "outcome_unknown", own, intent.policy, 0)
        assert isinstance(failure, ev.Failure)
        failures.append(failure)
    return failures[0].model_copy(update={"beside": failures[1:]})


def shutdowns_are_free(state: JobState) -> bool:
    """Return whether a shutdown uses no attempt.

    Many with no unit finished between them are no deploys: the job is their cause.
    """
    return state.releases < FREE_SHUTDOWNS and not state.open_intents


def _outside_units(state: JobState) -> ev.Place:
    """Return where a job is when all that is known is that it is in no unit."""
    return ev.Place(part="delivery") if state.ending else ev.Place(part="code", stage=state.stage)


def worker_lost(state: JobState, luck: float, *, was_stopping: bool) -> ev.Requeued | ev.Failure:
    """Return the record for a job whose owner's lease has run out.

    Any job on that worker may be why, or none. So the first loss uses no attempt, and makes the job
    a suspect. A suspect's next one is charged, until the job gets past that place. It parks only
    one that was alone: see `isolation`.
    """
    return _as_fence(_verdict_on_loss(state, luck, was_stopping))


def _verdict_on_loss(state: JobState, luck: float, was_stopping: bool) -> ev.Requeued | ev.Failure:
    assert state.owner
    worker = state.owner.worker
    if was_stopping and shutdowns_are_free(state) and not state.open_steps:
        return ev.Requeued(why=f"worker {worker} was ended while it shut down")
    if not state.suspect or state.open_intents or state.open_steps:
        return cut_short(state, f"worker {worker} was lost", suspect=True)
    intent = state.intent or ev.Intent(place=_outside_units(state), policy=state.policy)
    evidence = ev.Evidence(
        detail=f"The whole worker {worker} was lost while it ran this. The job has lost a worker "
        "before.",
        worker=worker,
        input=intent.input,
    )
    saved = state.saved_progress_of(intent.place)
    place = intent.place.model_copy(update={"step": saved and saved.entered})
    return charge(state, place, "worker_lost", evidence, intent.policy, luck)


class Isolation(IntEnum):
    """How far a job must be kept from others, so that a worker's death points at one of them."""

    NONE = 0
    # Its worker has been lost once. It runs beside any other job.
    SUSPECT = 1
    # It has been charged for a lost worker. A worker runs one such job at a time.
    APART = 2
    # The next loss would poison it. It runs beside no suspect, and no job may start beside it.
    ALONE = 3


def isolation(state: JobState) -> Isolation:
    """Return what a job needs of the worker that is to claim it."""
    if not state.suspect:
        return Isolation.NONE
    charged = [
        failed.place
        for failed in state.failed_places.values()
        if failed.cause == "worker_lost" and failed.attempts and not failed.fate
    ]
    places = [*charged, _outside_units(state)]
    if state.alone or any(is_last_attempt(state, place, state.policy) for place in places):
        return Isolation.ALONE
    return Isolation.APART if charged else Isolation.SUSPECT


def leave_to_be_alone(state: JobState, intent: ev.Intent) -> ev.Requeued | None:
    """Return what a run that is not alone writes in place of `intent`, if a loss would poison.

    `isolation` cannot foresee that, since a stage may have a `max_attempts` of its own.
    """
    if intent.once or intent.place.last or not is_last_attempt(state, intent.place, intent.policy):
        return None
    why = (
        f"one more lost worker would park it at {intent.place}, so no other job may start beside it"
    )
    return ev.Requeued(why=why, alone=True)


def forgotten(state: JobState) -> ev.Requeued | ev.Failure:
    """Take a job from a living worker that has lost track of its run, with its temporary files."""
    assert state.owner
    verdict = cut_short(state, f"worker {state.owner.worker} has lost track of it")
    return _as_fence(verdict)


def _as_fence(verdict: ev.Requeued | ev.Failure) -> ev.Requeued | ev.Failure:
    is_release = isinstance(verdict, ev.Requeued)
    return verdict.model_copy(update={"lost": True}) if is_release else verdict


def held_up(state: JobState, cut_off_from: str) -> ev.Requeued | None:
    """Take a job from a living worker that waits for a server, which others can reach.

    It stays where a new run could repeat an effect: that of a unit which must not run twice, or
    callbacks which have been sent and not recorded.
    """
    assert state.owner
    if state.open_intents or state.open_steps or (state.ending and cut_off_from != "Redis"):
        return None
    return ev.Requeued(why=f"worker {state.owner.worker} cannot reach {cut_off_from}", lost=True)
