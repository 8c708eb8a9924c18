"""Flower's own views of tasks, with the true state of each job and a link to its page.

Events cannot say all that: Celery has none for a task that waits, only a worker may send one, and
those sent during an outage are lost. So Flower's record is put right whenever someone looks at it.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

from celery import Celery, states
from flower.api import tasks as api
from flower.views import BaseHandler
from flower.views import tasks as views

from lazaretto.model.summary import Summary
from lazaretto.operations.client import Client
from lazaretto.operations.task_lookup import TaskLookup, celery_state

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
        """Not the cache itself, whose order a look would change."""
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
        """If the servers are slow or away, Flower's own word stands until they have answered."""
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
