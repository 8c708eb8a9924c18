"""Cancelling the shards and children of a job that has ended, with nothing but the store."""

from lazaretto.model.events import Action
from lazaretto.model.state import JobState
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.catalog import Catalog, cancel_by_parent
from lazaretto.storage.log.writer import Log


def cancel_descendants(catalog: Catalog, job: JobState) -> None:
    """Record that for those which are at rest, and ask it of those that run. Safe to repeat.

    Each is left an item in the inbox, so that a supervisor tells Redis and Celery.
    """
    action = cancel_by_parent(job.id)

    def cancel(child: Log) -> JobState:
        return _cancel(catalog, child.state, action)

    children = catalog.views(job.open_children if job.ending else [])
    for child in [*overlapped(catalog.store, cancel, children)]:
        cancel_descendants(catalog, child)


def _cancel(catalog: Catalog, child: JobState, action: Action) -> JobState:
    if child.phase != "running" and not child.ending:
        catalog.inbox.leave(child.id)
        log = Log(catalog.store, child.id, action.who).load()
        log.update(lambda state: None if state.phase == "running" or state.ending else action)
        child = log.state
        catalog.update_markers(child)
    if not child.ending and action not in (e.request for e in catalog.inbox.requests(child.id)):
        catalog.inbox.leave(child.id, action)
    return child
