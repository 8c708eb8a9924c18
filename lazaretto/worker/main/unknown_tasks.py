"""A message for a job that this worker's code does not have, as in a rolling deploy."""

import logging
from typing import Any

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.headers import DISPATCH_HEADER
from lazaretto.errors import Unavailable
from lazaretto.worker.main.message_tracker import MessageTracker

# Or the message would come straight back here.
_HOLD_SECONDS = 1

logger = logging.getLogger("lazaretto")


def pass_on(dispatcher: Dispatcher, tracker: MessageTracker, consumer: Any, message: Any) -> bool:
    """Leave a job for another worker, where Celery would fail it. False if it is no job."""
    headers = message.headers or {}
    task = headers.get("task")
    job_id = headers.get("id")
    if not (isinstance(task, str) and isinstance(job_id, str)):
        return False
    if isinstance(headers.get(DISPATCH_HEADER), int):
        # The store has it, so supervisors send it again. In the queue it would hold up the rest.
        tracker.folder.report_unknown(job_id)
        message.ack_log_error(logger, consumer.connection_errors)
    elif _is_known_elsewhere(dispatcher, task, message):
        consumer.timer.call_after(_HOLD_SECONDS, tracker.intake.way_back(message))
    else:
        return False
    logger.warning("Job %r is left for another worker: this one has no task %r.", job_id, task)
    return True


def _is_known_elsewhere(dispatcher: Dispatcher, task: str, message: Any) -> bool:
    """For a message that was sent by name, and so may be for a plain task."""
    try:
        fleet = dispatcher.statuses.fleet()
    except Unavailable:
        return False
    # The key names the queue, unless the app has exchanges of its own.
    queue = (message.delivery_info or {}).get("routing_key")
    return fleet.is_known(task, queue if queue and fleet.may_serve(queue) else None)
