"""Values to JSON and back, by their annotated type."""

import copy
import functools
import hashlib
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)
from pydantic_core import from_json, to_json

from lazaretto.errors import Rejected
from lazaretto.model.tagged import TAG, is_tagged, untagged
from lazaretto.values import exact
from lazaretto.values.annotations import annotation_of, members, parts, type_name, unwrap
from lazaretto.values.comparing import LossError, difference, without_loss
from lazaretto.values.fields import has_fields
from lazaretto.values.plain import copier_for
from lazaretto.values.unknown import unknown_fields

_EXACT = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
# With no type to say that text was bytes, base64 would come back as a puzzle.
_UNTYPED = ConfigDict(ser_json_inf_nan="constants")
LARGEST_VALUE = 256 * 2**20
DEEPEST_VALUE = 100
# The JSON parser stops at 200 levels, so wrapping a value in the rest makes it enforce our limit.
_ROOM_IN_RECORD = 200 - DEEPEST_VALUE
_PLAIN = (int, bool, str, types.NoneType)
_WAY_OUT = "Return JSON data, or annotate the function with a model, a dataclass or bytes."
_VALIDATORS = (AfterValidator, BeforeValidator, PlainValidator, WrapValidator)
# In place of the annotation's digest, on a value that a person gave without knowing that.
_BY_HAND = "given"


