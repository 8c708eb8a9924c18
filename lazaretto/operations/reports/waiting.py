"""Why a job is not moving, in a sentence."""

import shlex
from collections import Counter
from collections.abc import Container
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from lazaretto.dispatch.channel import Channel
from lazaretto.model.limits import LimitState
from lazaretto.model.state import JobState
from lazaretto.model.summary import ENDINGS, Summary

_QUEUED = "It waits for a free worker."


class Reason(NamedTuple):
    """Why a job is not moving. `why` is empty if nothing holds it.

    Attributes:
        until: when the wait ends, if that is known.
        limit_command: the arguments of the command that changes the limit which holds it back.
    """

    why: str = ""
    until: datetime | None = None
    limit_command: str = ""


def recorded_reason(state: JobState) -> Reason:
    """Say why a job waits, is paused, has failed or was cancelled, as its log has it."""
    wait = state.wait
    if state.ending:
        return Reason(state.ending.why)
    if state.pause:
        return Reason(state.pause.why or f"paused by {state.pause.who}", state.waits_until)
    if not wait:
        return Reason()
    # Only a rate or a pause makes a job free its worker, and no setting ends a pause.
    is_for_rate = wait.limit and wait.why.startswith(f'the limit "{wait.limit}" allows')
    command = _limit_command(wait.limit, "--rate RATE") if wait.limit and is_for_rate else ""
    return Reason(wait.why, state.waits_until, command)


def reported_reason(state: JobState, channel: Channel) -> Reason:
    """Say what the workers tell of a job that is queued or running."""
    if state.name not in ("queued", "running"):
        return Reason()
    if not (fleet := channel.fleet()):
        return Reason(_QUEUED if state.name == "queued" else "")
    if state.name == "queued":
        usual = _QUEUED if fleet.has_workers else "No worker is running."
        return Reason(fleet.obstacle(state.task, state.queue) or usual)
    if state.owner and state.owner.lease and not fleet.has_workers:
        worker = state.owner.worker
        return Reason(f"Its worker, {worker}, does not respond, and no other is running.")
    return Reason(fleet.overdue(state.id))


def limit_reason(job_ids: Container[str], channel: Channel) -> Reason:
    """Say which limit one of these jobs is in line for, while it keeps its worker."""
    for limit, now in channel.limits_in_use():
        if any(user.job in job_ids and user.in_line_until > now for user in limit.users.values()):
            return _described(limit, now)
    return Reason()


def _described(limit: LimitState, now: float) -> Reason:
    if limit.pause:
        left = limit.paused_until - now
        until = datetime.now(UTC) + timedelta(seconds=left) if left > 0 else None
        return Reason(f'the limit "{limit.name}" is paused: {limit.pause_why}', until)
    bounds = {"--rate RATE": limit.rate} if limit.rate else {}
    if limit.concurrent:
        bounds["--concurrent N"] = f"{limit.concurrent} at once"
    why = f'the limit "{limit.name}" allows {" and ".join(bounds.values())}'
    return Reason(why, None, _limit_command(limit.name, " ".join(bounds)))


def _limit_command(name: str, flags: str) -> str:
    if name.startswith("-"):
        return f"limits set {flags} -- {shlex.quote(name)}"
    return f"limits set {shlex.quote(name)} {flags}"


def held_by(job: Summary) -> str:
    """Say what a person must see to before a shard or child can end, if anything."""
    if job.state in ENDINGS:
        return ""
    if job.stuck or job.state == "quarantined":
        return "in quarantine"
    return "paused" if job.state == "paused" else "under review" if job.in_review else ""


def held_children(children: list[Summary]) -> str:
    """Say how many shards or children wait for a person, or else if all wait for a worker."""
    counts = Counter(filter(None, map(held_by, children)))
    if not counts and {job.state for job in children} - {*ENDINGS} == {"queued"}:
        counts["waiting for a free worker"] = sum(job.state == "queued" for job in children)
    return ", ".join(f"{n} {'is' if n == 1 else 'are'} {how}" for how, n in counts.items())


def next_attempt(state: JobState) -> Reason:
    """Say which unit of a running job is the first to be tried again, and when."""
    now = datetime.now(UTC)
    waiting = [
        (failed.due_at, str(failed.place))
        for failed in state.failed_places.values()
        if failed.due_at and failed.due_at > now and not failed.fate
    ]
    if state.name != "running" or not waiting:
        return Reason()
    due_at, place = min(waiting)
    others = f", as do {len(waiting) - 1} more" if len(waiting) > 1 else ""
    return Reason(f"{place} waits to be tried again{others}", due_at)
