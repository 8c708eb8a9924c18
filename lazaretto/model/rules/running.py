"""Whether a job may be claimed, may start, and may go on to its next unit."""

from datetime import datetime

from lazaretto.model import events as ev
from lazaretto.model.position import Position
from lazaretto.model.state import JobState

NOT_INLINE = (
    "This job is run inline, as one step of its parent, so it cannot wait or have a step that is "
    "not idempotent. Delegate it with uses_tools=True, or without steps=."
)


def claimable(state: JobState, dispatch: int) -> bool:
    """Whether a message with this dispatch number is the one that the job is queued for."""
    return state.phase == "queued" and state.since == dispatch


def no_longer_wanted(
    state: JobState, now: datetime, *, first_run: bool, parent_ended: bool
) -> ev.Ended | None:
    """The ending of a job that has been claimed, if its function is not to be called."""
    if first_run and state.expires and now > state.expires:
        return ev.Ended(outcome="cancelled", why="It expired before it could start.")
    if state.parent and parent_ended:
        return ev.Ended(outcome="cancelled", why=f"Its parent, job {state.parent.id}, has ended.")
    return None


def shard_dropped(shard: JobState, job: JobState) -> ev.Ended | None:
    """The ending of a shard that its job no longer counts among its children."""
    if shard.is_shard and not any(shard.id in stage.children for stage in job.stages.values()):
        return ev.Ended(outcome="cancelled", why="Its stage has been restarted without it.")
    return None


def turn_is_taken(holder: str, *, skip: bool) -> ev.Ended | ev.Waiting:
    """What an exclusive job does while the job `holder` has not ended."""
    why = f"it is exclusive, and job {holder} has not ended"
    if skip:
        return ev.Ended(outcome="cancelled", why=f"Skipped: {why}.")
    return ev.Waiting(wait=ev.Wait(why=why, job=holder))


def over_budget(
    state: JobState, job: JobState, unsaved_usd: float, cap: float, who: str
) -> ev.Action | None:
    """The pause for `max_cost_usd`, if it is due. `job` differs from `state` only for a shard."""
    spent = state.usd + unsaved_usd - state.usd_allowed_from
    if state.parent and state.is_shard and not state.budget:
        # Each shard has an equal share of what was left.
        spent *= len(job.stages[state.parent.stage].children)
        spent += 0 if state.usd_allowed_from else job.usd - job.usd_allowed_from
    if spent + 1e-9 < cap:
        return None
    why = f"it has spent its max_cost_usd of ${cap:g}; `resume` allows as much again"
    if state.budget:
        why = f"it has spent the ${cap:g} that it was allowed; `resume` allows as much again"
    return ev.Action(action="pause", who=who, why=why, over_budget=True)


def needs_intent(state: JobState, place: ev.Place, *, once: bool) -> bool:
    """Whether a run must say in the log that it enters `place`, in case its worker is lost."""
    if once or not state.suspect:
        return once
    if place.part == "source":  # only until the first checkpoint, after which a death is free again
        return state.progressed < state.since
    return place.part in ("unit", "setup")


def inline_child_copes(final: object, position: Position) -> bool:
    """Whether an inline child's own options deal with the record that ended its run.

    Any other failure is one of the parent's step.
    """
    if isinstance(final, ev.Requeued):
        return final.split is not None
    if not isinstance(final, ev.Failure):
        return False
    by_policy = position.place.part == "unit" and position.policy.on_poison in ("skip", "raise")
    return final.verdict == "raise" or (by_policy and final.verdict != "park")
