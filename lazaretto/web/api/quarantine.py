"""The JSON routes of the quarantine."""

from typing import Any

from lazaretto.model import summary
from lazaretto.quarantine.choosing import meant_for
from lazaretto.quarantine.queue import Quarantine
from lazaretto.quarantine.reports import released_meanwhile
from lazaretto.quarantine.triage import Triage
from lazaretto.web.api.base import Api, Change, preview
from lazaretto.web.base import FILTERS, Problem


class QuarantineList(Api):
    """GET the entries of the quarantine, or its groups."""

    async def get(self) -> None:
        where = self.filters() | {name: self.text(name) for name in ("job", "search")}
        offset = self.number("offset") or 0
        limit = self.number("limit")
        if self.text("group") in (None, "0", "false"):
            self.send_json(
                await self.call(lambda q, _: q.list(offset=offset, limit=limit, **where))
            )
        else:
            self.send_json(await self.call(lambda q, _: Triage(q).groups(offset, limit, **where)))


class QuarantineDetail(Api):
    """GET one entry, with its evidence."""

    async def get(self, job_id: str) -> None:
        choice = self.choice()
        self.send_json(await self.call(lambda queue, _: queue.show(job_id, **choice)))


class Release(Api):
    """POST an action or a note on one entry."""

    async def post(self, job_id: str, verb: Any) -> None:
        change = self.change()
        if verb == "note":
            given = change.choice | change.model_dump(include={"dry_run", "fingerprint"})
            self.send_json(await self.call(lambda q, _: q.note(job_id, change.text, **given)))
            return
        options = change.for_release(verb)
        self.send_json(
            await self.call(lambda q, _: q._release_by_id(verb, job_id, change.choice, **options))
        )


class Selection(Api):
    """POST an action on many entries."""

    async def post(self, verb: Any) -> None:
        change = self.change()
        options = change.for_release(verb)
        where = change.model_dump(include={*FILTERS})
        if not (change.all or any(where.values()) or change.tokens is not None):
            raise Problem(400, f"Choose the entries with {', '.join(FILTERS)} or all.")
        narrowing = change.model_dump(include={"job", "search"})

        def act(queue: Quarantine, _: object) -> Any:
            selection = _entries_meant(queue, verb, change, where | narrowing)
            if change.preview:
                things = ("job", "jobs") if verb in ("cancel", "restart") else ("entry", "entries")
                tokens = {entry.token: entry.job_id for entry in selection}
                return preview(verb, len(tokens), things, {"tokens": tokens})
            found = {entry.token for entry in selection}
            gone = (job for token, job in (change.tokens or {}).items() if token not in found)
            refused = [released_meanwhile(job_id, verb, change.dry_run) for job_id in gone]
            return queue.release(verb, selection, **options) + refused

        self.send_json(await self.call(act))


def _entries_meant(
    queue: Quarantine, verb: Any, change: Change, where: dict[str, Any]
) -> list[summary.QuarantineEntry]:
    if change.tokens is not None:
        return Triage(queue).with_tokens(change.tokens, **where)
    found = queue.list(**where)
    if change.until:
        found = [entry for entry in found if entry.at <= change.until]
    # An entry may reach the list after a newer one has, or come from a worker with a slow clock.
    if change.count is not None and len(found) > change.count:
        raise Problem(409, "More have been parked since this page was loaded. Load it again.")
    return [entry for entry in meant_for(verb, found) if change.unit in (None, entry.unit)]
