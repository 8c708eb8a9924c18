"""The JSON routes under `/api/lazaretto/`, whose replies are shaped as the CLI's `--json`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from lazaretto.model.search import MOST_JOBS, Search
from lazaretto.model.state import JOB_STATES, State
from lazaretto.operations.client import Client
from lazaretto.operations.jobs import find_jobs, row_after
from lazaretto.quarantine.actions import Options
from lazaretto.quarantine.plan import (
    ENTRY_ACTIONS,
    Plan,
    Target,
    plan_for_entries,
    plan_for_entries_of_job,
    plan_for_job,
    plan_for_jobs,
)
from lazaretto.quarantine.selection import EntryList, Selection
from lazaretto.tasks.options import LARGEST_PILOT
from lazaretto.values.typed_numbers import parse_typed
from lazaretto.web.base import FILTERS, Handler, Problem

_VALUES = {"patch": "input", "supply": "output"}
_TYPED = {"input", "fields", "output", "value"}


class Change(BaseModel):
    """The JSON body of a POST. Its fields are those of `Selection` and `Options`, or near them."""

    model_config = ConfigDict(extra="forbid")

    reason: str = ""
    dry_run: bool = False
    # Only return the plan. Its `body`, sent back, acts on exactly what it covers.
    preview: bool = False

    queue: str | None = None
    spread: float | None = Field(default=None, ge=0, le=7 * 86400)
    original: bool = False
    budget: float | None = None
    pilot: int | None = Field(default=None, ge=1, le=LARGEST_PILOT)
    input: Any = None
    fields: dict[str, Any] | None = None
    output: Any = None
    value: Any = None
    text: str = ""

    all: Literal[True] | None = None
    job_id: str | None = Field(default=None, min_length=1)
    unit: int | None = None
    stage: str | None = Field(default=None, min_length=1)
    token: str | None = Field(default=None, min_length=1)
    task: str | None = Field(default=None, min_length=1)
    cause: str | None = Field(default=None, min_length=1)
    fingerprint: str | None = Field(default=None, min_length=1)
    job: str | None = Field(default=None, min_length=1)
    search: str = ""
    state: State | None = None
    task_part: str = ""
    ids: list[str] | None = None
    tokens: dict[str, str] | None = None
    until: AwareDatetime | None = None
    count: int | None = None

    @property
    def selection(self) -> Selection:
        return Selection(**self.model_dump(include={*Selection.__dataclass_fields__}))

    def options(self, verb: str) -> Options:
        names = {"reason", "queue", "spread", "original", "budget", "pilot", "state"}
        given = self.model_dump(include=names)
        if verb == "patch" and self.fields is not None:
            if "input" in self.model_fields_set:
                raise Problem(400, "patch takes input or fields, not both.")
            return Options(**given, value=self.fields, partial=True)
        if (name := _VALUES.get(verb)) and name not in self.model_fields_set:
            raise Problem(400, f"{verb} needs {name} in the request's body.")
        return Options(**given, value=name and getattr(self, name))


class Api(Handler):
    """The base of every JSON route."""

    def change(self) -> Change:
        is_form = "x-www-form" in self.request.headers.get("Content-Type", "")
        try:
            if is_form and not self.request.body.startswith(b"{"):
                names = self.request.body_arguments.keys() - {"_xsrf"}
                return Change.model_validate({name: self.text(name) for name in names})
            change = Change.model_validate_json(body := self.request.body or b"{}")
            typed = parse_typed(body)
            return change.model_copy(update={name: typed[name] for name in _TYPED & typed.keys()})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "The body"
            raise Problem(400, f"{where}: {problem['msg']}.") from None
        except ValueError as error:
            raise Problem(400, f"The body: {error}.") from None


# ---- Reading.


class JobList(Api):
    """GET the list of jobs."""

    async def get(self) -> None:
        limit = self.number("limit")
        page = (
            chosen_search(self),
            self.number("offset") or 0,
            MOST_JOBS if limit is None else limit,
        )
        jobs = await self.with_client(lambda client: find_jobs(client, *page).jobs)
        self.send_json([job.model_copy(update={"result": None}) for job in jobs])


def chosen_search(handler: Handler) -> Search:
    """Return the search of jobs that a request's query asks for."""
    state: Any = handler.text("state")
    if state not in (None, *JOB_STATES):
        raise Problem(400, f"state must be one of {', '.join(JOB_STATES)}.")
    return Search(handler.text("search") or "", handler.text("task") or "", state)


class JobDetail(Api):
    """GET one job."""

    async def get(self, job_id: str) -> None:
        self.send_json(await self.with_client(lambda client: client.jobs.show(job_id)))


class JobLog(Api):
    """GET a job's records."""

    async def get(self, job_id: str) -> None:
        after = self.number("after") or 0
        limit = self.number("limit") or 1000
        self.send_json(
            await self.with_client(lambda c: _whole_records(c.jobs.log(job_id, after=after), limit))
        )


