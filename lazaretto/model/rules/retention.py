"""Which old jobs may be deleted, and what must stay of them."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from lazaretto.model import events as ev
from lazaretto.model.state import JobState

# After this long, whoever left a notice of deletion is taken to have died.
_NOTICE_LASTS = timedelta(minutes=10)
# No call of `redo` takes so long from its first record to its markers.
_START_TAKES = timedelta(minutes=10)


def why_kept(state: JobState, *, governed_too: bool) -> str | None:
    """Why the job may not be deleted, however old it is."""
    if state.phase != "finished":
        return "unfinished"
    if state.parked:
        return "still listed in quarantine"
    return "governed" if state.governed and not governed_too else None


def is_being_deleted(notices: Iterable[datetime], now: datetime) -> bool:
    return any(now - at < _NOTICE_LASTS for at in notices)


def should_have_markers(redo: JobState, now: datetime) -> bool:
    return redo.updated_at is not None and now - redo.updated_at > _START_TAKES


def is_fence(event: ev.Event) -> bool:
    """Whether its slot is the next one of an owner who was taken for dead, and may yet wake."""
    match event:
        case ev.Requeued(lost=True) | ev.Damaged():
            return True
        case ev.Failure(cause="worker_lost" | "outcome_unknown"):
            return True
    return False
