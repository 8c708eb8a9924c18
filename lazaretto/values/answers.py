"""What a review stores about its answer: the schema, the default, and an earlier one's faults."""

import re
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import ErrorDetails, core_schema

from lazaretto.evidence.masking import storable

# A worker refuses a record with a field that it does not know, but a schema may have any key.
_KEY = "x-lazaretto"
_MOST_FAULTS = 200
_CONTAINERS = ("list", "set", "frozenset", "tuple", "dict", "model", "dataclass", "definition-ref")

_REFUSAL = re.compile(
    r"(?:n|no|nope|no,? thanks?(?: you)?|no way|not (?:ok|okay|now|yet|approved)|never|false|0|none"
    r"|null|off|stop|abort|cancel(?:l?ed)?|reject(?:ed)?|refused?|den(?:y|ied)|declined?"
    r"|disapproved?|nein|non|nee|nej|nei|nie|não|нет)(?:$|\s*[!,:;]|\.(?!\w)|\s+[-\u2013\u2014])"
    r"|(?:do not|don['\u2019]?t)\b",
    re.IGNORECASE,
)

MISSING = "Fill this in."
_WHOLE_DATE = "Give a whole date: day, month and year."
_DATE_AND_TIME = "Give a whole date, and a time of day."
_WORDS = {
    "missing": MISSING,
    "missing_argument": MISSING,
    "greater_than": "Must be more than {gt}.",
    "greater_than_equal": "Must be at least {ge}.",
    "less_than": "Must be less than {lt}.",
    "less_than_equal": "Must be at most {le}.",
    "string_pattern_mismatch": "This is not in the form that is needed ({pattern}).",
    "too_short": "Give at least {min_length}.",
    "too_long": "Give at most {max_length}.",
    "date_parsing": _WHOLE_DATE,
    "date_from_datetime_parsing": _WHOLE_DATE,
    "datetime_parsing": _DATE_AND_TIME,
    "datetime_from_date_parsing": _DATE_AND_TIME,
    "time_parsing": "Give a time of day, with hours and minutes.",
    "time_delta_parsing": "Give a length of time, such as 01:30:00 or 3 days.",
    "uuid_parsing": "Give a UUID, such as 123e4567-e89b-12d3-a456-426614174000.",
    "timezone_aware": "Choose a time zone.",
    "timezone_naive": "Give this without a time zone.",
}
_SUBJECT = re.compile(r"^(Input|String|Decimal input|Value|URL|Date|Datetime) should")


class No(str):
    """The text of a refusal, such as "no", from a review with no type. It is false to an `if`.

    An output that holds one is stored with this class's name, so the class cannot move.
    """

    def __bool__(self) -> bool:
        return False


def reads_as_no(answer: Any) -> bool:
    """Return whether it is text that a person would take for a refusal."""
    return isinstance(answer, str) and _REFUSAL.match(answer.strip()) is not None


class Fault(BaseModel):
    """One thing that is wrong with an answer. An empty `path` means the whole of it."""

    path: list[str | int] = []
    text: str


class AnswerNotes(BaseModel):
    """What a question's stored `shape` holds. Release 0.1 wrote `answer_schema` alone."""

    answer_schema: Any = None
    # The schema with more for a form to go by, if there is more.
    form_schema: Any = None
    has_default: bool = False
    default: Any = None
    # The record with the answer that was refused, and what was wrong with that.
    refused_answer: int = 0
    faults: list[Fault] = []

    @classmethod
    def from_shape(cls, shape: Any) -> Self:
        if not (isinstance(shape, dict) and _KEY in shape):
            return cls(answer_schema=shape)
        schema = {name: each for name, each in shape.items() if name != _KEY}
        return cls(**shape[_KEY], answer_schema=schema or None)

    def to_shape(self) -> Any:
        notes = self.model_dump(exclude={"answer_schema"}, exclude_defaults=True)
        return {**(self.answer_schema or {}), _KEY: notes} if notes else self.answer_schema


def faults_of(error: ValidationError) -> list[Fault]:
    """Return pydantic's errors in plain words, for a value that a `Codec` put inside a tuple."""
    return [
        Fault(path=[*each["loc"][1:]], text=storable(_in_words(each)))
        for each in error.errors(include_input=False)[:_MOST_FAULTS]
    ]


def _in_words(problem: ErrorDetails) -> str:
    with suppress(KeyError):  # a custom error may have one of these names, and other details
        return _WORDS[problem["type"]].format(**problem.get("ctx", {}))
    text = re.sub("^(Value error|Assertion failed), ", "", problem["msg"])
    return _SUBJECT.sub("Must", text)[:1000] or "This is not allowed."


def form_schema(annotation: Any) -> Any:
    """Return a type's schema for a form, or None if a default's factory raises."""
    with suppress(Exception):
        return TypeAdapter(annotation).json_schema(schema_generator=_ForForms) or None
    return None


class _ForForms(GenerateJsonSchema):
    """Pydantic's own schema has `Decimal` as `float | str`, no names of enums and no factories."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        names = ("gt", "ge", "lt", "le", "multiple_of", "max_digits", "decimal_places")
        bounds = {name: str(bound) for name, bound in schema.items() if name in names}
        return {"type": "string", "format": "decimal", **bounds}

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        found = super().enum_schema(schema)
        if found.get("type") == "string":
            return found
        return found | {"names": [each.name for each in schema["members"]]}

    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        factory: Any = schema.get("default_factory")
        takes_data = schema.get("default_factory_takes_data")
        if factory and not takes_data and schema["schema"]["type"] in _CONTAINERS:
            made = factory()
            if made and made == factory():  # not one that holds the time, or a new id
                return made
        return super().get_default_value(schema)
