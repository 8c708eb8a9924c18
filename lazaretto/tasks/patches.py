"""Turning an operator's JSON into the arguments of a unit."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError

from lazaretto.errors import Rejected, UsageError
from lazaretto.tasks.sources.base import Source
from lazaretto.tasks.values.annotations import annotation_of, type_name, unwrap
from lazaretto.tasks.values.codec import Codec

_JSON = (str, int, float, bool, list, dict, type(None), Source)


def patched(
    fn: Callable[..., Any], old: tuple[Any, ...], data: Any, due: Any = Any
) -> tuple[Any, ...]:
    """`data` is the one argument, or a list of them all. Each becomes the type that is due.

    That is `due`, if the source says; else what `fn` is annotated with; else the old one's type.
    """
    if isinstance(due, type) and issubclass(due, dict):
        return (due(_converted(dict[str, Any], old[0], data)),)
    if due is not Any:
        return (_converted(due, old[0], data),)
    values = [data] if len(old) == 1 else data
    if not isinstance(values, list) or len(values) != len(old):
        raise Rejected(f"The patch is refused: give a list of this step's {len(old)} arguments.")
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a builtin has no signature
        names = [*inspect.signature(fn).parameters]
    names += [""] * len(old)
    return tuple(map(lambda *each: _argument(fn, *each), names, old, values))


def _argument(fn: Callable[..., Any], name: str, old: Any, value: Any) -> Any:
    kind = Any
    with suppress(UsageError):
        kind = annotation_of(unwrap(fn), name)
    if kind is Any and not isinstance(old, _JSON):
        kind = type(old)
    return _converted(kind, old, value)


def _converted(kind: Any, old: Any, value: Any) -> Any:
    try:
        return Codec(kind).convert(value)
    except PydanticUserError:
        why = f"the input is a {type_name(old)}, which JSON cannot describe. Use supply or skip."
    except Rejected as error:
        why = f"it is {error}".removesuffix(" Correct the value or the annotation.")
    raise Rejected(f"The patch is refused: {why}")
