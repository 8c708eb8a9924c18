"""Which of an operator's actions a job's state allows."""

from lazaretto.model.events import Action
from lazaretto.model.state import JobState


def objection(state: JobState, action: Action) -> str | None:
    """Why `action` cannot be taken now, or None if it can."""
    job = f"Job {state.id}"
    if action.request and action.request in state.requests:
        return f"{job} has had this request already."
    if action.place:
        if not state.trouble(action.place).parked_at:
            return f"{job} is {state.name}, and released already ({state.last_action})."
        if not state.task:
            return f"{job} has lost its first record, and so its arguments. Cancel it."
        if action.action != "retry" and action.place.part != "unit":
            return (
                f"{job} is parked at {action.place}, which is not a unit, so there is nothing to "
                f"{action.action}. Fix the cause and retry, or cancel the job."
            )
        return None
    if state.ending:
        return f"{job} has already {state.ending.outcome.replace('cancelled', 'been cancelled')}."
    if action.action == "resume" and state.phase != "paused":
        hint = " Use `lazaretto quarantine retry`." if state.phase == "quarantined" else ""
        return f"{job} is {state.name}, not paused.{hint}"
    if action.action == "pause" and state.phase in ("paused", "quarantined"):
        return f"{job} is {state.name} already."
    return None
