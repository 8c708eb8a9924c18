"""Carrying out the requests that wait in the inbox."""

from lazaretto.model import rules
from lazaretto.model.events import Action, Refusal
from lazaretto.model.state import JobState
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import Inbox, InboxItem
from lazaretto.storage.log.writer import Log

REVOKE = Action(action="cancel", who="Celery", why="the task was revoked")


def take_action(log: Log, action: Action) -> bool:
    """Append `action` if the job allows it. False if that has to wait for the job's worker."""
    log.update(lambda s: None if s.phase == "running" or rules.objection(s, action) else action)
    return log.state.phase != "running" or rules.objection(log.state, action) is not None


def carry_out_requests(
    log: Log, inbox: Inbox, items: list[InboxItem] | None = None
) -> list[InboxItem]:
    """Carry out this job's requests, and return those that have to wait for its worker.

    The caller may have read them already, as `items`. It syncs the job afterwards, under a guard.
    """
    waiting = []
    items = inbox.requests(log.state.id) if items is None else items
    # In the order in which they were made, as a resume after a pause.
    for item in sorted(items, key=lambda item: (item.request and item.request.request) or ""):
        assert item.request
        if item.request.action == "pause":
            _pass_pause_on(log, inbox, item.request)
        # An operator's has an id. Those of Celery and of a parent come in copies, and have none.
        if item.request.request:
            over = _reply_to(item, log, inbox)
        else:
            over = take_action(log, item.request.model_copy(update={"request": item.name}))
        if over:
            inbox.remove(item)
        elif not rules.objection(log.state, item.request):
            waiting.append(item)
    return waiting


def _reply_to(item: InboxItem, log: Log, inbox: Inbox) -> bool:
    """Record that the request is done or refused. False if that has to wait for the worker."""
    request = item.request
    assert request

    def decide(state: JobState) -> Action | Refusal | None:
        event = rules.reply(state, request, item.occasion)
        # Another supervisor may have carried it out, too long ago for the state to remember.
        return None if isinstance(event, Refusal) and not inbox.holds(item) else event

    log.update(decide)
    return log.state.phase != "running" or request.request in log.state.requests


def _pass_pause_on(log: Log, inbox: Inbox, pause: Action) -> None:
    """Ask the same of the children that a job has started since it was asked to pause."""
    job = log.state
    if job.phase == "running" or rules.objection(job, pause):
        return
    request = Action(action="pause", who=pause.who, why=pause.why)
    for child in Catalog(log.reader.store).views(job.open_children):
        # The operator has reached those that were there, and one of them may have been resumed.
        if not (child.state.last_action or rules.objection(child.state, request)):
            inbox.leave(child.state.id, request)
