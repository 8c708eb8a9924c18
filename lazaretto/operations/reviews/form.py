"""A review's form: what a person enters becomes JSON, and the type's errors go to their fields.

Only the job's own type judges an answer, here or on a worker. What a form holds while it is filled
in is called a draft:

| field | its draft |
|---|---|
| one that is typed into | the text, so that no number passes through JavaScript |
| choice, switch | `{"pick": the part's place or None, "value": the part's draft}` |
| choices | the places of the parts that are ticked |
| group, tuple, list, map | a list of drafts |
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from lazaretto.errors import Refused, UsageError
from lazaretto.formatting.text import as_text, in_words
from lazaretto.operations.reviews.fields import TYPED, Field, fields_of
from lazaretto.operations.reviews.questions import Question, Reviews
from lazaretto.quarantine.dry_run import AnswerRefused
from lazaretto.values.answers import MISSING, Fault
from lazaretto.values.typed_numbers import parse_typed

# What a draft is: that of the form's fields, JSON text, or text that is meant as it stands.
Entered = Literal["form", "json", "text"]
# The way to a field: a part's place at each level of the form.
Path = list[str | int]

_LEFT_OUT: Any = object()
_WHOLE = re.compile(r"[+-]?[0-9]{1,4000}")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,4})?")
_TIMES = ("date", "date-time", "time", "duration")
_TYPES: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "integer": (int,),
    "number": (int, float),
    "decimal": (str, int, float),
    "number or text": (str, int, float),
    "choices": (list,),
    "tuple": (list,),
    "list": (list,),
    "group": (dict,),
    "map": (dict,),
}
_NOT_JSON = 'This is not JSON. Put text in double quotes, as in "Bern" or {"city": "Bern"}.'
_OUT_OF_DATE = "The form does not fit the question. Load the page again."
_ONLY_TEXT = (
    "Nothing was sent. This is text, and a job that asks for yes or no counts most text as yes. "
    "Press Yes or No, or send it as text if the job expects that."
)


class Form:
    """The fields for a question's answer. With no type, that is one box for JSON."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self.fields = [Field()]
        # A type can put anything at all into its schema.
        with suppress(AttributeError, LookupError, RecursionError, TypeError):
            fields = fields_of(question.notes.form_schema or question.notes.answer_schema or {})
            for each in fields:
                _Drafts(fields).initial(each)
            self.fields = fields
        self._drafts = _Drafts(self.fields)

    @property
    def style(self) -> Literal["free", "yes or no", "fields"]:
        schema = self._question.notes.answer_schema
        if not schema:
            return "free"
        is_flag = schema.get("type") == "boolean" and len(self.fields[0].parts) == 2
        return "yes or no" if is_flag else "fields"

    def as_data(self) -> dict[str, Any]:
        """Return the form for the page's script, with any refused answer and its faults."""
        root = self.fields[0]
        notes = self._question.notes
        draft = self._drafts.initial(root)
        faults = []
        if notes.refused_answer and self.style == "fields":
            draft = self._drafts.showing(root, self._question.refused_answer())
            faults = [*_place(self._drafts, root, draft, notes.faults, [])]
        return {"fields": [*map(self._described, self.fields)], "draft": draft, "faults": faults}

    def _described(self, each: Field) -> dict[str, Any]:
        is_typed_or_chosen = each.kind != "switch" and not each.nullable
        return {
            "kind": each.kind,
            "label": each.label,
            "description": each.description,
            "hint": each.hint,
            "format": each.format,
            "required": each.required and is_typed_or_chosen,
            "short": "pattern" in each.bounds or each.bounds.get("max_length", 999) <= 120,
            "least": each.bounds.get("min_length", 0),
            "parts": each.parts,
            "initial": self._drafts.initial(each),
        }


@dataclass(frozen=True)
class Sent:
    """What came of a draft. With `faults`, nothing was recorded.

    Attributes:
        answer: in words.
        asked: the record with the question that was answered.
        checked: whether the job's code has passed it. If not, a worker may still refuse it.
        could_be_text: it would be taken if it were sent as text.
    """

    faults: list[Fault] = field(default_factory=list)
    answer: str = ""
    asked: int = 0
    checked: bool = False
    could_be_text: bool = False


