"""Flower's own views of tasks, with the true state of each job and a link to its page.

Events cannot say all that: Celery has none for a task that waits, only a worker may send one, and
those sent during an outage are lost. So Flower's record is put right whenever someone looks at it.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from celery import Celery, states
from flower.api import tasks as api
from flower.views import BaseHandler
from flower.views import tasks as views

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
    """Return the state to show in place of `shown`, which Celery's events have led to."""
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
        """Return the jobs among these tasks, given by id and name. Only some logs are read."""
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


_WAIT_FOR_FRESH = 2
_TIME_OF = {states.SUCCESS: "succeeded", states.FAILURE: "failed", states.REVOKED: "revoked"}
# Set on Flower's record of a task, and so forgotten with it.
_IS_JOB = "lazaretto_job"

_lookup = TaskLookup()
_threads = ThreadPoolExecutor(2, "lazaretto-tasks")

logger = logging.getLogger("lazaretto")


class _Corrected(BaseHandler):  # type: ignore[misc]
    """Corrects the tasks that a handler of Flower's is about to show."""

    def initialize(self, client: Callable[[Celery], Client]) -> None:
        self._client = client

    @property
    def _tasks(self) -> Any:
        """The records in Flower's cache, which can be read without changing their order."""
        return self.application.events.state.tasks.data

    async def prepare(self) -> None:
        super().prepare()
        if not self.current_user:
            return
        if self.path_args:
            await self._correct(self._open_to_doubt(self.path_args))
        else:
            await self._correct(task for task in self._tasks.values() if not task.ready)

    def _open_to_doubt(self, task_ids: Iterable[str]) -> Iterable[Any]:
        tasks = filter(None, map(self._tasks.get, task_ids))
        return (task for task in tasks if not (task.ready and hasattr(task, _IS_JOB)))

    async def _correct(self, tasks: Iterable[Any]) -> None:
        """Correct these tasks. Until slow servers have answered, Flower's own word stands."""
        if not (names := {task.uuid: task.name or "" for task in tasks}):
            return
        work = _threads.submit(lambda: _lookup.jobs_among(self._client(self.capp), names))
        reading = asyncio.wrap_future(work)
        reading.add_done_callback(self._take)
        await asyncio.wait([reading], timeout=_WAIT_FOR_FRESH)
        work.cancel()  # only if it has not begun, so that none pile up behind one that hangs

    def _take(self, reading: "asyncio.Future[dict[str, Summary]]") -> None:
        if reading.cancelled():
            return
        if error := reading.exception():
            logger.warning("The states of jobs on Flower's own pages may be stale. %s", error)
            return
        for job in reading.result().values():
            if task := self._tasks.get(job.id):
                setattr(task, _IS_JOB, True)
                self._set_state(task, job)

    def _set_state(self, task: Any, job: Summary) -> None:
        # An ending may have come since the job was read.
        if task.ready or (state := celery_state(job, task.state)) == task.state:
            return
        task.state = state
        if state in _TIME_OF and job.updated_at:
            setattr(task, _TIME_OF[state], job.updated_at.timestamp())
        self.application.events.state.search_engine.upsert(task)

    def job_link(self, task_id: str) -> str | None:
        if not hasattr(self._tasks.get(task_id), _IS_JOB):
            return None
        prefix = f"/{(self.application.options.url_prefix or '').strip('/')}".rstrip("/")
        return f"{prefix}/jobs/{quote(task_id, safe='')}"


class TaskPage(_Corrected, views.TaskView):  # type: ignore[misc]
    """One task. Its template asks for `job_link`."""


class TaskRows(_Corrected, views.TasksDataTable):  # type: ignore[misc]
    """A page of the Tasks list. The row of a job gains `lazaretto_link`."""

    _table: dict[str, Any] | None = None

    async def get(self) -> None:
        super().get()
        if not self._table:  # It was sent to log in.
            return
        rows = self._table["data"]
        tasks = self._open_to_doubt(row["uuid"] for row in rows)
        await self._correct(task for task in tasks if task.ready)
        for row in rows:
            row["lazaretto_link"] = self.job_link(row["uuid"])
        super().write(self._table)

    def write(self, chunk: Any) -> None:
        if isinstance(chunk, dict):
            self._table = chunk
        else:
            super().write(chunk)


class TaskList(_Corrected, api.ListTasks):  # type: ignore[misc]
    """`/api/tasks`"""


class TaskInfo(_Corrected, api.TaskInfo):  # type: ignore[misc]
    """`/api/task/info/ID`"""


ROUTES = {
    "task": ("/task/(.+)", TaskPage),
    "task-rows": ("/tasks/datatable", TaskRows),
    "api-tasks": ("/api/tasks", TaskList),
    "api-task": ("/api/task/info/(.*)", TaskInfo),
}
