"""A job's arguments, from the caller to the job function.

They travel as Celery's JSON and are then converted by their annotations. One that would not
arrive as it was sent is stored a second time, in the way that outputs are.
"""

import inspect
import json
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from kombu.utils import json as celery_json
from pydantic_core import to_jsonable_python

from lazaretto.errors import Rejected, UsageError
from lazaretto.model.events import Call
from lazaretto.model.records import untagged
from lazaretto.values.annotations import annotation_of
from lazaretto.values.codec import Codec
from lazaretto.values.comparing import difference
from lazaretto.values.fields import unset_fields
from lazaretto.values.typed_numbers import Number

_JSON_TYPES = (Any, object, str, int, float, bool, None, types.NoneType, list, dict)
_JSON_HOLDERS = (list, dict, Sequence, Mapping, typing.Union, types.UnionType)

# An argument's position or keyword.
Slot = int | str


def to_data(value: Any) -> Any:
    """Celery's JSON, which keeps dates, decimals, UUIDs and bytes; pydantic's for the rest."""
    celery_default: Callable[[Any], Any] = celery_json.JSONEncoder().default

    def default(unknown: Any) -> Any:
        try:
            return celery_default(unknown)
        except TypeError:
            return to_jsonable_python(unknown)

    return json.loads(json.dumps(value, default=default))


def from_data(data: Any) -> Any:
    return celery_json.loads(json.dumps(data))


@lru_cache(256)
def without_job(fn: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(fn)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def stored_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, as_json: bool
) -> Call:
    """`as_json` says that a plain task would get JSON too, where it has no annotation."""
    data: dict[Slot, Any] = {}
    exact: dict[str, Any] = {}
    given: list[tuple[Slot, Any]] = [*enumerate(args), *kwargs.items()]
    for slot, value in given:
        name, codec = _parameter(fn, slot)
        try:
            if codec or not as_json:
                data[slot], kept = _both_forms(value, codec)
                exact |= {str(slot): kept[0]} if kept else {}
            else:
                data[slot] = to_data(value)
        except Rejected as error:
            why = str(error).partition(" Return ")[0]
            raise ValueError(f"{name} is {why}".rstrip(".")) from None
    return Call(
        args=[data[slot] for slot in range(len(args))],
        kwargs={slot: data[slot] for slot in kwargs},
        exact=exact,
    )


def with_their_numbers(fn: Callable[..., Any], typed: Sequence[Any]) -> list[Any]:
    """Return arguments typed at a terminal, with each number as its parameter takes it."""
    arguments = []
    for slot, value in enumerate(typed):
        name, codec = _parameter(fn, slot)
        is_text = fn.__annotations__.get(name) in (str, "str") and type(value) in (int, Number)
        if is_text:
            value = value.text if isinstance(value, Number) else str(value)
        arguments.append((codec or Codec()).with_its_numbers(value)[0])
    return arguments


def _both_forms(value: Any, codec: Codec | None) -> tuple[Any, list[Any]]:
    """Celery's JSON of `value`, and its exact form if that is needed."""
    try:
        wanted = codec.as_its_type(value) if codec else value
    except Rejected:
        # The worker parks the job with the reason, where a deploy can still put it right.
        return to_data(value), []
    data = []
    with suppress(TypeError, ValueError, Rejected):
        data.append(to_data(value))
        arrives = from_data(data[0])
        arrives = codec.convert(arrives) if codec else arrives
        if not difference(wanted, arrives) and unset_fields(wanted) == unset_fields(arrives):
            return data[0], []
    kept = (codec or Codec()).encode(wanted)
    return data[0] if data else untagged(kept), [kept]


class ArgumentChanges(NamedTuple):
    """What the worker's hooks, such as a base class's `__call__`, have done to the arguments."""

    added: Mapping[str, Any] = types.MappingProxyType({})
    removed: Collection[str] = ()
    # If the positional ones were changed: how many there are now, and each new one by its position.
    length: int | None = None
    replaced: Mapping[int, Any] = types.MappingProxyType({})


def arguments(
    fn: Callable[..., Any], call: Call, changes: ArgumentChanges | None = None
) -> inspect.BoundArguments:
    """The call's arguments for `fn`, with annotated models, paths and the like brought back."""
    added, removed, length, replaced = changes or ArgumentChanges()
    args = [
        replaced[slot] if slot in replaced else _arriving(fn, call, slot, call.args[slot])
        for slot in range(len(call.args) if length is None else length)
    ]
    kept = (pair for pair in call.kwargs.items() if pair[0] not in (*removed, *added))
    kwargs = {slot: _arriving(fn, call, slot, data) for slot, data in kept} | dict(added)
    try:
        return without_job(fn).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"The arguments do not fit {fn.__name__}: {error}.") from None


def _arriving(fn: Callable[..., Any], call: Call, slot: Slot, data: Any) -> Any:
    name, codec = _parameter(fn, slot)
    try:
        if str(slot) in call.exact:
            return (codec or Codec()).decode(call.exact[str(slot)], strict=False)
        if codec:
            return codec.as_its_type(from_data(data))
    except Rejected as error:
        raise Rejected(f"The argument {name} is {error}") from None
    return from_data(data)


def _parameter(fn: Callable[..., Any], slot: Slot) -> tuple[str, Codec | None]:
    """Its name, and a codec if its annotation asks for more than JSON data."""
    parameters = [*without_job(fn).parameters.values()]
    kind = inspect.Parameter
    if isinstance(slot, int):
        found = [each for each in parameters[slot : slot + 1] if each.kind < kind.VAR_POSITIONAL]
        found += (each for each in parameters if each.kind == kind.VAR_POSITIONAL)
    else:
        named = kind.POSITIONAL_OR_KEYWORD, kind.KEYWORD_ONLY
        found = [each for each in parameters if each.name == slot and each.kind in named]
        found += (each for each in parameters if each.kind == kind.VAR_KEYWORD)
    if not found:
        return str(slot), None
    with suppress(UsageError):  # then it is passed as Celery would pass it
        annotation = annotation_of(inspect.unwrap(fn), found[0].name)
        if not _is_json(annotation) and (codec := Codec(annotation)).is_known:
            return found[0].name, codec
    return found[0].name, None


def _is_json(annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    args = typing.get_args(annotation)
    if origin in (dict, Mapping) and args and args[0] not in (str, Any):
        return False
    return all(map(_is_json, args)) if origin in _JSON_HOLDERS else annotation in _JSON_TYPES
