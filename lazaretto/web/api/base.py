"""What the JSON routes share."""

from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from lazaretto.model.state import State
from lazaretto.values.typed_numbers import parse_typed
from lazaretto.web.base import Handler, Problem

_RELEASES = ("retry", "skip", "patch", "supply", "accept", "restart", "dismiss", "cancel")


_VALUES = {"patch": "input", "supply": "output"}
_TYPED = {"input", "fields", "output", "value"}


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
    # A part of a job's id. It only narrows a selection.
    job: str | None = Field(default=None, min_length=1)
    state: State | None = None
    # For jobs: as `search` and `task` of their list, where a part of a name is enough.
    search: str = ""
    task_part: str = ""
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
                raise Problem(400, f"{verb} needs {name} in the request's body.")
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
            change = Change.model_validate_json(body := self.request.body or b"{}")
            typed = parse_typed(body)
            return change.model_copy(update={name: typed[name] for name in _TYPED & typed.keys()})
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "The body"
            raise Problem(400, f"{where}: {problem['msg']}.") from None
        except ValueError as error:
            raise Problem(400, f"The body: {error}.") from None


def preview(verb: str, count: int, things: tuple[str, str], body: Any) -> dict[str, Any]:
    question = f"This will {verb} {count} {things[count != 1]}."
    return {"count": count, "question": question, "body": body}