def send_draft(
    reviews: Reviews,
    job_id: str,
    draft: Any,
    *,
    entered: Entered,
    stage: str,
    token: str,
    reason: str = "",
    dry_run: bool = False,
) -> Sent:
    """Answer the question that `token` names. Raises `Refused` if the job no longer asks it."""
    log, question = reviews._asking(job_id, stage, token)
    form = Form(question)
    if form.style == "free" and entered == "json" and (why := _not_to_send(draft)):
        return Sent([Fault(text=why)], could_be_text=why == _ONLY_TEXT)
    fields = {"form": form.fields, "json": [Field()], "text": [Field(kind="text")]}[entered]
    reading = _Reading(fields, draft)
    faults = reading.unreadable
    if any(not each.path for each in faults):
        return Sent(faults)
    # The type is asked even so, in order that its own faults are told with the rest.
    is_trial = dry_run or bool(faults)
    try:
        released = reviews._answer(log, question, reading.value, reason=reason, dry_run=is_trial)
    except AnswerRefused as refusal:
        others = _place(_Drafts(fields), fields[0], draft, [*refusal.faults], [])
        return Sent(faults + [each for each in others if not _follows_from(faults, each)])
    except Refused:
        if not faults:
            raise
    if faults:
        return Sent(faults)
    answer = in_words(_Reading(fields, draft, for_display=True).value)
    if form.style == "free" and isinstance(reading.value, str):
        answer = f'the text "{answer}"'
    return Sent(answer=answer, asked=question.asked, checked=released.checked)


def _follows_from(unreadable: list[Fault], fault: Fault) -> bool:
    """Say whether the type objects to a field that could not be read, or to a group around it."""
    return any(
        each.path[: len(fault.path)] == fault.path or fault.path[: len(each.path)] == each.path
        for each in unreadable
    )


def _not_to_send(draft: Any) -> str | None:
    """Say why the text in the box of a review with no type is not to be sent, if it is not."""
    text = str(draft).strip()
    if not text:
        return "Press Yes or No, or write an answer here."
    try:
        parse_typed(text)
    except ValueError:
        return None if text[0] in '{["' else _ONLY_TEXT
    return None


class _Drafts:
    """Makes the drafts of one form's fields."""

    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields

    def parts(self, field: Field) -> list[Field]:
        return [self._fields[number] for number in field.parts]

    def initial(self, field: Field) -> Any:
        """Return the draft of a field that nobody has touched."""
        return self.showing(field, field.default) if field.has_default else self._empty(field)

    def _empty(self, field: Field) -> Any:
        parts = self.parts(field)
        if field.kind in ("choice", "switch"):
            unset = (n for n, part in enumerate(parts) if part.kind == "omitted")
            return {"pick": 0 if field.kind == "switch" else next(unset, None), "value": None}
        if field.kind in ("group", "tuple"):
            return [*map(self.initial, parts)]
        return "" if field.kind in TYPED else [] if parts else None

    def showing(self, field: Field, value: Any) -> Any:
        """Return the draft that shows some JSON data, which need not fit the field."""
        parts = self.parts(field)
        if field.kind in TYPED:
            if value is None:
                return ""
            is_text = isinstance(value, str) and field.kind != "json"
            return value if is_text else as_text(value, 2)
        if field.kind in ("choice", "switch"):
            fitting = [n for n, part in enumerate(parts) if self._fits(part, value)]
            pick = min(fitting, key=lambda n: parts[n].kind != "fixed", default=None)
            if pick is not None:
                return {"pick": pick, "value": self.showing(parts[pick], value)}
        if type(value) not in _TYPES.get(field.kind, ()):
            return self._empty(field)
        if field.kind == "choices":
            return [n for n, part in enumerate(parts) if any(self._fits(part, v) for v in value)]
        if field.kind == "group":
            return [
                self.showing(part, value[part.name]) if part.name in value else self.initial(part)
                for part in parts
            ]
        if field.kind == "tuple":
            given = [*map(self.showing, parts, value)]
            return [*given, *map(self.initial, parts[len(given) :])]
        items = map(list, value.items()) if field.kind == "map" else value
        return [self.showing(parts[0], each) for each in items]

    def _fits(self, field: Field, value: Any) -> bool:
        """Say whether a value fits a field, well enough to tell the members of a union apart."""
        if field.kind == "fixed":
            return type(value) is type(field.default) and value == field.default
        if field.kind == "group" and isinstance(value, dict) and field.is_telling:
            parts = {part.name: part for part in self.parts(field)}
            return all(
                name in parts and (parts[name].kind != "fixed" or self._fits(parts[name], each))
                for name, each in value.items()
            )
        return field.kind == "json" or type(value) in _TYPES.get(field.kind, ())


