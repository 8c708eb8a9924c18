"""Decides when a job may run: be claimed, start, go on to its next unit, or wake from a wait."""

from collections.abc import Callable, Iterable
from datetime import datetime

from lazaretto.model import events as ev
from lazaretto.model.position import Position
from lazaretto.model.rules.plain_tasks import task_wait_is_over
from lazaretto.model.state import JobState
from lazaretto.model.summary import progress

NOT_INLINE = (
    "This job is run inline, as one step of its parent, so it cannot wait or have a step that is "
    "not idempotent. Delegate it with uses_tools=True, or without steps=."
)


def claimable(state: JobState, dispatch: int) -> bool:
    """Return whether a message with this dispatch number is the one that the job is queued for."""
    return state.phase == "queued" and state.since == dispatch


def no_longer_wanted(
    state: JobState, now: datetime, *, first_run: bool, parent_ended: bool
) -> ev.Ended | None:
    """Return the ending of a job that has been claimed, if its function is not to be called."""
    if first_run and state.expires and now > state.expires:
        return ev.Ended(outcome="cancelled", why="It expired before it could start.")
    if state.parent and parent_ended:
        return ev.Ended(outcome="cancelled", why=f"Its parent, job {state.parent.id}, has ended.")
    return None


def shard_dropped(shard: JobState, job: JobState) -> ev.Ended | None:
    """Return the ending of a shard that its job no longer counts among its children."""
    if shard.is_shard and not any(shard.id in stage.children for stage in job.stages.values()):
        return ev.Ended(outcome="cancelled", why="Its stage has been restarted without it.")
    return None


def turn_is_taken(holder: str, *, skip: bool) -> ev.Ended | ev.Waiting:
    """Return what an exclusive job does while the job `holder` has not ended."""
    why = f"it is exclusive, and job {holder} has not ended"
    if skip:
        return ev.Ended(outcome="cancelled", why=f"Skipped: {why}.")
    return ev.Waiting(wait=ev.Wait(why=why, job=holder))


def over_budget(
    state: JobState, job: JobState, unsaved_usd: float, cap: float, who: str
) -> ev.Action | None:
    """Return the pause for `max_cost_usd`, if it is due.

    `job` differs from `state` only for a shard.
    """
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


def pilot_size(state: JobState, job: JobState, stage: str, option: int | None) -> int | None:
    """Return the unit after which a map pauses, if it has more. `option` is its own `pilot=`.

    `job` differs from `state` only for a shard.
    """
    if stage in state.pilots:
        return state.pilots[stage] or None
    maps = (each for each in job.stages.values() if each.sealed and each.kind == "map")
    if job.pilot and all(each.cursor.unit <= job.pilot for each in maps):
        return job.pilot
    known = None if state.is_shard else state.stages.get(stage)
    # A redo runs only some units. A fork or a deploy may find the stage beyond the pilot.
    is_past = job.redo or (option and known and known.cursor.unit > option)
    return None if is_past else option


def is_still_in_pilot(shard: JobState, paused: JobState) -> bool:
    """Return whether a shard is on its way to the end of the pilot that another has reached."""
    if not (pilot := paused.finished_pilot) or not shard.is_shard:
        return False
    has_stopped = shard.ending or shard.finished_pilot or shard.phase == "quarantined"
    return not has_stopped and shard.pilots.get(pilot.stage) == paused.pilots.get(pilot.stage)


def needs_intent(state: JobState, place: ev.Place, *, once: bool) -> bool:
    """Whether a run must say in the log that it enters `place`, in case its worker is lost."""
    if once or not state.suspect:
        return once
    if place.part == "source":  # only until the first checkpoint, after which a death is free again
        return state.progressed < state.since
    return place.part in ("unit", "setup")


def inline_child_copes(final: object, position: Position) -> bool:
    """Return whether an inline child's own options deal with the record that ended its run.

    Any other failure is one of the parent's step.
    """
    if isinstance(final, ev.Requeued):
        return final.split is not None
    if not isinstance(final, ev.Failure):
        return False
    by_policy = position.place.part == "unit" and position.policy.on_poison in ("skip", "raise")
    return final.verdict == "raise" or (by_policy and final.verdict != "park")


def seconds_left(state: JobState, now: datetime) -> float:
    """Return what is left of the job's wait. `now` is on Redis's clock, as records' times are.

    A writer that had no Redis, or was of release 0.1, has dated its record by its own clock. That
    may put it before the job or in the future.
    """
    if not (state.wait and state.wait.seconds and state.since_at):
        return 0
    passed = (now - max(state.since_at, state.created_at or state.since_at)).total_seconds()
    return min(state.wait.seconds, max(0, state.wait.seconds - passed))


def time_is_up(state: JobState, began: int | None) -> ev.Event | None:
    """Return the record that ends the wait which record `began` started, unless it is long over."""
    if state.phase == "waiting" and state.wait and state.since == began:
        return task_wait_is_over(state) if state.task_id else ev.Woken(review=state.wait.review)
    return None


def others_have_ended(
    state: JobState,
    has_ended: Callable[[str], bool],
    states_of: Callable[[list[str]], Iterable[JobState]],
) -> ev.Woken | None:
    """Return the record that wakes a job once the jobs that it waits for have ended.

    The functions look those up, by their ids.
    """
    wait = state.wait
    if not (wait and wait.children):
        return ev.Woken() if wait and wait.job and has_ended(wait.job) else None
    stage = state.stages[wait.children]
    if not stage.sharded:  # from the last, which is the likeliest to be still at work
        return ev.Woken() if all(map(has_ended, reversed(stage.children))) else None
    shards = [*states_of(stage.children)]
    if must_await(shards, sharded=True):
        return None
    return ev.Woken(done=sum(progress(shard).done for shard in shards))


def shows_ending(newest_first: Iterable[ev.Event]) -> bool | None:
    """Return whether a job with these last events has ended.

    None if it takes its whole state to tell.
    """
    for event in newest_first:
        match event:
            case ev.Ended() | ev.Delivered() | ev.Action(action="cancel"):
                return True
            case ev.Created() | ev.Checkpoint() | ev.Spawned() | ev.Inner():
                return False
            case ev.Waiting(wait=wait) if wait.children or wait.job or wait.review:
                return False
            case ev.Failure(place=ev.Place(part="unit" | "source" | "keys" | "function" | "setup")):
                return False
            case ev.Damaged():
                break
    return None


def must_await(children: Iterable[JobState], *, sharded: bool) -> bool:
    """Return whether a stage has to go on waiting for its children.

    It waits for all of them, but not for other shards once one has gone wrong.
    """
    outcomes = {child.ending and child.ending.outcome for child in children}
    gone_wrong = sharded and not outcomes <= {None, "succeeded"}
    return None in outcomes and not gone_wrong
