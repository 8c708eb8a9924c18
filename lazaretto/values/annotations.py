"""Reading type annotations, and naming types for people."""

import dataclasses
import functools
import hashlib
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, ValidationError

from lazaretto.errors import UsageError


def unwrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function that holds the annotations of `fn`."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn)
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__


def annotation_of(fn: Callable[..., Any], name: str) -> Any:
    """One annotation, resolved alone: the others may name things imported only for typing."""
    annotation = getattr(fn, "__annotations__", {}).get(name, Any)
    scope: dict[str, Any] = {}
    if inspect.isfunction(fn) and fn.__closure__:
        with suppress(ValueError):
            scope = dict(inspect.getclosurevars(fn).nonlocals)
    scope |= {each.__name__: each for each in getattr(fn, "__type_params__", ())}

    def holder() -> None: ...

    holder.__annotations__ = {name: annotation}
    try:
        hints = typing.get_type_hints(holder, getattr(fn, "__globals__", {}), scope, True)
    except NameError as error:
        raise UsageError(
            f"The annotation {annotation!r} of {fn.__qualname__} cannot be resolved ({error}). "
            "Define the type at module level, or pass it to the stage as returns=."
        ) from None
    return hints[name]


def members(annotation: Any) -> list[Any]:
    """The types that a value may have: those of a union, or else the one. Without `Annotated`."""
    origin = typing.get_origin(annotation)
    args = typing.get_args(annotation)
    if origin is Annotated:
        return members(args[0])
    if origin in (typing.Union, types.UnionType):
        return [member for each in args for member in members(each)]
    return [annotation]


def parts(annotation: Any) -> Iterator[Any]:
    """The annotation, and all that stands in its brackets, however deep."""
    yield annotation
    for each in typing.get_args(annotation):
        yield from parts(each)


@functools.lru_cache(maxsize=256)
def field_types(kind: type) -> dict[str, Any]:
    """Of a model, a dataclass, a named tuple or a `TypedDict`. `Any` where that cannot be told."""
    if issubclass(kind, BaseModel):
        return {name: field.rebuild_annotation() for name, field in kind.model_fields.items()}
    hints: dict[str, Any] = {}
    with suppress(NameError):
        hints = typing.get_type_hints(kind, include_extras=True)
    if dataclasses.is_dataclass(kind):
        return {field.name: hints.get(field.name, Any) for field in dataclasses.fields(kind)}
    return {name: hints.get(name, Any) for name in getattr(kind, "_fields", hints)}


def classes_in(annotation: Any) -> list[type]:
    """Return the classes that the annotation names, and those of their fields, however deep."""
    found: list[type] = []
    left = [annotation]
    while left:
        for each in parts(left.pop()):
            kind = typing.get_origin(each) or each
            if isinstance(kind, type) and kind is not object and kind not in found:
                found.append(kind)
                with suppress(TypeError):  # a class's hints may be anything
                    left += field_types(kind).values()
    return found


def digest_of(*annotations: Any) -> str:
    """Return a short hash of annotations, without the addresses in their functions' names."""
    text = "".join(map(inspect.formatannotation, annotations))
    return hashlib.sha256(re.sub(r" at 0x\w+", "", text).encode()).hexdigest()[:8]


def shape_of(data: Any, depth: int = 2) -> str:
    """Of JSON data, without its content."""
    if isinstance(data, dict) and depth:
        fields = (
            f"{name[:40]}: {shape_of(each, depth - 1)}" for name, each in [*data.items()][:20]
        )
        return f"{{{', '.join(fields)}}}"[:300]
    if isinstance(data, list) and data and depth:
        return f"list[{shape_of(data[0], depth - 1)}]"
    return "None" if data is None else type(data).__name__


def first_problem(error: ValueError) -> str:
    """Say why a value does not fit. It was validated inside a tuple, as a `Codec` does it."""
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors(include_input=False)[0]
    where = ".".join(str(part) for part in problem["loc"][1:])
    return f"{where}: {problem['msg']}" if where else problem["msg"]


def type_name(value: object) -> str:
    kind = type(value)
    plain = kind.__module__ == "builtins" or isinstance(value, BaseModel)
    return kind.__qualname__ if plain else f"{kind.__module__}.{kind.__qualname__}"