class _Reading:
    """The JSON data that a draft stands for.

    Attributes:
        value: the answer, as JSON data. Fields that were left at their default are not in it.
        unreadable: the faults of fields that stand for no value.
    """

    def __init__(self, fields: list[Field], draft: Any, *, for_display: bool = False) -> None:
        """`for_display` keeps the defaults in `value`."""
        self._drafts = _Drafts(fields)
        self._for_display = for_display
        self.unreadable: list[Fault] = []
        value = self._read(fields[0], draft, [])
        self.value = fields[0].default if value is _LEFT_OUT else value

    def _read(self, field: Field, draft: Any, path: Path) -> Any:
        if field.kind in ("fixed", "omitted"):
            return field.default if field.kind == "fixed" else _LEFT_OUT
        # The schema's copy of a default may not be that value, nor even fit the type.
        is_untouched = field.has_default and draft == self._drafts.initial(field)
        if is_untouched and field.name and not (field.is_telling or self._for_display):
            return _LEFT_OUT
        if field.kind in TYPED:
            return self._typed(field, _as(str, draft), path)
        parts = self._drafts.parts(field)
        if field.kind in ("choice", "switch"):
            if (pick := _as(dict, draft).get("pick")) is None:
                return self._missing(field, path, "Choose one.")
            return self._read(_part(parts, pick), draft.get("value"), [*path, pick])
        if field.kind in ("group", "tuple"):
            if len(_as(list, draft)) != len(parts):
                raise UsageError(_OUT_OF_DATE)
            values = [self._read(part, draft[n], [*path, n]) for n, part in enumerate(parts)]
            if field.kind == "tuple":
                return [*map(_present, parts, values)]
            return {p.name: v for p, v in zip(parts, values, strict=True) if v is not _LEFT_OUT}
        return self._several(field, parts, _as(list, draft), path)

    def _several(self, field: Field, parts: list[Field], draft: list[Any], path: Path) -> Any:
        if not (draft or field.required or field.has_default):
            return _LEFT_OUT
        if field.kind == "choices":
            return [_part(parts, pick).default for pick in draft]
        read = (self._read(parts[0], each, [*path, n]) for n, each in enumerate(draft))
        items = [_present(parts[0], each) for each in read]
        if field.kind == "list":
            return items
        keys = [key for key, _ in items]
        for number, key in enumerate(keys):
            if key and key in keys[:number]:
                self._cannot_read([*path, number, 0], "This name is in the list already.")
        return {key or "": value for key, value in items}

    def _typed(self, field: Field, text: str, path: Path) -> Any:
        if not text.strip():
            if field.nullable and (field.required or field.has_default):
                return None
            is_cleared = field.kind == "text" and field.has_default and not field.format
            if not is_cleared:
                return self._missing(field, path, MISSING)
        if field.kind == "json":
            try:
                return parse_typed(text)
            except ValueError:
                return self._cannot_read(path, _NOT_JSON)
        if field.kind != "text":
            return self._number(field, text.strip(), path)
        if field.format in _TIMES and _NUMBER.fullmatch(text.strip()):
            # Pydantic would take it for seconds since 1970.
            return self._cannot_read(path, "A number alone could be misread. Write it out.")
        return text.strip() if field.format in (*_TIMES, "uuid") else text

    def _number(self, field: Field, text: str, path: Path) -> Any:
        """Take only plain digits for a number: to pydantic, "1.000" is 1 and "nan" is a float."""
        is_number = _NUMBER.fullmatch(text) and math.isfinite(float(text))
        if field.kind == "number or text":
            is_exact = is_number and Decimal(repr(float(text))) == Decimal(text)
            return float(text) if is_exact else text
        if field.kind == "integer" and _WHOLE.fullmatch(text):
            return int(text)
        if field.kind == "integer":
            return self._cannot_read(path, "Give a whole number, in digits only, such as 1200.")
        if not is_number:
            return self._cannot_read(path, "Give a number, with no commas, such as 1200.5.")
        return text if field.kind == "decimal" else float(text)

    def _missing(self, field: Field, path: Path, advice: str) -> Any:
        return self._cannot_read(path, advice) if field.required else _LEFT_OUT

    def _cannot_read(self, path: Path, advice: str) -> Any:
        self.unreadable.append(Fault(path=path, text=advice))
        return _LEFT_OUT


