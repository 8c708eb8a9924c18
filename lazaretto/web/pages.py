"""The pages. Their buttons call the JSON routes."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote, urlencode

from lazaretto.evidence.masking import Masker
from lazaretto.formatting import records as log_text
from lazaretto.formatting import text
from lazaretto.model import summary
from lazaretto.model.events import Cause
from lazaretto.model.state import State
from lazaretto.model.summary import ENDINGS
from lazaretto.operations import jobs
from lazaretto.operations.reports import request_line
from lazaretto.quarantine import advice, queue
from lazaretto.quarantine.choosing import Choice
from lazaretto.web.api import chosen_state
from lazaretto.web.base import Handler
from lazaretto.web.timeline import timeline

PAGE = 50
_LINES_SHOWN = 300
_BADGES = {
    "running": "task-state-started",
    "succeeded": "text-bg-success",
    "failed": "text-bg-danger",
    "quarantined": "text-bg-warning",
}
_ASSETS = {path.name: path.read_bytes() for path in (Path(__file__).parent / "static").iterdir()}


class Page(Handler):
    """The base of every page."""

    def get_template_namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = super().get_template_namespace()
        return namespace | {
            "link": self.link,
            "entry_link": self.entry_link,
            "plain": lambda value: text.plain(str(value), lines=True),
            "masked": Masker().text,
            "as_text": text.as_text,
            "when": text.when,
            "advice": advice,
            "request_line": request_line,
            "badge": lambda state: _BADGES.get(state, "text-bg-secondary"),
            "refused": self.changes_refused(),
            "page_size": PAGE,
        }

    def link(self, *parts: str, **query: Any) -> str:
        prefix = (self.application.options.url_prefix or "").strip("/")
        path = "/".join(["", *filter(None, [prefix]), *(quote(part, safe="") for part in parts)])
        given = {name: value for name, value in query.items() if value}
        return f"{path}?{urlencode(given)}" if given else path

    def entry_link(self, entry: summary.QuarantineEntry) -> str:
        picking = {"stage": entry.stage, "unit": entry.unit, "token": entry.token}
        return self.link("quarantine", entry.job_id, **picking)

    def show_problem(self, text: str) -> None:
        self.render("lazaretto_problem.html", problem=text)


class QuarantineList(Page):
    """The quarantine."""

    async def get(self) -> None:
        where = self.filters()
        offset = self.number("offset") or 0

        def read(quarantine: queue.Quarantine, _: jobs.Jobs) -> dict[str, Any]:
            groups = quarantine.groups(**where)
            entries = quarantine.list(offset=offset, limit=PAGE, **where)
            return {"groups": groups, "entries": entries, "total": sum(g.count for g in groups)}

        found = await self.call(read)
        causes = get_args(Cause)
        self.render("lazaretto_queue.html", where=where, offset=offset, causes=causes, **found)


class QuarantineDetail(Page):
    """One entry, with its evidence and its actions."""

    async def get(self, job_id: str) -> None:
        choice = self.choice()

        def read(quarantine: queue.Quarantine, all_jobs: jobs.Jobs) -> dict[str, Any]:
            job = all_jobs.show(job_id)
            # Never another in place of one that has gone: the operator would take it for that.
            if not (meant := [each for each in job.quarantine if Choice(**choice).matches(each)]):
                return {"job": job}
            entry = quarantine.show(job.id, token=meant[0].token)
            lines = [*log_text.lines(all_jobs.log(job.id, skim=True), fold=True)][-_LINES_SHOWN:]
            return {"job": job, "entry": entry, "lines": lines}

        found = await self.call(read)
        if "entry" in found:
            self.render("lazaretto_entry.html", **found)
        elif found["job"].quarantine:
            self.render("lazaretto_entry_gone.html", **found)
        else:
            self.redirect(self.link("jobs", found["job"].id))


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
            lines = [*log_text.lines(records, fold=True)][-_LINES_SHOWN:]
            return {"job": job, "lines": lines, "picture": timeline(records, datetime.now(UTC))}

        name = "lazaretto_job_live.html" if self.text("live") else "lazaretto_job.html"
        self.render(name, **await self.call(read))


class ReviewList(Page):
    """The open reviews."""

    async def get(self) -> None:
        offset = self.number("offset") or 0
        found = await self.call_reviews(lambda r: r.list())
        shown = found[offset:][:PAGE]
        self.render(
            "lazaretto_reviews.html", reviews=shown, total=len(found), offset=offset, where={}
        )


class Asset(Handler):
    """Our script and our style sheet."""

    def get(self, name: str) -> None:
        self.set_header("Content-Type", "text/css" if name.endswith("css") else "text/javascript")
        self.finish(_ASSETS[name])
