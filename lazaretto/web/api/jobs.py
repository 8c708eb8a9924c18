"""The JSON routes of jobs."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, get_args

from lazaretto.model.search import Search
from lazaretto.model.state import State
from lazaretto.operations.client import Client
from lazaretto.storage.cache.job_list import MOST_JOBS
from lazaretto.web.api.base import Api, Change, preview
from lazaretto.web.base import Handler, Problem


class SteerAll(Api):
    """POST a pause, resume or cancel of many jobs."""

    async def post(self, verb: Any) -> None:
        change = self.change()
        given = change.model_dump(include={"reason", "dry_run", "state"})
        if not (change.all or change.task or change.state or change.ids is not None):
            raise Problem(400, "Choose the jobs with task, state, ids or all.")

        def act(client: Client) -> Any:
            ids = _jobs_meant(client, verb, change)
            if change.preview:
                return preview(verb, len(ids), ("job", "jobs"), {"ids": ids, "task": None})
            return client.jobs.steer(verb, ids, **given)

        self.send_json(await self.with_client(act))


def _jobs_meant(client: Client, verb: Any, change: Change) -> list[str]:
    if change.ids is not None and not (change.preview or change.task):
        return change.ids
    ids = client.jobs.select(verb, task=change.task, state=change.state)
    if change.ids is not None:
        shown = set(change.ids)
    elif search := Search(change.search, change.task_part):
        shown = {job.id for job in client.finder.find(search).jobs}
    else:
        return ids
    return [each for each in ids if each in shown]


def chosen_search(handler: Handler) -> Search:
    state: Any = handler.text("state")
    if state not in (None, *get_args(State)):
        raise Problem(400, f"state must be one of {', '.join(get_args(State))}.")
    return Search(handler.text("search") or "", handler.text("task") or "", state)


class JobList(Api):
    """GET the list of jobs."""

    async def get(self) -> None:
        limit = self.number("limit")
        page = (
            chosen_search(self),
            self.number("offset") or 0,
            MOST_JOBS if limit is None else limit,
        )
        jobs = await self.with_client(lambda client: client.finder.find(*page).jobs)
        self.send_json([job.model_copy(update={"result": None}) for job in jobs])


class JobDetail(Api):
    """GET one job."""

    async def get(self, job_id: str) -> None:
        self.send_json(await self.call(lambda _, jobs: jobs.show(job_id)))


class JobLog(Api):
    """GET a job's records."""

    async def get(self, job_id: str) -> None:
        after = self.number("after") or 0
        limit = self.number("limit") or 1000
        self.send_json(
            await self.call(lambda _, j: _whole_records(j.log(job_id, after=after), limit))
        )


class Steer(Api):
    """POST a pause, resume or cancel of one job."""

    async def post(self, job_id: str, verb: str) -> None:
        given = self.change().model_dump(include={"reason", "dry_run"})
        self.send_json(await self.call(lambda _, jobs: getattr(jobs, verb)(job_id, **given)))


def _whole_records(lines: Iterator[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """A page ends between two records, since the next one is asked for by a record's number."""
    records = islice(groupby(lines, lambda line: line["seq"]), limit)
    return [line for _, record in records for line in record]
