"""Decides about the log of a plain task: one that is no job, and that `quarantine_tasks` watches.

Celery runs such a task. Its log only counts its crashes, keeps its message, and says who has that.
"""

from datetime import datetime

from lazaretto.model import events as ev
from lazaretto.model.events import fingerprint
from lazaretto.model.state import JobState

TASK = ev.Place(part="task")
# A task that would be delivered for ever is held after this many runs.
MOST_RUNS = 3
# Crashes are forgotten if their message has not come back after this long.
REDELIVERY_SECONDS = 7 * 86400
# Whoever has begun to send a message has finished by then, or is dead.
_SENDING_SECONDS = 60
_MAY_BE_SENT = (
    "Whoever was sending it again stopped before that was recorded, so it may or may not have been "
    "sent. Find out, then retry or dismiss it."
)


def task_failure(
    task: str, cause: ev.Cause, evidence: ev.Evidence, *, run: str = "", told: ev.Told = "nobody"
) -> ev.Failure:
    """Return the record that puts a task in quarantine."""
    found = fingerprint(task, TASK, cause, evidence)
    return ev.Failure(
        place=TASK,
        cause=cause,
        evidence=evidence,
        fingerprint=found,
        verdict="park",
        run=run,
        told=told,
    )


def counted_crash(state: JobState, failure: ev.Failure) -> ev.Failure:
    """Return the record for a crash after which the message would be delivered again."""
    failure = failure.model_copy(update={"retries": 0})
    if state.failures_at(TASK).attempts + 1 >= MOST_RUNS:
        return failure
    why = "the broker is to deliver it again"
    wait = ev.Wait(why=why, seconds=REDELIVERY_SECONDS, message="awaited")
    return failure.model_copy(update={"verdict": "retry", "wait": wait})


def has_had_its_runs(state: JobState) -> bool:
    """Return whether a copy of a task's message is to be dropped, since the quarantine has it."""
    return state.is_held and state.failures_at(TASK).attempts >= MOST_RUNS


def is_last_run(state: JobState) -> bool:
    """Return whether a task has lost workers, and one more would put it in quarantine."""
    failed = state.failures_at(TASK)
    return failed.cause == "worker_lost" and failed.attempts + 1 >= MOST_RUNS and not failed.fate


def ran_after_all(state: JobState, run: str, at: datetime, loss: str = "") -> ev.Ended | None:
    """Return the record for a run that has ended `at`, though its task had crashed or was lost.

    With `loss`, the run may have ended in a crash that is yet to be counted. It then takes back
    only its own loss, which would have been recorded under that token.
    """
    if loss and loss not in state.requests:
        return None
    if run in state.requests or (state.updated_at and state.updated_at > at):
        return None
    if state.is_held or (state.wait and state.wait.message == "awaited"):
        return ev.Ended(outcome="released", why="It has since run, and not crashed.")
    return None


def begin_sending() -> ev.Waiting:
    """Return the record whose writer alone may hand a released task to Celery."""
    wait = ev.Wait(why="it is being handed to Celery", seconds=_SENDING_SECONDS, message="sent")
    return ev.Waiting(wait=wait)


def handed_over(state: JobState) -> ev.Ended:
    """Return the record that follows once Celery has what an operator has decided."""
    if state.ending:
        return ev.Ended(outcome=state.ending.outcome, why=state.ending.why)
    return ev.Ended(outcome="released", why="Its message has been sent again.")


def task_wait_is_over(state: JobState) -> ev.Event:
    """Return the record that ends a task's wait. Its message is never sent twice unasked."""
    assert state.wait
    if state.wait.message == "awaited":
        return ev.Ended(outcome="released", why="Its message has not come back to a worker.")
    if state.wait.message != "sent":
        return ev.Woken()
    if state.ending:
        return handed_over(state)
    evidence = ev.Evidence(detail=_MAY_BE_SENT)
    return task_failure(state.task, "outcome_unknown", evidence, told=state.told)


def task_objection(state: JobState, action: ev.Action) -> str | None:
    """Return why an operator's action cannot be taken on a task, or None if it can."""
    task = f"Task {state.task_id}"
    is_on_its_way = not state.ending and (
        state.phase == "queued" or (state.wait and not state.wait.message)
    )
    if is_on_its_way and (
        action.action == "cancel" or (action.action == "resume" and action.queue)
    ):
        return None
    if action.action not in ("retry", "patch", "dismiss", "cancel"):
        return f"{task} is a plain task, and no job. In quarantine, retry, patch or dismiss it."
    if state.phase != "quarantined":
        return f"{task} is not in quarantine.{state.who_acted_last}"
    return None
