"""Why a job is not moving, in a sentence."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from lazaretto.dispatch.channel import Channel
from lazaretto.model.state import JobState
from lazaretto.model.summary import ENDINGS, Summary


def recorded_reason(state: JobState) -> str:
    """Why it waits, is paused, has failed or was cancelled, by its log."""
    if state.ending:
        return state.ending.why
    if state.pause:
        return state.pause.why or f"paused by {state.pause.who}"
    return state.wait.why if state.wait else ""


def reported_reason(state: JobState, channel: Channel) -> str:
    """What the workers say of a job that should be moving."""
    if state.name not in ("queued", "running") or not (fleet := channel.fleet()):
        return ""
    if state.phase == "queued":
        return fleet.obstacle(state.task, state.queue) or (
            "" if fleet.has_workers else "No worker is running."
        )
    if state.owner and state.owner.lease and not fleet.has_workers:
        return f"Its worker, {state.owner.worker}, does not respond, and no other is running."
    return fleet.overdue(state.id)


def limit_reason(job: Summary, channel: Channel) -> tuple[str, datetime | None]:
    """The limit that holds back a job which has kept its worker, and until when."""
    for limit, now in channel.limits_in_use():
        if any(u.job == job.id and u.in_line_until > now for u in limit.users.values()):
            if limit.pause:
                until = datetime.now(UTC) + timedelta(seconds=limit.paused_until - now)
                why = f'the limit "{limit.name}" is paused: {limit.pause_why}'
                return why, until if limit.paused_until > now else None
            bounds = [limit.rate, limit.concurrent and f"{limit.concurrent} at once"]
            return (
                f'the limit "{limit.name}" allows {" and ".join(map(str, filter(None, bounds)))}',
                None,
            )
    return "", None


def held_by(job: Summary) -> str:
    """What a person must see to before a shard or child can end, if anything."""
    if job.state in ENDINGS:
        return ""
    if job.stuck or job.state == "quarantined":
        return "in quarantine"
    return "paused" if job.state == "paused" else "under review" if job.in_review else ""


def held_children(children: list[Summary]) -> str:
    counts = Counter(filter(None, map(held_by, children)))
    return ", ".join(f"{n} {'is' if n == 1 else 'are'} {how}" for how, n in counts.items())


def next_attempt(state: JobState) -> tuple[str, datetime | None]:
    """The unit of a running job that is the first to be tried again, and when."""
    now = datetime.now(UTC)
    waiting = [
        (failed.due_at, str(failed.place))
        for failed in state.failed_places.values()
        if failed.due_at and failed.due_at > now and not failed.fate
    ]
    if state.name != "running" or not waiting:
        return "", None
    due_at, place = min(waiting)
    others = f", as do {len(waiting) - 1} more" if len(waiting) > 1 else ""
    return f"{place} waits to be tried again{others}", due_at
