"""The form of one open review, and the sending of what a person has entered in it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from lazaretto.errors import Refused
from lazaretto.formatting.answers import in_words
from lazaretto.operations.questions import OpenQuestion
from lazaretto.operations.review_forms.drafts import Drafts
from lazaretto.operations.review_forms.fields import TYPED, Field, fields_of
from lazaretto.operations.review_forms.placing import placed
from lazaretto.operations.review_forms.reading import Reading
from lazaretto.operations.reviews import Reviews
from lazaretto.quarantine.checking import AnswerRefused
from lazaretto.values.answers import Fault
from lazaretto.values.typed_numbers import parse_typed

# What a draft is: that of the form's fields, JSON text, or text that is meant as it stands.
Entered = Literal["form", "json", "text"]

_ONLY_TEXT = (
    "Nothing was sent. This is text, and a job that asks for yes or no counts most text as yes. "
    "Press Yes or No, or send it as text if the job expects that."
)
_HINTS = {
    "gt": "more than {}",
    "ge": "at least {}",
    "lt": "less than {}",
    "le": "at most {}",
    "multiple_of": "in steps of {}",
    "max_digits": "at most {} digits",
    "decimal_places": "at most {} decimal places",
    "min_length": "at least {}",
    "max_length": "at most {}",
}
_LEADS = {
    "integer": "a whole number",
    "number": "a number",
    "decimal": "a number",
    "number or text": "a number or text",
    "json": "as JSON",
    "duration": "a length of time, such as 01:30:00 or 3 days",
}


class Form:
    """The fields for a question's answer. With no type, that is one box for JSON."""

    def __init__(self, question: OpenQuestion) -> None:
        self._question = question
        self.fields = [Field()]
        # A type can put anything at all into its schema.
        with suppress(AttributeError, LookupError, RecursionError, TypeError):
            fields = fields_of(question.notes.form_schema or question.notes.answer_schema or {})
            for each in fields:
                Drafts(fields).initial(each)
            self.fields = fields
        self._drafts = Drafts(self.fields)

    @property
    def style(self) -> Literal["free", "yes or no", "fields"]:
        schema = self._question.notes.answer_schema
        if not schema:
            return "free"
        is_flag = schema.get("type") == "boolean" and len(self.fields[0].parts) == 2
        return "yes or no" if is_flag else "fields"

    def as_data(self) -> dict[str, Any]:
        """For the page's script. After a refusal it holds that answer, with its faults."""
        root = self.fields[0]
        notes = self._question.notes
        draft = self._drafts.initial(root)
        faults = []
        if notes.refused_answer and self.style == "fields":
            draft = self._drafts.showing(root, self._question.refused_answer())
            faults = placed(self.fields, draft, notes.faults)
        return {"fields": [*map(self._described, self.fields)], "draft": draft, "faults": faults}

    def _described(self, each: Field) -> dict[str, Any]:
        is_typed_or_chosen = each.kind != "switch" and not each.nullable
        return {
            "kind": each.kind,
            "label": each.label,
            "description": each.description,
            "hint": _hint(each),
            "format": each.format,
            "required": each.required and is_typed_or_chosen,
            "short": "pattern" in each.bounds or each.bounds.get("max_length", 999) <= 120,
            "least": each.bounds.get("min_length", 0),
            "parts": each.parts,
            "initial": self._drafts.initial(each),
        }


def _hint(each: Field) -> str:
    told = [lead] if (lead := _LEADS.get(each.format or each.kind)) else []
    for name, words in _HINTS.items():
        if (bound := each.bounds.get(name)) is not None and not each.format:
            unit = f" character{'s' * (bound != 1)}" if each.kind == "text" else ""
            told.append(words.format(str(bound).removesuffix(".0")) + unit)
    hint = ", ".join(told)
    hint = hint and f"{hint[0].upper()}{hint[1:]}."
    # A choice shows its default by having it picked.
    if each.kind in TYPED and each.default not in (None, "", [], {}):
        hint += f" Default: {in_words(each.default)}"
    return hint.strip()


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
    reading = Reading(fields, draft)
    faults = reading.unreadable
    if any(not each.path for each in faults):
        return Sent(faults)
    try:
        # The type is asked even so, in order that its validators' faults are told with the rest.
        if faults or reading.doubts:
            if not reviews._answer(log, question, reading.value, dry_run=True).checked:
                return Sent(faults + reading.doubts)
            if faults:
                return Sent(faults)
        released = reviews._answer(log, question, reading.value, reason=reason, dry_run=dry_run)
    except AnswerRefused as refusal:
        others = placed(fields, draft, refusal.faults)
        return Sent(faults + [each for each in others if not _follows_from(faults, each)])
    except Refused:
        if not (faults or reading.doubts):
            raise
        return Sent(faults + reading.doubts)
    answer = in_words(Reading(fields, draft, for_display=True).value)
    if form.style == "free" and isinstance(reading.value, str):
        answer = f'the text "{answer}"'
    return Sent(answer=answer, asked=question.asked, checked=released.checked)


def _follows_from(unreadable: list[Fault], fault: Fault) -> bool:
    """What could not be read was not sent, so the type knows nothing of it, nor of its group."""
    return any(
        each.path[: len(fault.path)] == fault.path or fault.path[: len(each.path)] == each.path
        for each in unreadable
    )


def _not_to_send(draft: Any) -> str | None:
    """Why not, for what has been typed into the box of a review with no type."""
    text = str(draft).strip()
    if not text:
        return "Press Yes or No, or write an answer here."
    try:
        parse_typed(text)
    except ValueError:
        return None if text[0] in '{["' else _ONLY_TEXT
    return None
