"""The pages of the quarantine."""

from typing import Any, get_args

from lazaretto.formatting import records as log_text
from lazaretto.model.events import Cause
from lazaretto.operations import jobs
from lazaretto.quarantine import queue
from lazaretto.quarantine.choosing import Choice
from lazaretto.web.pages.base import LINES_SHOWN, PAGE, Page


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
            lines = [*log_text.lines(all_jobs.log(job.id, skim=True), fold=True)][-LINES_SHOWN:]
            return {"job": job, "entry": entry, "lines": lines}

        found = await self.call(read)
        if "entry" in found:
            self.render("lazaretto_entry.html", **found)
        elif found["job"].quarantine:
            self.render("lazaretto_entry_gone.html", **found)
        else:
            self.redirect(self.link("jobs", found["job"].id))
