"""JSON under `/api/lazaretto/`, shaped as the command line's `--json`."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, Literal, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from lazaretto.model import summary
from lazaretto.model.state import State
from lazaretto.quarantine.choosing import meant_for
from lazaretto.quarantine.queue import Quarantine
from lazaretto.quarantine.reports import released_meanwhile
from lazaretto.web.base import FILTERS, Handler, Problem

_RELEASES = ("retry", "skip", "patch", "supply", "accept", "restart", "dismiss", "cancel")
_VALUES = {"patch": "input", "supply": "output"}


class Change(BaseModel):
    """The JSON body of a POST."""

    model_config = ConfigDict(extra="forbid")

    reason: str = ""
    dry_run: bool = False
    unit: int | None = None
    token: str | None = Field(default=None, min_length=1)
    queue: str | None = Field(default=None, min_length=1)
    spread: float | None = Field(default=None, ge=0, le=7 * 86400)
    input: Any = None
    fields: dict[str, Any] | None = None
    output: Any = None
    value: Any = None
    text: str = ""
    all: Literal[True] | None = None
    task: str | None = Field(default=None, min_length=1)
    stage: str | None = Field(default=None, min_length=1)
    cause: str | None = Field(default=None, min_length=1)
    fingerprint: str | None = Field(default=None, min_length=1)
    state: State | None = None
    # What a page has shown: these jobs; or a group of `count` entries, the newest from `until`.
    ids: list[str] | None = None
    count: int | None = None
    until: AwareDatetime | None = None
    # Only say which are meant. The reply's `body`, sent back, acts on exactly those.
    preview: bool = False
    # The token of each entry, with its job's id.
    tokens: dict[str, str] | None = None

    @property
    def choice(self) -> dict[str, Any]:
        return self.model_dump(include={"unit", "stage", "token"})

    def for_release(self, verb: str) -> dict[str, Any]:
        if verb not in _RELEASES:
            raise Problem(404, f"There is no action {verb}.")
        options = self.model_dump(include={"reason", "dry_run", "queue", "spread"})
        if verb == "patch" and self.fields is not None:
            if "input" in self.model_fields_set:
                raise Problem(400, "patch takes input or fields, not both.")
            return options | {"value": self.fields, "partial": True}
        if name := _VALUES.get(verb):
            if name not in self.model_fields_set:
                raise Problem(400, f"{verb} needs {name}.")
            options["value"] = getattr(self, name)
        return options


class Api(Handler):
    """The base of every JSON route."""

    def change(self) -> Change:
        is_form = "x-www-form" in self.request.headers.get("Content-Type", "")
        try:
            if is_form and not self.request.body.startswith(b"{"):
                names = self.request.body_arguments.keys() - {"_xsrf"}
                return Change.model_validate({name: self.text(name) for name in names})
            return Change.model_validate_json(self.request.body or b"{}")
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "The body"
            raise Problem(400, f"{where}: {problem['msg']}.") from None


class QuarantineList(Api):
    """GET the entries of the quarantine, or its groups."""

    async def get(self) -> None:
        where = self.filters()
        offset = self.number("offset") or 0
        limit = self.number("limit")
        if self.text("group") in (None, "0", "false"):
            self.send_json(
                await self.call(lambda q, _: q.list(offset=offset, limit=limit, **where))
            )
        else:
            self.send_json((await self.call(lambda q, _: q.groups(**where)))[offset:][:limit])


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
            given: dict[str, Any] = change.choice | {"dry_run": change.dry_run}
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
            raise Problem(400, f"Choose with {', '.join(FILTERS)} or all.")

        def act(queue: Quarantine, _: object) -> Any:
            selection = _entries_meant(queue, verb, change, where)
            if change.preview:
                things = ("job", "jobs") if verb in ("cancel", "restart") else ("entry", "entries")
                tokens = {entry.token: entry.job_id for entry in selection}
                return _preview(verb, len(tokens), things, {"tokens": tokens})
            found = {entry.token for entry in selection}
            gone = (job for token, job in (change.tokens or {}).items() if token not in found)
            refused = [released_meanwhile(job_id, verb, change.dry_run) for job_id in gone]
            return queue.release(verb, selection, **options) + refused

        self.send_json(await self.call(act))


def _entries_meant(
    queue: Quarantine, verb: Any, change: Change, where: dict[str, Any]
) -> list[summary.QuarantineEntry]:
    if change.tokens is not None:
        return [entry for entry in queue.list(**where) if entry.token in change.tokens]
    found = queue.list(**where)
    if change.until:
        found = [entry for entry in found if entry.at <= change.until]
    # An entry may reach the list after a newer one has, or come from a worker with a slow clock.
    if change.count is not None and len(found) > change.count:
        raise Problem(409, "More have been parked since this page was loaded. Load it again.")
    return [entry for entry in meant_for(verb, found) if change.unit in (None, entry.unit)]


def _preview(verb: str, count: int, things: tuple[str, str], body: Any) -> dict[str, Any]:
    question = f"This will {verb} {count} {things[count != 1]}."
    return {"count": count, "question": question, "body": body}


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
                return _preview(verb, len(ids), ("job", "jobs"), {"ids": ids, "task": None})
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


class ReviewList(Api):
    """GET the open reviews."""

    async def get(self) -> None:
        self.send_json(await self.call_reviews(lambda reviews: reviews.list()))


class Answer(Api):
    """POST the answer to a review."""

    async def post(self, job_id: str) -> None:
        change = self.change()
        if "value" not in change.model_fields_set:
            raise Problem(400, "answer needs value.")
        given = change.model_dump(include={"reason", "dry_run", "stage"})
        self.send_json(await self.call_reviews(lambda r: r.answer(job_id, change.value, **given)))


def _whole_records(lines: Iterator[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """A page ends between two records, since the next one is asked for by a record's number."""
    records = islice(groupby(lines, lambda line: line["seq"]), limit)
    return [line for _, record in records for line in record]
