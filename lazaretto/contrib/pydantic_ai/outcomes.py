"""What a call returned or raised, to JSON data and back."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelMessagesTypeAdapter, ModelResponse, exceptions
from pydantic_core import InitErrorDetails, PydanticCustomError, to_jsonable_python

from lazaretto.errors import Rejected
from lazaretto.tasks.unit import current_unit
from lazaretto.values.class_names import name_of, resolve
from lazaretto.values.codec import Codec

# These are a tool's or a validator's answer to the agent, and no failure.
ANSWERS = (
    ValidationError,
    exceptions.ApprovalRequired,
    exceptions.CallDeferred,
    exceptions.ModelRetry,
    exceptions.SkipToolExecution,
    exceptions.ToolFailed,
    exceptions.ToolFailedError,
    exceptions.ToolRetryError,
)

_ANY = Codec()


def encode(value: Any, annotation: Any = Any) -> Any:
    """Return `value` as the job of the running unit stores it."""
    return Codec(annotation, exact=current_unit()._opened().codec.is_exact).encode_exact(value)


def of_value(value: Any) -> dict[str, Any]:
    if isinstance(value, ModelResponse):  # in the format that Pydantic AI keeps readable
        return {"response": ModelMessagesTypeAdapter.dump_json([value]).decode()}
    return {"value": encode(value)}


def of_error(error: Exception) -> dict[str, Any]:
    if isinstance(error, ValidationError):
        found = error.errors(include_url=False, include_context=False)
        return {"invalid": error.title, "problems": [_problem(dict(each)) for each in found]}
    # Unlike `args`, these have an OSError's file name.
    args = _built_in_base(type(error)).__reduce__(error)[1]
    fields = {"args": encode([str(error)])}
    for name, value in {**vars(error), "args": args}.items():
        try:
            fields[name] = encode(value)
        except Rejected:
            # Of a failure, such as an HTTP error with its connection, the rest still serves.
            if isinstance(error, ANSWERS):
                raise
    kinds = [name_of(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    return {"raised": kinds, "fields": fields, "text": str(error)}


def _built_in_base(kind: type) -> Any:
    return next(each for each in kind.__mro__ if each.__module__ == "builtins")


def _problem(found: dict[str, Any]) -> Any:
    with suppress(Rejected):
        return encode(found)
    shown = to_jsonable_python(found["input"], fallback=repr)
    return encode(found | {"input": shown})


def replay(outcome: dict[str, Any]) -> Any:
    """Return or raise what the call did."""
    if "raised" in outcome:
        raise _error(outcome["raised"], outcome["fields"], outcome["text"])
    if "invalid" in outcome:
        details = [
            InitErrorDetails(
                type=PydanticCustomError(each["type"], each["msg"]),
                loc=each["loc"],
                input=each["input"],
            )
            for each in map(_ANY.decode, outcome["problems"])
        ]
        raise ValidationError.from_exception_data(outcome["invalid"], details)
    if "response" in outcome:
        return ModelMessagesTypeAdapter.validate_json(outcome["response"])[0]
    return _ANY.decode(outcome["value"])


def _error(kinds: list[str], fields: dict[str, Any], text: str) -> Exception:
    """Of the nearest class that can be found by its name, and that says the same."""
    values = {name: _ANY.decode(data) for name, data in fields.items()}
    args = values.pop("args")
    for name in kinds:
        with suppress(ImportError, AttributeError, ValueError, TypeError):
            kind = resolve(name)
            base = _built_in_base(kind)  # since the class's own `__init__` may take anything
            error: Exception = base.__new__(kind, *args)
            base.__init__(error, *args)
            vars(error).update(values)
            if isinstance(error, ANSWERS) or str(error) == text:
                return error
    return Exception(text)
