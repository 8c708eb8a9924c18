"""Carrying out the pauses and cancellations that wait in the inbox."""

from lazaretto.model.events import Action
from lazaretto.model.triage import objection
from lazaretto.storage.inbox import Inbox, Note
from lazaretto.storage.log import Log


def take_action(log: Log, action: Action) -> bool:
    """Append `action` if the job allows it. False if that has to wait for the job's owner."""
    log.update(lambda s: None if s.phase == "running" or objection(s, action) else action)
    return log.state.phase != "running" or objection(log.state, action) is not None


def honour(log: Log, inbox: Inbox) -> list[Note]:
    """Carry out this job's requests, and return those that have to wait for its owner.

    The caller settles the job afterwards, under a guard.
    """
    waiting = []
    for note in inbox.requests(log.state.id):
        assert note.request
        if take_action(log, note.request.model_copy(update={"request": note.name})):
            inbox.remove(note)
        else:
            waiting.append(note)
    return waiting
