"""Storing a job that was sent by name, some time after a worker has received it."""

import logging

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.errors import LazarettoError, Unavailable
from lazaretto.model.events import Created
from lazaretto.storage.cache.client import LONGEST_REST
from lazaretto.storage.cache.unstored import UNSTORED, UnstoredJobs
from lazaretto.tasks.definition import Definitions

logger = logging.getLogger("lazaretto")


def adopt(dispatcher: Dispatcher, created: Created, by: str) -> None:
    """Needs only the store: a supervisor finds the reminder, and sends the message again."""
    definition = Definitions(dispatcher.app).get(created.task)
    try:
        log = dispatcher.catalog.create(created, by, definition.version if definition else None)
    except Unavailable:
        raise
    except LazarettoError as error:
        logger.warning("Job %s was sent by name, and cannot be stored. %s", created.id, error)
        return
    if log.state.seq == 1:
        dispatcher.catalog.inbox.leave(created.id)


def adopt_for_others(dispatcher: Dispatcher, by: str) -> None:
    """The part of a supervisor that stands in for workers which have lost the store."""
    if dispatcher.cache.turn(UNSTORED, 3 * LONGEST_REST):
        jobs = UnstoredJobs(dispatcher.cache)
        for created in jobs.all():
            adopt(dispatcher, created, by)
            jobs.remove(created.id)
