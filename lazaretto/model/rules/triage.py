"""Which of an operator's actions a job's state allows."""

from lazaretto.model.events import Action, Place, Refusal
from lazaretto.model.rules.plain_tasks import task_objection
from lazaretto.model.state import JobState


def occasion(state: JobState, action: Action) -> int:
    """The record that `action` responds to: a failure or a question. 0 for the job as a whole."""
    if action.action == "answer":
        return state.review.asked if state.review else 0
    last = (seq for place in action.places for seq in state.failures_at(place).failures[-1:])
    return max(last, default=0)


def stale_objection(state: JobState, action: Action, seen: int) -> str | None:
    """As `objection`, for an operator who has responded to the record `seen`."""
    if (why_not := objection(state, action)) or not seen or seen == occasion(state, action):
        return why_not
    if action.action == "answer":
        return f"Job {state.id} has had another answer since, and asks again."
    return f"Job {state.id} was released by someone else, and is parked again."


def reply(state: JobState, request: Action, seen: int) -> Action | Refusal | None:
    """The record for a request. None while the job runs, and if it has had one."""
    if state.phase == "running" or request.request in state.requests:
        return None
    if not (why_not := stale_objection(state, request, seen)):
        return request
    told = {name: getattr(request, name) for name in ("request", "action", "who", "why", "place")}
    return Refusal(**told, detail=why_not)


def objection(state: JobState, action: Action) -> str | None:
    """Why `action` cannot be taken now, or None if it can."""
    job = f"Job {state.id}"
    if action.request and action.request in state.requests:
        return f"{job} has had this request already."
    if state.task_id:
        return task_objection(state, action)
    if action.action == "answer":
        review = state.open_review
        stage = action.place and action.place.stage
        if review and review.stage == stage:
            return None
        if state.review and state.review.timed_out:
            return f"{job} has stopped waiting: the time for its review is up."
        return f"{job} is {state.name}, and waits for no such review.{state.who_acted_last}"
    if action.place:
        objections = (_objection_at(state, action, place) for place in action.places)
        return next(filter(None, objections), None)
    if action.more_units and not (state.finished_pilot and state.finished_pilot.units):
        return f"{job} is not paused after a pilot, so it cannot have a further one."
    is_on_its_way = state.phase == "queued" or (state.phase == "waiting" and state.waits_until)
    if action.action == "resume" and action.queue and is_on_its_way:
        return None  # It is moved, even if all that is left is to deliver its ending.
    if state.ending and (state.phase, action.action) != ("quarantined", "cancel"):
        return f"{job} has already {state.ending.outcome.replace('cancelled', 'been cancelled')}."
    # A job whose children are given a budget gets it too, and goes on waiting for them.
    is_for_children = action.budget and state.wait and state.wait.children
    if is_for_children and (state.phase, state.wait) == ("waiting", action.wait):
        return None
    if action.action == "resume" and state.phase != "paused":
        hint = " Retry it in the quarantine." if state.phase == "quarantined" else ""
        return f"{job} is {state.name}, not paused.{hint}"
    if action.action == "pause" and state.phase in ("paused", "quarantined"):
        return f"{job} is {state.name} already."
    return None


def _objection_at(state: JobState, action: Action, place: Place) -> str | None:
    job = f"Job {state.id}"
    failed = state.failures_at(place)
    verb = action.action
    stage = state.stages.get(place.stage or "")
    if verb == "restart" and stage and stage.sharded and not (stage.sealed or state.ending):
        return None  # for what one of its shards has parked
    if not failed.parked_at:
        return f"{job} is {state.name}, and was released already ({state.last_action})."
    if not state.task:
        return f"{job} has lost its first record, and so its arguments. Cancel it."
    if verb == "dismiss":
        skipped = failed.fate == "skip"
        why_not = f"{job} still needs {place}. Only a skipped unit can be dismissed."
        return None if skipped else why_not
    if failed.fate == "skip" and (verb == "skip" or state.ending or (stage and stage.sealed)):
        return f"{job} has gone on without {place}, so that can only be dismissed."
    if verb == "accept" and place.part == "keys":
        return (
            f"{job} cannot go on past this change: items would be lost or come twice. Undo the "
            "change and retry, or restart the stage."
        )
    is_changed = failed.cause == "source_changed" and place.part in ("source", "function")
    if verb == "accept" and failed.cause == "source_changed" and not is_changed:
        return f"{job} is parked at {place}, with nothing to accept. Do as its entry says."
    if verb == "accept" and not is_changed:
        return f"{job} is parked at {place}, and not for a source that changed."
    if verb == "accept" and place.part == "source" and not stage:
        return f"{job} has finished nothing of that source. Use retry or restart."
    if verb == "restart" and place.part not in ("unit", "source", "keys", "function", "setup"):
        return f"{job} is parked at {place}, and not in a stage that could be restarted."
    if verb in ("skip", "patch", "supply") and place.part != "unit":
        way_out = "accept or restart" if is_changed else "cancel the job"
        way_out = "restart" if place.part == "keys" else way_out
        return (
            f"{job} is parked at {place}, which is not a unit, so there is nothing to {verb}. "
            f"Fix the cause and retry, or {way_out}."
        )
    return None
