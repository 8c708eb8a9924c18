"""Which of Celery's tasks are jobs, and how those stand in Celery's words."""

import random
import time
from collections.abc import Mapping
from contextlib import suppress

from celery import states

from lazaretto.errors import Unavailable
from lazaretto.model.summary import Summary
from lazaretto.operations.client import Client

_MOST_LOGS = 100
_BELIEVE_PLAIN_SECONDS = 60
_CELERY_STATES = {
    "running": states.STARTED,
    "succeeded": states.SUCCESS,
    "failed": states.FAILURE,
    "cancelled": states.REVOKED,
}


def celery_state(job: Summary, shown: str) -> str:
    """What a monitor should show in place of `shown`, which Celery's events have led it to."""
    if job.state == "queued" and shown in (states.PENDING, states.RECEIVED):
        return shown
    return str(_CELERY_STATES.get(job.state, job.state.upper()))


class TaskLookup:
    """Asks Redis, and the store only for what Redis lacks. Any thread may use it.

    It learns which names are those of plain tasks, so that they cost the store next to nothing.
    """

    def __init__(self) -> None:
        self._job_names: set[str] = set()
        # For each other name, when a task of it was last found to have no log.
        self._plain_at: dict[str, float] = {}

    def jobs_among(self, client: Client, names: Mapping[str, str]) -> dict[str, Summary]:
        """`names` has the name of each task by its id. Where many need the store, some are read."""
        found = {job.id: job for job in client.channel.reader().in_redis([*names])}
        self._job_names.update(job.task for job in found.values())
        rest = [i for i, name in names.items() if i not in found and self._may_be_job(client, name)]
        rest = random.sample(rest, min(len(rest), _MOST_LOGS))
        with suppress(Unavailable):
            for log in client.catalog.views(rest):
                found[log.state.id] = client.catalog.summary(log.state)
                self._job_names.add(log.state.task)
            self._plain_at |= {names[i]: time.monotonic() for i in rest if i not in found}
        return found

    def _may_be_job(self, client: Client, name: str) -> bool:
        if name in self._job_names or client.definitions.get(name):
            return True
        at = self._plain_at.get(name)
        return at is None or time.monotonic() - at > _BELIEVE_PLAIN_SECONDS
