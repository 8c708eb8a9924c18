"""Carrying out the requests that wait in the inbox."""

from lazaretto.model.events import Action, Refusal
from lazaretto.model.state import JobState
from lazaretto.model.triage import objection, reply
from lazaretto.storage.inbox import Inbox, InboxItem
from lazaretto.storage.log.writer import Log


def take_action(log: Log, action: Action) -> bool:
    """Append `action` if the job allows it. False if that has to wait for the job's owner."""
    log.update(lambda s: None if s.phase == "running" or objection(s, action) else action)
    return log.state.phase != "running" or objection(log.state, action) is not None


def carry_out_requests(log: Log, inbox: Inbox) -> list[InboxItem]:
    """Carry out this job's requests, and return those that have to wait for its owner.

    The caller settles the job afterwards, under a guard.
    """
    waiting = []
    for note in inbox.requests(log.state.id):
        assert note.request
        # An operator's has an id. Those of Celery and of a parent come in copies, and have none.
        if note.request.request:
            over = _reply_to(note, log, inbox)
        else:
            over = take_action(log, note.request.model_copy(update={"request": note.name}))
        if over:
            inbox.remove(note)
        elif not objection(log.state, note.request):
            waiting.append(note)
    return waiting


def _reply_to(note: InboxItem, log: Log, inbox: Inbox) -> bool:
    """Record that the request is done or refused. False if that has to wait for the owner."""
    request = note.request
    assert request

    def decide(state: JobState) -> Action | Refusal | None:
        event = reply(state, request, note.occasion)
        # Another supervisor may have carried it out, too long ago for the state to remember.
        return None if isinstance(event, Refusal) and not inbox.holds(note) else event

    log.update(decide)
    return log.state.phase != "running" or request.request in log.state.requests
