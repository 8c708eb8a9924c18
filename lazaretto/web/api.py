"""JSON under `/api/lazaretto/`, shaped as the command line's `--json`."""

from itertools import islice
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lazaretto.model.state import State
from lazaretto.web.base import FILTERS, Handler, Problem

_RELEASES = ("retry", "skip", "patch", "supply", "accept", "restart", "dismiss", "cancel")
_VALUES = {"patch": "input", "supply": "output"}


class Change(BaseModel):
    """The JSON body of a POST."""

    model_config = ConfigDict(extra="forbid")

    reason: str = ""
    dry_run: bool = False
    unit: int | None = None
    queue: str | None = Field(default=None, min_length=1)
    spread: float | None = Field(default=None, ge=0, le=7 * 86400)
    input: Any = None
    output: Any = None
    value: Any = None
    text: str = ""
    all: Literal[True] | None = None
    task: str | None = Field(default=None, min_length=1)
    stage: str | None = Field(default=None, min_length=1)
    cause: str | None = Field(default=None, min_length=1)
    fingerprint: str | None = Field(default=None, min_length=1)

    def for_release(self, verb: str) -> dict[str, Any]:
        if verb not in _RELEASES:
            raise Problem(404, f"There is no action {verb}.")
        options = self.model_dump(include={"reason", "dry_run", "queue", "spread"})
        if name := _VALUES.get(verb):
            if name not in self.model_fields_set:
                raise Problem(400, f"{verb} needs {name}.")
            options["value"] = getattr(self, name)
        return options


class Api(Handler):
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


class Queue(Api):
    async def get(self) -> None:
        where, offset, limit = self.filters(), self.number("offset") or 0, self.number("limit")
        if self.text("group") in (None, "0", "false"):
            self.send_json(
                await self.call(lambda q, _: q.list(offset=offset, limit=limit, **where))
            )
        else:
            self.send_json((await self.call(lambda q, _: q.groups(**where)))[offset:][:limit])


class Entry(Api):
    async def get(self, job_id: str) -> None:
        unit = self.number("unit")
        self.send_json(await self.call(lambda queue, _: queue.show(job_id, unit=unit)))


class Release(Api):
    async def post(self, job_id: str, verb: Any) -> None:
        change = self.change()
        if verb == "note":
            given: dict[str, Any] = {"unit": change.unit, "dry_run": change.dry_run}
            self.send_json(await self.call(lambda q, _: q.note(job_id, change.text, **given)))
            return
        options = change.for_release(verb)
        [released] = await self.call(
            lambda queue, _: queue.release(verb, [queue.entry(job_id, unit=change.unit)], **options)
        )
        if released.refused:
            raise Problem(409, released.refused)
        self.send_json(released)


class Selection(Api):
    async def post(self, verb: Any) -> None:
        change = self.change()
        options, where = change.for_release(verb), change.model_dump(include={*FILTERS})
        if not (change.all or any(where.values())):
            raise Problem(400, f"Choose with {', '.join(FILTERS)} or all.")
        self.send_json(
            await self.call(lambda q, _: q.release(verb, q.select(verb, **where), **options))
        )


class SteerAll(Api):
    async def post(self, verb: Any) -> None:
        change = self.change()
        given = change.model_dump(include={"reason", "dry_run"})
        if not (change.all or change.task):
            raise Problem(400, "Choose with task or all.")
        self.send_json(
            await self.call(lambda _, j: j.steer(verb, j.select(verb, task=change.task), **given))
        )


def chosen_state(handler: Handler) -> Any:
    if (state := handler.text("state")) not in (None, *get_args(State)):
        raise Problem(400, f"state must be one of {', '.join(get_args(State))}.")
    return state


class Jobs(Api):
    async def get(self) -> None:
        state, offset, limit = chosen_state(self), self.number("offset"), self.number("limit")
        self.send_json((await self.call(lambda _, jobs: jobs.recent(state)))[offset:][:limit])


class Job(Api):
    async def get(self, job_id: str) -> None:
        self.send_json(await self.call(lambda _, jobs: jobs.show(job_id)))


class Log(Api):
    async def get(self, job_id: str) -> None:
        after, limit = self.number("after") or 0, self.number("limit") or 1000
        self.send_json(await self.call(lambda _, j: [*islice(j.log(job_id, after=after), limit)]))


class Steer(Api):
    async def post(self, job_id: str, verb: str) -> None:
        given = self.change().model_dump(include={"reason", "dry_run"})
        self.send_json(await self.call(lambda _, jobs: getattr(jobs, verb)(job_id, **given)))


class Reviews(Api):
    async def get(self) -> None:
        self.send_json(await self.call_reviews(lambda reviews: reviews.list()))


class Answer(Api):
    async def post(self, job_id: str) -> None:
        change = self.change()
        if "value" not in change.model_fields_set:
            raise Problem(400, "answer needs value.")
        given = change.model_dump(include={"reason", "dry_run", "stage"})
        self.send_json(await self.call_reviews(lambda r: r.answer(job_id, change.value, **given)))
