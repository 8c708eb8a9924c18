"""The pages of jobs."""

from datetime import UTC, datetime
from typing import Any, get_args

from lazaretto.formatting import records as log_text
from lazaretto.model.state import State
from lazaretto.model.summary import ENDINGS
from lazaretto.operations import jobs
from lazaretto.quarantine import queue
from lazaretto.web.api.jobs import chosen_state
from lazaretto.web.pages.base import LINES_SHOWN, PAGE, Page
from lazaretto.web.timeline import timeline


class JobList(Page):
    """The list of jobs."""

    async def get(self) -> None:
        state = chosen_state(self)
        offset = self.number("offset") or 0
        rows = await self.call(lambda _, all_jobs: all_jobs.recent(state))
        self.render(
            "lazaretto_jobs.html",
            jobs=rows[offset:][:PAGE],
            total=len(rows),
            unfinished=[job.id for job in rows if job.state not in ENDINGS],
            offset=offset,
            where={"state": state},
            states=get_args(State),
        )


class JobDetail(Page):
    """One job, with its timeline."""

    async def get(self, job_id: str) -> None:
        def read(_: queue.Quarantine, all_jobs: jobs.Jobs) -> dict[str, Any]:
            job = all_jobs.show(job_id)
            records = [*all_jobs.log(job.id, skim=True)]
            lines = [*log_text.lines(records, fold=True)][-LINES_SHOWN:]
            return {"job": job, "lines": lines, "picture": timeline(records, datetime.now(UTC))}

        self.render("lazaretto_job.html", **await self.call(read))