def _whole_records(lines: Iterator[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """End a page between two records, since the next one is asked for by a record's number."""
    records = islice(groupby(lines, lambda line: line["seq"]), limit)
    return [line for _, record in records for line in record]


class QuarantineList(Api):
    """GET the entries of the quarantine, or its groups."""

    async def get(self) -> None:
        chosen = Selection(**self.filters("job", "job_id", "search"))
        page = self.number("offset") or 0, self.number("limit")
        is_grouped = self.flag("group")

        def read(client: Client) -> Any:
            entries = EntryList(client.channel, chosen)
            return entries.page_of_groups(*page) if is_grouped else entries.page(*page)

        self.send_json(await self.with_client(read))


class QuarantineDetail(Api):
    """GET one entry, with its evidence."""

    async def get(self, job_id: str) -> None:
        choice = self.choice()
        self.send_json(await self.with_client(lambda c: c.quarantine.show(job_id, **choice)))


class ReviewList(Api):
    """GET the open reviews."""

    async def get(self) -> None:
        job_id = self.text("job")
        self.send_json(await self.with_client(lambda client: client.reviews.list(job_id=job_id)))


# ---- Acting.


class Release(Api):
    """POST an action or a note on one job's entries."""

    async def post(self, job_id: str, verb: Any) -> None:
        change = self.change()

        def act(client: Client) -> Any:
            if verb == "note":
                given = {"unit", "stage", "token", "dry_run", "fingerprint"}
                return client.quarantine.note(
                    job_id, change.text, **change.model_dump(include=given)
                )
            chosen = replace(change.selection, job_id=job_id)
            plan = plan_for_entries_of_job(client, _known(verb), chosen, change.options(verb))
            return _preview(plan) if change.preview else plan.carry_out(dry_run=change.dry_run)[0]

        self.send_json(await self.with_client(act))


class ReleaseAll(Api):
    """POST an action on a selection of entries."""

    async def post(self, verb: Any) -> None:
        change = self.change()
        options = change.options(_known(verb))
        filters = change.model_dump(include={*FILTERS, "job_id"})
        if not (change.all or any(filters.values()) or change.tokens is not None):
            raise Problem(400, f"Choose the entries with {', '.join(filters)} or all.")

        def act(client: Client) -> Any:
            plan = plan_for_entries(client, verb, change.selection, options)
            return _preview(plan) if change.preview else plan.carry_out(dry_run=change.dry_run)

        self.send_json(await self.with_client(act))


class Steer(Api):
    """POST a pause, resume or cancel of one job."""

    async def post(self, job_id: str, verb: Any) -> None:
        change = self.change()

        def act(client: Client) -> Any:
            plan = plan_for_job(client, verb, job_id, change.options(verb))
            if change.preview:
                return _preview(plan) | {"body": {}}
            return row_after(client, plan.carry_out(dry_run=change.dry_run)[0])

        self.send_json(await self.with_client(act))


class SteerAll(Api):
    """POST a pause, resume or cancel of a selection of jobs."""

    async def post(self, verb: Any) -> None:
        change = self.change()
        if not (change.all or change.task or change.state or change.ids is not None):
            raise Problem(400, "Choose the jobs with task, state, ids or all.")

        def act(client: Client) -> Any:
            options = change.options(verb)
            if change.ids is None or change.preview or change.task:
                plan = plan_for_jobs(client, verb, change.selection, options)
            else:  # Each gets a result, if only a refusal.
                plan = Plan(client, verb, [*map(Target, change.ids)], options)
            if not change.preview:
                return plan.carry_out(dry_run=change.dry_run)
            ids = [target.job_id for target in plan.covered]
            return _preview(plan) | {"body": {"ids": ids, "task": None}}

        self.send_json(await self.with_client(act))


class Answer(Api):
    """POST the answer to a review."""

    async def post(self, job_id: str) -> None:
        change = self.change()
        if "value" not in change.model_fields_set:
            raise Problem(400, "answer needs value in the request's body.")
        given = change.model_dump(include={"reason", "stage", "token"})
        given["dry_run"] = change.dry_run or change.preview
        self.send_json(
            await self.with_client(lambda c: c.reviews.answer(job_id, change.value, **given))
        )


def _known(verb: Any) -> Any:
    if verb not in ENTRY_ACTIONS:
        raise Problem(404, f"There is no action {verb}.")
    return verb


def _preview(plan: Plan) -> dict[str, Any]:
    return {
        "count": len(plan.covered),
        "question": plan.question,
        "must_confirm": plan.must_confirm,
        "warnings": plan.warnings,
        "left": plan.left,
        "body": {"tokens": {e.token: e.job_id for _, e in plan.covered if e}},
    }