class Codec:
    """Writes and reads the values of one annotation.

    With an annotation, a value comes back as it was written or is `Rejected`. With none, it comes
    back as JSON data: a tuple as a list, a date as text and a model as a dict.
    """

    def __init__(self, annotation: Any = Any) -> None:
        self.annotation = annotation = Any if annotation is object else annotation
        # Values of these types are their own JSON data, which spares pydantic's round trip.
        self._plain = frozenset(t for t in _PLAIN if annotation is t or annotation is Any)
        self._copy_plain = copier_for(annotation)

    @classmethod
    def for_output(cls, fn: Callable[..., Any]) -> "Codec":
        fn = unwrap(fn)
        if inspect.isclass(fn):
            return cls(fn)
        return cls(annotation_of(fn, "return"))

    def in_format(self, begun_in: int) -> "Codec":
        """Return the codec for the values of a job that was begun in this format."""
        return self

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

    @property
    def is_known(self) -> bool:
        """Whether pydantic can do anything with the annotation."""
        with suppress(PydanticUserError):
            return self._checker.pydantic_complete
        return False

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
        elif self._copy_plain and (copied := self._copy_plain(value)):
            return copied
        if isinstance(value, str | bytes):
            _check_size(value, len(value))
        try:
            checked = self.as_its_type(value)
        except PydanticUserError:
            raise Rejected(f"a {type_name(value)}, which cannot be stored. {_WAY_OUT}") from None
        try:
            return self._encode_plain(checked) if self.annotation is Any else self._keep(checked)
        except (ValueError, TypeError, RecursionError) as error:
            raise _unstorable(value, error) from None

    def encode_exact(self, value: Any) -> Any:
        """As `encode`, but `value` comes back as it is even with no annotation."""
        if self.annotation is not Any:
            return self.encode(value)
        try:
            return self._encode_tagged(value)[0]
        except (ValueError, TypeError, RecursionError) as error:
            raise _unstorable(value, error) from None

    @classmethod
    def encode_given(cls, value: Any) -> Any:
        """For a value from an operator. A model keeps its class, if a worker can find that."""
        if has_fields(type(value)):
            with suppress(Rejected):
                return cls().encode_exact(value) | {TAG: _BY_HAND}
        return cls().encode(value)

    def as_its_type(self, value: Any) -> Any:
        """As `convert`, but a conversion that would lose something is `Rejected`."""
        checked = self.convert(self._expendable(value))
        if self.annotation is Any:
            return checked
        if isinstance(checked, Iterator):
            return [*checked]
        try:
            return checked if self._has_validators else without_loss(value, checked)
        except LossError as loss:
            raise Rejected(
                f"a {type_name(value)}, which its type {self.name} would change: {loss}. "
                "Correct the value or the annotation."
            ) from None

    def _expendable(self, value: Any) -> Any:
        """A model's "after" validator runs again on a finished instance, and may change it."""
        with suppress(Exception):  # a generator cannot be copied
            return copy.deepcopy(value) if self._runs_code_after else value
        return value

    @functools.cached_property
    def _runs_code_after(self) -> bool:
        return bool(re.search("'function-(after|wrap)'", repr(self._checker.core_schema)))

    @functools.cached_property
    def _has_validators(self) -> bool:
        """Then whatever a conversion changes, the user has asked for."""
        return any(isinstance(each, _VALIDATORS) for each in parts(self.annotation))

    def _encode_plain(self, value: Any) -> tuple[Any, int]:
        text = self._dump(value)
        if b'"**********"' in text and "Secret" in repr(value):
            raise Rejected(
                f"a {type_name(value)} with a secret, which would be stored as stars. Return it "
                "without the secret."
            )
        data = _parsed(value, text)
        return {TAG: "", "value": data, "types": {}} if is_tagged(data) else data, len(text)

    def _keep(self, value: Any) -> tuple[Any, int]:
        try:
            text = self._dump(value)
            data = _parsed(value, text)
            changed = difference(value, self.read(data))
        except (ValueError, TypeError):
            return self._encode_tagged(value)
        if not (changed or is_tagged(data) or self._fits_another_member(value, data)):
            return data, len(text)
        try:
            return self._encode_tagged(value)
        except ValueError as error:
            raise ValueError(f"{changed}, and {error}" if changed else error) from None

    def _fits_another_member(self, value: Any, data: Any) -> bool:
        """Then only the order of the union tells them apart, and a deploy may change that."""
        for other in self._classes if len(self._classes) > 1 and has_fields(type(value)) else ():
            with suppress(ValueError, TypeError):
                if other is not type(value) and Codec(other).read(data) is not None:
                    return True
        return False

    @functools.cached_property
    def _classes(self) -> list[type]:
        kinds = members(self.annotation)
        return [each for each in kinds if isinstance(each, type) and has_fields(each)]

    def _encode_tagged(self, value: Any) -> tuple[Any, int]:
        writer = exact.Writer(Codec)
        written = writer.write_tagged(value, self.annotation)
        text = to_json({TAG: self._digest, "value": written, "types": writer.tags})
        data = _parsed(value, text)
        if changed := difference(value, self._restore(data)):
            raise Rejected(
                f"a {type_name(value)}, which cannot be stored as it is: {changed}. Return it "
                "without that, or change its type."
            )
        return data, len(text)

    @functools.cached_property
    def _digest(self) -> str:
        """Of the annotation, without the addresses that the names of its functions hold."""
        return hashlib.sha256(re.sub(r" at 0x\w+", "", self.name).encode()).hexdigest()[:8]

    def _dump(self, value: Any) -> bytes:
        dumped = self._adapter.dump_python(
            (value,), mode="json", by_alias=True, round_trip=True, warnings=False
        )
        return to_json(dumped[0])

    def decode(self, data: Any) -> Any:
        if type(data) in self._plain:
            return data
        try:
            return self._restore(data) if is_tagged(data) else self.read(data)
        except ValueError as error:
            why = _first_problem(error) if isinstance(error, ValidationError) else error
            raise Rejected(
                f"a {type_name(untagged(data))} does not fit {self.name} ({why})"
            ) from None

    def decode_given(self, data: Any) -> Any:
        """As `decode`, for what a person has typed: a field that the type lacks is a mistake."""
        value = self.decode(data)
        for name in unknown_fields(data, value) if not is_tagged(data) else ():
            raise Rejected(f"{self.shape} has no field {name!r}")
        return value

    def _restore(self, data: Any) -> Any:
        reader = exact.Reader(Codec, data["types"])
        if data[TAG] == self._digest:
            return reader.read(data["value"], self.annotation)
        # It was written under another annotation, to which it is now converted.
        try:
            if self.annotation is not Any:
                value = reader.read(data["value"], self.annotation)
                return self._checker.validate_python((value,), by_name=True)[0]
        except ValueError:
            # As plain data it could pass for another member of a union, or base64 for bytes.
            only_its_class = data["types"].get("", [""])[0] == "class"
            if not only_its_class or (data[TAG] != _BY_HAND and len(self._classes) > 1):
                raise
        return self.read(data["value"])

    def read(self, data: Any) -> Any:
        """What the annotation makes of JSON data. Raises `ValueError`."""
        if type(data) in self._plain:
            return data
        return self._adapter.validate_json(to_json([data]), by_name=True)[0]

    def write_unchanged(self, value: Any) -> Any:
        """JSON data of which `read` makes this very value. Raises `ValueError` if there is none."""
        try:
            data = from_json(self._dump(value))
            changed = difference(value, self.read(data))
        except (TypeError, PydanticUserError) as error:
            raise ValueError(str(error)) from None
        if changed or self._fits_another_member(value, data):
            raise ValueError(changed)
        return data

    def check(self, value: Any) -> None:
        """Raises `ValueError` unless `value` fits."""
        self._checker.validate_python((self._expendable(value),), by_name=True)

    def schema(self) -> Any:
        """The type as JSON Schema, where it has one."""
        with suppress(PydanticUserError):
            return TypeAdapter(self.annotation).json_schema() or None
        return None

    def plain(self, data: Any) -> Any:
        """`data` decoded, but with models and dataclasses as dicts."""
        # The annotation would cut a subclass down to its own fields.
        adapter = Codec()._adapter if is_tagged(data) else self._adapter
        return adapter.dump_python((self.decode(data),), warnings=False)[0]


def _parsed(value: object, text: bytes) -> Any:
    _check_size(value, len(text))
    room = _ROOM_IN_RECORD if len(text) > 2 * DEEPEST_VALUE else 0
    data = from_json(b"[" * room + text + b"]" * room)
    for _ in range(room):
        (data,) = data
    return data


def _unstorable(value: object, error: Exception) -> Rejected:
    if re.search("recursion (limit|depth)|depth exceeded", str(error)):
        return Rejected(
            f"a {type_name(value)} nested more than {DEEPEST_VALUE} deep, which cannot "
            "be stored. Flatten it."
        )
    return Rejected(
        f"a {type_name(value)}, which cannot be stored ({str(error)[:300]}). {_WAY_OUT}"
    )


def _check_size(value: object, size: int) -> None:
    if size > LARGEST_VALUE:
        raise Rejected(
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


def _first_problem(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    where = ".".join(str(part) for part in problem["loc"][1:])
    return f"{where}: {problem['msg']}" if where else problem["msg"]
