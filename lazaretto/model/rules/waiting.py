"""When a job that has freed its worker is woken."""

from collections.abc import Callable, Iterable
from datetime import datetime

from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.model.summary import progress


def seconds_left(state: JobState, now: datetime) -> float:
    """What is left of the job's wait. `now` is on Redis's clock, as records' times are.

    A writer that had no Redis, or was of release 0.1, has dated its record by its own clock. That
    may put it before the job or in the future.
    """
    if not (state.wait and state.wait.seconds and state.since_at):
        return 0
    passed = (now - max(state.since_at, state.created_at or state.since_at)).total_seconds()
    return min(state.wait.seconds, max(0, state.wait.seconds - passed))


def time_is_up(state: JobState, began: int | None) -> ev.Woken | None:
    """The timer of the wait that record `began` started has run out. That wait may be long over."""
    if state.phase == "waiting" and state.wait and state.since == began:
        return ev.Woken(review=state.wait.review)
    return None


def others_have_ended(
    state: JobState,
    has_ended: Callable[[str], bool],
    states_of: Callable[[list[str]], Iterable[JobState]],
) -> ev.Woken | None:
    """What wakes a job that waits for other jobs. The functions look those up, by their ids."""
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
    """Whether a job with these last events has ended. None if it takes its whole state to tell."""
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
    """A stage waits for all its children, but not for other shards once one has gone wrong."""
    outcomes = {child.ending and child.ending.outcome for child in children}
    gone_wrong = sharded and not outcomes <= {None, "succeeded"}
    return None in outcomes and not gone_wrong
