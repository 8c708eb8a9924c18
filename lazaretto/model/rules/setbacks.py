"""Which failures a run gets over where it stands, and when many of them are an outage."""

from lazaretto import errors
from lazaretto.model import events as ev
from lazaretto.model.limits import Delay
from lazaretto.model.parts import PlaceFailures, Streak
from lazaretto.model.rules.attempts import IN_GOOD_ORDER, LONGEST_BACKOFF, ONE_AT_A_TIME
from lazaretto.model.state import JobState

# A run that has nothing to do for longer than this frees its worker.
LONGEST_IDLE = 4.0
# How many units must fail alike to be an outage: as many as run at once, within these bounds.
_FEWEST_SIGNS = 5
_MOST_SIGNS = 20

Setback = ev.Failure | ev.Waiting | ev.Halved


def in_place(verdict: ev.Event, *, has_copy: bool, is_batch: bool) -> Setback | None:
    """What the owner records of a call that has raised, or None if that must end the run.

    `verdict` is the record that would end it. With `has_copy`, the items can be given again as
    the source gave them.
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
    """For a run that can start nothing for longer than `LONGEST_IDLE`."""
    seconds = delay.seconds
    if delay.limit:  # back in line before its turn, and in time to find that the limit has changed
        seconds = min(seconds - 1, LONGEST_BACKOFF)
    wait = ev.Wait(why=delay.why, seconds=round(seconds, 3), limit=delay.limit)
    return ev.Waiting(wait=wait, stage=place.stage)


def may_be_outage(error: BaseException) -> bool:
    """Not if the unit has said that the fault is its own, or it lies in the unit's output."""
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


def outages(state: JobState, concurrency: int) -> dict[str, Streak]:
    """The streaks that are so long that the fault may not be the units' own."""
    enough = min(max(concurrency, _FEWEST_SIGNS), _MOST_SIGNS)
    return {like: streak for like, streak in state.streaks.items() if streak.signs >= enough}


def second_tries(state: JobState, concurrency: int) -> list[ev.SecondTry]:
    """For a run that has had a success: the units that an outage may have poisoned."""
    names = {name for streak in outages(state, concurrency).values() for name in streak.units}
    found = filter(None, map(state.failed_places.get, sorted(names)))
    return [
        ev.SecondTry(place=failed.place)
        for failed in found
        if failed.fate in ("skip", "defer")
        and not failed.second_try
        and not state.supplies_step(failed.place)
    ]


def may_run_beside_others(failed: PlaceFailures) -> bool:
    """Not after a crash, which could not be blamed exactly, nor under an operator's order."""
    return not failed.order and (failed.fate is not None or failed.cause in IN_GOOD_ORDER)
