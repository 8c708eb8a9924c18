"""The pages of the quarantine."""

from datetime import datetime
from typing import Any, get_args

from pydantic import AwareDatetime, TypeAdapter, ValidationError

from lazaretto.errors import Refused
from lazaretto.formatting import records as log_text
from lazaretto.model.events import Cause
from lazaretto.model.summary import QuarantineEntry
from lazaretto.operations.client import Client
from lazaretto.operations.reports.job import JobView
from lazaretto.operations.reports.models import JobReport
from lazaretto.quarantine.reports import next_commands
from lazaretto.quarantine.selection import EntryList, Selection
from lazaretto.quarantine.triage import NotedFailure, Triage, Walk, past_entries
from lazaretto.web.base import FILTERS, Problem
from lazaretto.web.pages.base import LINES_SHOWN, PAGE, Page, command_for, is_redone

_GROUPS_SHOWN = 200


class QuarantineList(Page):
    """The entries in quarantine, by failure and by age."""

    has_actions = True
    selects = "entries"

    async def get(self) -> None:
        typed = {name: (self.text(name) or "").strip() for name in (*FILTERS, "job")}
        typed["fingerprint"] = typed["fingerprint"].lower()
        # An exact id comes from a link, and may have spaces of its own.
        typed["job_id"] = self.text("job_id") or ""
        where: dict[str, Any] = {name: text for name, text in typed.items() if text}
        offset = self.number("offset") or 0

        def read(client: Client) -> dict[str, Any]:
            triage = Triage(client.catalog)
            listing = EntryList(client.channel, Selection(loose=True, **where))
            groups = listing.groups()
            total = sum(group.count for group in groups)
            first = _within(offset, total)
            entries = listing.page(first, PAGE)
            flags = triage.flags([*groups[:_GROUPS_SHOWN], *entries])
            return {
                "groups": listing.reports(groups[:_GROUPS_SHOWN]),
                "group_count": len(groups),
                "entries": entries,
                "total": total,
                "offset": first,
                "flags": flags,
                "pending": {} if flags.problem else triage.pending(entries),
            }

        found = await self.with_client(read)
        self.render("lazaretto_queue.html", where=where, causes=get_args(Cause), **found)


def _within(offset: int, total: int) -> int:
    """Return `offset`, or the last page's if the entries from there have all been released."""
    return offset if offset < total else max(0, total - 1) // PAGE * PAGE


class QuarantineDetail(Page):
    """One entry, with its evidence and its actions.

    With `next`, it leads on to the entry after the one at `stage` and `unit`.
    """

    has_actions = True
    selects = "entries"

    async def get(self, job_id: str) -> None:
        # A token says all, and the unit's number may have shifted since the link was made.
        token = self.text("token")
        choice = Selection(token=token) if token else Selection(**self.choice())
        begun = self._begun()
        offset = self.number("offset")
        if self.text("next") and begun:
            self.redirect(await self.with_client(lambda client: self._next(client, job_id, begun)))
            return
        command = command_for(self.capp)

        def read(client: Client) -> dict[str, Any]:
            jobs = client.jobs
            job = JobView(client, job_id, token=token).report
            entries = _walk(job, job.quarantine).entries
            # Never another in place of one that has gone: the operator would take it for that.
            meant = filter(choice.matches, entries)
            current = min(meant, key=lambda each: each.status != "parked", default=None)
            index = entries.index(current) if current else 0
            found = {
                "job": job,
                "entries": entries,
                "current": current,
                "pending": Triage(client.catalog).pending(entries),
                "index": index,
                "offset": _within(index // PAGE * PAGE if offset is None else offset, len(entries)),
                "begun": begun or max((each.at for each in entries), default=None),
            }
            if not current:
                return found | _released(client, job.id, choice)
            entry = client.quarantine.show(job.id, token=current.token)
            lines = [*log_text.lines(jobs.log(job.id, skim=True), fold=True)][-LINES_SHOWN:]
            failures = [NotedFailure(entry.fingerprint, entry.detail, entry.notes)]
            commands = next_commands(entry, command)
            # Its entries stay in quarantine until the redo has come to them.
            if is_redone(client, job):
                commands = [each for each in commands if not each.startswith(f"{command} redo ")]
            evidence = {"entry": entry, "lines": lines, "noted_failures": failures}
            return found | evidence | {"commands": commands}

        def read_twice_if_released(client: Client) -> dict[str, Any]:
            try:
                return read(client)
            except Refused:
                return read(client)

        is_refresh = bool(self.text("refresh"))
        found = await self.with_client(read_twice_if_released, looking=is_refresh)
        found["pinned"] = self._pinned(found, offset)
        if found["entries"] or found["released"] or is_refresh:
            self.render("lazaretto_entry.html", **found)
        else:
            self.redirect(self.link("jobs", found["job"].id))

    def _pinned(self, found: dict[str, Any], offset: int | None) -> str:
        """Return the address to refresh from, which never turns into another entry's."""
        entry = found["current"] or found["released"]
        return self.link(
            "quarantine",
            found["job"].id,
            token=entry.token if entry else "none",
            begun=found["begun"] and found["begun"].isoformat(),
            offset=None if offset is None else str(offset),
            refresh=1,
        )

    def _begun(self) -> datetime | None:
        """Return the time of the job's newest entry as the operator began with that job."""
        try:
            text = self.text("begun")
            return TypeAdapter(AwareDatetime).validate_python(text) if text else None
        except ValidationError:
            raise Problem(400, "begun must be a time with its zone.") from None

    def _next(self, client: Client, job_id: str, begun: datetime) -> str:
        job = client.jobs.show(job_id)
        walk = _walk(job, Triage(client.catalog).undecided(job.id, job.quarantine))
        if entry := walk.after(self.text("stage"), self.number("unit"), begun):
            return self.entry_link(entry, begun=begun.isoformat())
        return self.link("jobs", job.id)


def _walk(job: JobReport, entries: list[QuarantineEntry]) -> Walk:
    return Walk(entries, [stage.name for stage in job.stages])


def _released(client: Client, job_id: str, choice: Selection) -> dict[str, Any]:
    """Return the entry that was asked for, as it was, with the notes on its failure."""
    is_named = choice != Selection()
    past = past_entries(client.catalog.view(job_id)) if is_named else []
    if not (entry := next(filter(choice.matches, reversed(past)), None)):
        return {"released": None}
    notes = client.quarantine.notes(entry.fingerprint)
    failure = NotedFailure(entry.fingerprint, entry.detail, notes)
    return {"released": entry, "noted_failures": [failure]}