def _present(field: Field, value: Any) -> Any:
    """Return the value for a place in a list, which cannot be left out."""
    return field.default if value is _LEFT_OUT else value


def _as(kind: type, draft: Any) -> Any:
    if not isinstance(draft, kind):
        raise UsageError(_OUT_OF_DATE)
    return draft


def _part(parts: list[Field], pick: Any) -> Field:
    if type(pick) is not int or not 0 <= pick < len(parts):
        raise UsageError(_OUT_OF_DATE)
    return parts[pick]


def _place(
    drafts: _Drafts, field: Field, draft: Any, faults: list[Fault], path: Path
) -> Iterator[Fault]:
    """Yield faults whose paths lead through a field's value, with paths that lead to fields."""
    parts = drafts.parts(field)
    if field.kind in ("choice", "switch") and draft["pick"] is not None:
        part = parts[draft["pick"]]
        faults = _of_member(part, field.members, faults) if field.members > 1 else faults
        is_shown = part.kind not in ("fixed", "omitted")
        inner = [*path, draft["pick"]] if is_shown else path
        yield from _place(drafts, part, draft.get("value"), faults, inner)
        return
    if field.kind == "choice":  # nothing is picked, so every member has objected
        faults = [Fault(text=each.text) for each in faults[:1]]
    places = _places(drafts, field, draft)
    for step, within in _by_first_step(faults).items():
        number = places.get(step)
        if number is None:
            named = step is not None and field.kind != "choices"
            for fault in within:
                where = ".".join(map(str, [step, *fault.path]))
                yield Fault(path=path, text=f"{where}: {fault.text}" if named else fault.text)
        elif field.kind == "map":
            # Pydantic names the key both for its own faults and for its value's.
            rows = [
                Fault(path=[0] if each.path == ["[key]"] else [1, *each.path], text=each.text)
                for each in within
            ]
            yield from _place(drafts, parts[0], draft[number], rows, [*path, number])
        else:
            part = parts[0 if field.kind == "list" else number]
            yield from _place(drafts, part, draft[number], within, [*path, number])


def _places(drafts: _Drafts, field: Field, draft: Any) -> dict[str | int | None, int]:
    """Return the place of each part in the draft, by what pydantic calls it."""
    parts = drafts.parts(field)
    if field.kind == "group":
        return {part.name: number for number, part in enumerate(parts)}
    if field.kind == "map":
        names = [part.default for part in drafts.parts(drafts.parts(parts[0])[0])]
        keys = [key for key, _ in draft]
        keys = [names[k["pick"]] if names and k["pick"] is not None else str(k) for k in keys]
        return {key: number for number, key in enumerate(keys)}
    return {n: n for n in range(len(draft))} if field.kind in ("list", "tuple") else {}


def _of_member(member: Field, members: int, faults: list[Fault]) -> list[Fault]:
    """Return the faults of the picked member. A union with no tag reports on each in turn."""
    groups = _by_first_step(faults)
    whole = groups.pop(None, [])
    names: list[Any] = [name for name in groups if name == member.type_name]
    if not names and len(groups) == members:
        names = [[*groups][member.member]]
    return [*whole, *(fault for name in names or groups for fault in groups[name])]


def _by_first_step(faults: list[Fault]) -> dict[str | int | None, list[Fault]]:
    groups: dict[str | int | None, list[Fault]] = {}
    for fault in faults:
        step = fault.path[0] if fault.path else None
        groups.setdefault(step, []).append(Fault(path=fault.path[1:], text=fault.text))
    return groups
