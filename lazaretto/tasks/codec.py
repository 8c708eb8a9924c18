"""Values to JSON and back, by their annotated type."""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from lazaretto.errors import Rejected, UsageError

_EXACT = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
# With no type to say that text was bytes, base64 would come back as a puzzle.
_UNTYPED = ConfigDict(ser_json_inf_nan="constants")
LARGEST_VALUE = 256 * 2**20
DEEPEST_VALUE = 100
# The JSON parser stops at 200 levels, so wrapping a value in the rest makes it enforce our limit.
_ROOM_IN_RECORD = 200 - DEEPEST_VALUE
_PLAIN = (int, bool, str, types.NoneType)
_WAY_OUT = "Return JSON data, or annotate the function with a model, a dataclass or bytes."


class Codec:
    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation
        # Values of these types are their own JSON data, which spares pydantic's round trip.
        self._plain = frozenset(t for t in _PLAIN if annotation is t or annotation is Any)

    @classmethod
    def for_output(cls, fn: Callable[..., Any]) -> "Codec":
        fn = unwrap(fn)
        if inspect.isclass(fn):
            return cls(fn)
        return cls(annotation_of(fn, "return"))

    def of_each(self) -> "Codec":
        """For the items of the list that this one is for, which may be optional."""
        kind = self.annotation
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            kinds = [each for each in typing.get_args(kind) if each is not types.NoneType]
            item = next(iter(typing.get_args(kinds[0])), Any) if len(kinds) == 1 else Any
            return Codec(item if item is Any else typing.Optional[item])  # noqa: UP045
        return Codec(next(iter(typing.get_args(kind)), Any))

    @property
    def shape(self) -> str:
        """The type's name, and the fields of the model or dataclass that it is or holds."""
        for kind in (self.annotation, *typing.get_args(self.annotation)):
            if fields := getattr(kind, "model_fields", None):
                kinds = {name: field.annotation for name, field in fields.items()}
            elif not (kinds := getattr(kind, "__annotations__", {})):
                continue
            shown = (
                f"{name}: {each if isinstance(each, str) else inspect.formatannotation(each)}"
                for name, each in kinds.items()
            )
            return f"{self.name} {{{', '.join(shown)}}}"[:400]
        return self.name

    @property
    def name(self) -> str:
        return inspect.formatannotation(self.annotation)

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return _adapter(self.annotation, base64=self.annotation is not Any)

    @functools.cached_property
    def _checker(self) -> TypeAdapter[Any]:
        # Text that a function returns where bytes are due is not base64.
        return _adapter(self.annotation, base64=False)

    def convert(self, value: Any) -> Any:
        """`value` as the type, converted where pydantic can."""
        try:
            return self._checker.validate_python((value,), by_name=True)[0]
        except ValidationError as error:
            raise Rejected(
                f"a {type_name(value)}, which does not fit its type {self.name} "
                f"({_first_problem(error)}). Correct the value or the annotation."
            ) from None

    def encode(self, value: Any) -> Any:
        """The JSON data for `value`. Raises `Rejected` unless that data also decodes."""
        return self.encode_sized(value)[0]

    def encode_sized(self, value: Any) -> tuple[Any, int]:
        """As `encode`, with about how many bytes the JSON has."""
        if (kind := type(value)) in self._plain:
            if kind is not str:
                if value is None or -(2**63) <= value < 2**63:
                    return value, 8
            elif len(value) < 2**20 and value.isascii():
                return value, len(value)
        if isinstance(value, str | bytes):
            _check_size(value, len(value))
        try:
            checked = (self.convert(value),)
        except PydanticUserError:
            raise Rejected(f"a {type_name(value)}, which cannot be stored. {_WAY_OUT}") from None
        try:
            dumped = self._adapter.dump_python(
                checked, mode="json", by_alias=True, round_trip=True, warnings=False
            )
            text = to_json(dumped[0])
            _check_size(value, len(text))
            room = _ROOM_IN_RECORD if len(text) > 2 * DEEPEST_VALUE else 0
            data = from_json(b"[" * room + text + b"]" * room)
            for _ in range(room):
                (data,) = data
            copy = self.decode(data)
        except _TooLarge:
            raise
        except (ValueError, TypeError, Rejected) as error:
            if "recursion limit" in str(error) or "depth exceeded" in str(error):
                raise Rejected(
                    f"a {type_name(value)} nested more than {DEEPEST_VALUE} deep, which cannot "
                    "be stored. Flatten it."
                ) from None
            raise Rejected(
                f"a {type_name(value)}, which cannot be stored ({str(error)[:200]}). {_WAY_OUT}"
            ) from None
        if b'"**********"' in text and copy != checked[0] and "Secret" in repr(checked):
            raise Rejected(f"a {type_name(value)} with a secret, which would be stored as stars.")
        return data, len(text)

    def decode(self, data: Any) -> Any:
        if type(data) in self._plain:
            return data
        try:
            return self._adapter.validate_json(to_json([data]), by_name=True)[0]
        except ValidationError as error:
            raise Rejected(
                f"a {type_name(data)} does not fit {self.name} ({_first_problem(error)})"
            ) from None

    def schema(self) -> Any:
        """The type as JSON Schema, where it has one."""
        with suppress(PydanticUserError):
            return TypeAdapter(self.annotation).json_schema() or None
        return None

    def plain(self, data: Any) -> Any:
        """`data` decoded, but with models and dataclasses as dicts."""
        return self._adapter.dump_python((self.decode(data),), warnings=False)[0]


class _TooLarge(Rejected):
    pass


def _check_size(value: object, size: int) -> None:
    if size > LARGEST_VALUE:
        raise _TooLarge(
            f"a {type_name(value)} of {size // 2**20} MiB, past the limit of "
            f"{LARGEST_VALUE // 2**20} MiB. Save it yourself, and return where it is."
        )


def _adapter(annotation: Any, *, base64: bool) -> TypeAdapter[Any]:
    try:
        hash(annotation)
    except TypeError:
        return _build.__wrapped__(annotation, "", base64)
    # `int | str` equals `str | int`, but pydantic does not treat them alike.
    return _build(annotation, repr(annotation), base64)


@functools.lru_cache(maxsize=256)
def _build(annotation: Any, spelling: str, base64: bool) -> TypeAdapter[Any]:
    # Inside a tuple, because pydantic takes no config for a bare dataclass or TypedDict.
    return TypeAdapter(tuple[annotation], config=_EXACT if base64 else _UNTYPED)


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


def type_name(value: object) -> str:
    kind = type(value)
    plain = kind.__module__ == "builtins" or isinstance(value, BaseModel)
    return kind.__qualname__ if plain else f"{kind.__module__}.{kind.__qualname__}"


def _first_problem(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    where = ".".join(str(part) for part in problem["loc"][1:])
    return f"{where}: {problem['msg']}" if where else problem["msg"]
