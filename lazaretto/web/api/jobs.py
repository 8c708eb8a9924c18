"""The JSON routes of jobs."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, get_args

from lazaretto.model.state import State
from lazaretto.web.api.base import Api, preview
from lazaretto.web.base import Handler, Problem


class SteerAll(Api):
    """POST a pause, resume or cancel of many jobs."""

    async def post(self, verb: Any) -> None:
        change = self.change()
        given = change.model_dump(include={"reason", "dry_run", "state"})
        if not (change.all or change.task or change.state or change.ids is not None):
            raise Problem(400, "Choose with task, state, ids or all.")

        def act(_: object, jobs: Any) -> Any:
            ids = change.ids
            if ids is None or change.preview or change.task:
                shown = set(ids or ())
                ids = jobs.select(verb, task=change.task, state=change.state)
                ids = [each for each in ids if change.ids is None or each in shown]
            if change.preview:
                return preview(verb, len(ids), ("job", "jobs"), {"ids": ids, "task": None})
            return jobs.steer(verb, ids, **given)

        self.send_json(await self.call(act))


def chosen_state(handler: Handler) -> Any:
    if (state := handler.text("state")) not in (None, *get_args(State)):
        raise Problem(400, f"state must be one of {', '.join(get_args(State))}.")
    return state


class JobList(Api):
    """GET the list of jobs."""

    async def get(self) -> None:
        state = chosen_state(self)
        offset = self.number("offset")
        limit = self.number("limit")
        self.send_json((await self.call(lambda _, jobs: jobs.recent(state)))[offset:][:limit])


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
