"""Turns values into JSON and back, by their annotated type or by tags, and applies `verify=`."""

import copy
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import CoroutineType
from typing import Any, TypeVar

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

from lazaretto.errors import Rejected, Unverified
from lazaretto.model.records import TAG, is_tagged, untagged
from lazaretto.values.annotations import (
    annotation_of,
    classes_in,
    digest_of,
    field_types,
    first_problem,
    members,
    parts,
    type_name,
    unwrap,
)
from lazaretto.values.comparing import UNKNOWN, LossError, difference, first_change, without_loss
from lazaretto.values.exact import Reader, Writer
from lazaretto.values.fields import (
    has_fields,
    holds_named_tuple,
    unknown_fields,
    unset_fields,
    with_unset,
)
from lazaretto.values.prechecks import built_in_bytes, check_size, copier_for, refuse_if_huge
from lazaretto.values.typed_numbers import as_typed, for_type, has_digits, with_digits

T = TypeVar("T")

_EXACT = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
# With no type to say that text was bytes, base64 would come back as a puzzle.
_UNTYPED = ConfigDict(ser_json_inf_nan="constants")
DEEPEST_VALUE = 100
# The JSON parser stops at 200 levels, so wrapping a value in the rest makes it enforce our limit.
_ROOM_IN_RECORD = 200 - DEEPEST_VALUE
_PLAIN = (int, float, bool, str, types.NoneType)
_IN_JSON_ANNOTATIONS = (*_PLAIN, dict, list, Any, typing.Annotated, typing.Union, types.UnionType)
_WAY_OUT = "Return built-in types instead, or a model, dataclass or enum that workers can import."
_VALIDATORS = (AfterValidator, BeforeValidator, PlainValidator, WrapValidator)
# In place of the annotation's digest, on a value that a person gave without knowing that.
_BY_HAND = "given"


class Codec:
    """Writes and reads the values of one annotation.

    A value comes back as it was written, or is `Rejected`. One that is not of the annotated type is
    first converted to it, if that loses nothing.

    Args:
        annotation: The type of the values.
        exact: If false, values are converted as in a job of format 1. With no annotation they then
            come back as JSON data: a tuple as a list, a date as text and a model as a dict.
        known: Annotations whose classes a value may hold, even if those cannot be imported.
    """

    def __init__(
        self, annotation: Any = Any, *, exact: bool = True, known: Sequence[Any] = ()
    ) -> None:
        self.annotation = annotation = Any if annotation is object else annotation
        self.is_exact = exact
        self._known = known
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
        return _cached(_codec, self.annotation, begun_in > 1)

    def of_each(self) -> "Codec":
        """Return the codec for the items of this one's list, which may be optional."""
        kind = self.annotation
        if typing.get_origin(kind) in (typing.Union, types.UnionType):
            kinds = [each for each in typing.get_args(kind) if each is not types.NoneType]
            item = next(iter(typing.get_args(kinds[0])), Any) if len(kinds) == 1 else Any
            return self._like(item if item is Any else typing.Optional[item])  # noqa: UP045
        return self._like(next(iter(typing.get_args(kind)), Any))

    def _like(self, annotation: Any) -> "Codec":
        return _cached(_codec, annotation, self.is_exact)

    @property
    def shape(self) -> str:
        """Return the type's name, and the fields of the model or dataclass that it is or holds."""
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

    @functools.cached_property
    def name(self) -> str:
        return inspect.formatannotation(self.annotation)

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return _cached(_adapter, self.annotation, self.annotation is not Any)

    @functools.cached_property
    def _checker(self) -> TypeAdapter[Any]:
        # Text that a function returns where bytes are due is not base64.
        return _cached(_adapter, self.annotation, False)

    @property
    def is_known(self) -> bool:
        """Return whether pydantic can do anything with the annotation."""
        with suppress(PydanticUserError):
            return self._checker.pydantic_complete
        return False

    @property
    def takes_none(self) -> bool:
        return any(each in (Any, None, types.NoneType) for each in members(self.annotation))

    def convert(self, value: Any) -> Any:
        """Return `value` as the type, converted where pydantic can."""
        try:
            return self._checker.validate_python((value,), by_name=True)[0]
        except ValidationError as error:
            raise Rejected(
                f"a {type_name(value)}, which does not fit its type {self.name} "
                f"({first_problem(error)}). Correct the value or the annotation."
            ) from None

    def encode(self, value: Any) -> Any:
        """Return the JSON data for `value`. Raises `Rejected` unless that data also decodes."""
        return self.encode_sized(value)[0]

    def encode_sized(self, value: Any) -> tuple[Any, int]:
        """Return the JSON data for `value`, and about how many bytes it has."""
        if (kind := type(value)) in self._plain:
            if kind is not str:
                if value is None or -(2**63) <= value < 2**63:
                    return value, 8
            elif len(value) < 2**20 and value.isascii():
                return value, len(value)
        elif self._copy_plain and (copied := self._copy_plain(value)):
            return copied
        refuse_if_huge(value)
        try:
            if found := self._encode_json(value):
                return found
            if self.annotation is not Any:
                was_lazy = isinstance(value, Iterator)
                value = self.as_its_type(value)
                if was_lazy:
                    refuse_if_huge(value)
                data, size = self._keep(value)
            elif self.is_exact:
                data, size = self._encode_tagged(value)
            else:
                return self._encode_converted(value)
            if self.is_exact and (unset := unset_fields(value)):
                return self._beside(data, unset=unset), size + len(to_json(unset))
            return data, size
        except PydanticUserError:
            raise Rejected(f"a {type_name(value)}, which cannot be stored. {_WAY_OUT}") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise _unstorable(value, error) from None

    def encode_exact(self, value: Any) -> Any:
        """Encode `value` so that it keeps its types, even in format 1 with no annotation."""
        if self.is_exact or self.annotation is not Any:
            return self.encode(value)
        try:
            return self._encode_tagged(value)[0]
        except (ValueError, TypeError, RecursionError) as error:
            raise _unstorable(value, error) from None

    @classmethod
    def encode_given(cls, value: Any) -> Any:
        """Encode a value from an operator. A model keeps its class, if a worker can find that."""
        if has_fields(type(value)):
            with suppress(Rejected):
                return AS_JSON.encode_exact(value) | {TAG: _BY_HAND}
        with suppress(RecursionError):
            value = with_digits(value) or value
        if has_digits(value):
            return value | {"value": untagged(AS_JSON.encode(value["value"]))}
        return AS_JSON.encode(value)

    def with_its_numbers(self, data: Any) -> tuple[Any, bool]:
        """Return typed data with each number as this type wants it.

        See `typed_numbers.for_type`.
        """
        return for_type(data, lambda probed: self._checker.validate_python((probed,), by_name=True))

    def as_its_type(self, value: Any) -> Any:
        """Convert `value` to the type, or raise `Rejected` if that would lose something."""
        checked = self.convert(self._expendable(value))
        if self.annotation is Any:
            return checked
        if isinstance(checked, Iterator):
            return [*checked]
        if self._has_validators:
            return checked
        try:
            return without_loss(value, checked, exact=self.is_exact)
        except LossError as loss:
            raise Rejected(
                f"a {type_name(value)}, which its type {self.name} would change: {loss}. "
                "Correct the value or the annotation."
            ) from None

    def _expendable(self, value: Any) -> Any:
        """Return a copy of `value` if an "after" validator would run on it again and change it."""
        with suppress(Exception):  # a generator cannot be copied
            return copy.deepcopy(value) if self._runs_code_after else value
        return value

    @functools.cached_property
    def _runs_code_after(self) -> bool:
        return bool(re.search("'function-(after|wrap)'", repr(self._checker.core_schema)))

    @functools.cached_property
    def _has_iterators(self) -> bool:
        return "'generator'" in repr(self._checker.core_schema)

    @functools.cached_property
    def _has_validators(self) -> bool:
        """Then whatever a conversion changes, the user has asked for."""
        return any(isinstance(each, _VALIDATORS) for each in parts(self.annotation))

    def _encode_json(self, value: Any) -> tuple[Any, int] | None:
        """Return a copy of `value` with its size, if it is JSON data that fits the annotation."""
        if type(value) is str and str in self._plain:
            return value, len(to_json(value))
        if type(value) not in (dict, list, *_PLAIN) or not self._is_json:
            return None
        if not (before := built_in_bytes(value)):
            return None
        try:
            data = _parsed(value, text := to_json(value))
            if self.annotation is not Any:
                data = self._checker.validator.validate_python((data,), strict=True)[0]
        except ValueError:
            return None
        # A TypedDict puts its keys in its own order, and NaN does not equal itself.
        if not ((not self._typed_dicts and data == value) or built_in_bytes(data) == before):
            return None
        if is_tagged(data):
            return (_wrapped(data), len(text)) if self.annotation is Any else None
        return data, len(text)

    def _encode_converted(self, value: Any) -> tuple[Any, int]:
        text = self._dump(value)
        if b'"**********"' in text and "Secret" in repr(value):
            raise Rejected(
                f"a {type_name(value)} with a secret, which would be stored as stars. Return it "
                "without the secret."
            )
        data = _parsed(value, text)
        return _wrapped(data) if is_tagged(data) else data, len(text)

    def _keep(self, value: Any) -> tuple[Any, int]:
        try:
            text = self._dump(value)
            data = _parsed(value, text)
            changed = difference(value, self.read(data, strict=False), exact=self.is_exact)
        except (ValueError, TypeError):
            return self._encode_tagged(value)
        if not (changed or is_tagged(data) or self._is_ambiguous(value, data)):
            is_typed = self.is_exact and (type(value) is not type(data) or difference(value, data))
            return self._beside(data, typed=True) if is_typed else data, len(text)
        try:
            return self._encode_tagged(value)
        except ValueError as error:
            raise ValueError(f"{changed}, and {error}" if changed else error) from None

    def _beside(self, data: Any, **facts: Any) -> Any:
        return (data if is_tagged(data) else {TAG: self.digest, "value": data}) | facts

    def _is_ambiguous(self, value: Any, data: Any) -> bool:
        """Return whether `data` rests on the order of a union or of a named tuple's fields."""
        if self._has_named_tuples and holds_named_tuple(value):
            return True
        for other in self._members if len(self._members) > 1 and has_fields(type(value)) else ():
            with suppress(ValueError, TypeError):
                if (
                    other is not type(value)
                    and self._like(other).read(data, strict=False) is not None
                ):
                    return True
        return False

    @functools.cached_property
    def _members(self) -> list[type]:
        kinds = members(self.annotation)
        return [each for each in kinds if isinstance(each, type) and has_fields(each)]

    @functools.cached_property
    def _classes(self) -> list[type]:
        return [kind for each in (self.annotation, *self._known) for kind in classes_in(each)]

    @functools.cached_property
    def _typed_dicts(self) -> list[type]:
        return [each for each in classes_in(self.annotation) if hasattr(each, "__total__")]

    @functools.cached_property
    def _is_json(self) -> bool:
        """Return whether the annotation names only JSON's types, and runs no code of the user's."""
        others = {*classes_in(self.annotation)} - {*_IN_JSON_ANNOTATIONS, *self._typed_dicts}
        return not others and "'function" not in repr(self._checker.core_schema)

    @functools.cached_property
    def _takes_anything(self) -> bool:
        """Return whether any part of the annotation takes JSON data of any type as it is."""
        return any(each in (Any, object, dict, list, tuple) for each in parts(self.annotation))

    @functools.cached_property
    def _only_checks(self) -> bool:
        """Return whether strict validation leaves all JSON data as it is."""
        return self._copy_plain is not None and float not in self._classes

    @functools.cached_property
    def _has_named_tuples(self) -> bool:
        return self.is_exact and any(hasattr(each, "_fields") for each in self._classes)

    def _encode_tagged(self, value: Any) -> tuple[Any, int]:
        writer = Writer(self._like, exact=self.is_exact)
        written = writer.write_tagged(value, self.annotation)
        text = to_json({TAG: self.digest, "value": written, "types": writer.tags})
        data = _parsed(value, text)
        if self.is_exact and self.annotation is not Any and writer.needs_annotation:
            data = self._beside(data, typed=True)
        if changed := difference(value, self._restore(data, strict=True), exact=self.is_exact):
            raise Rejected(
                f"a {type_name(value)}, which cannot be stored as it is: {changed}. Return it "
                "without that, or change its type."
            )
        return data, len(text)

    @functools.cached_property
    def digest(self) -> str:
        """Return a hash of the annotation.

        A `TypedDict` has no tag of its own, so its fields count.
        """
        return digest_of(self.annotation, *map(field_types, self._typed_dicts))

    def _dump(self, value: Any) -> bytes:
        dumped = self._adapter.dump_python(
            (value,), mode="json", by_alias=True, round_trip=True, warnings=False
        )
        return to_json(dumped[0])

    def decode(self, data: Any, *, strict: bool = True) -> Any:
        """Return the value that was stored as `data`, in any format.

        Raises `Rejected` if it does not fit the type. With `strict`, it does not if any part of it
        would be dropped or changed. Without, it is converted, as data from outside has to be.
        """
        if type(data) in self._plain:
            return data
        try:
            if has_digits(data):
                given, is_untold = self.with_its_numbers(as_typed(data))
                return self.convert(given) if is_untold else self.read(given, strict=False)
            if is_tagged(data):
                value = self._restore(data, strict=strict)
                return with_unset(value, data["unset"]) if "unset" in data else value
            return self.read(data, strict=strict)
        except ValueError as error:
            wanted = "the type that it was stored from" if self.name == "Any" else self.name
            raise Rejected(
                f"a {type_name(untagged(data))} does not fit {wanted} ({first_problem(error)})"
            ) from None

    def decode_given(self, data: Any) -> Any:
        """Decode what a person has typed, in which a field that the type lacks is a mistake."""
        value = self.decode(data, strict=False)
        is_typed = has_digits(data) or not is_tagged(data)
        for name in unknown_fields(untagged(data), value) if is_typed else ():
            raise Rejected(f"{self.shape} has no field {name!r}")
        return value

    def _restore(self, data: Any, *, strict: bool) -> Any:
        if strict and "typed" in data and self._takes_anything and data[TAG] != self.digest:
            raise ValueError("its types were given by an annotation that has been taken away")
        if not data.get("types"):
            return self.read(data["value"], strict=strict)
        reader = Reader(self._like, data["types"], self._classes, strict=strict)
        # Format 1 has the digest of the annotation's name alone.
        if data[TAG] == self.digest or data[TAG] == digest_of(self.annotation):
            return reader.read(data["value"], self.annotation)
        try:
            return self.adopt(reader.read(data["value"], self.annotation), strict=strict)
        except ValueError:
            # As plain data it could pass for another member of a union, or base64 for bytes.
            only_its_class = data["types"].get("", [""])[0] == "class"
            if self.annotation is Any:
                may_be_data = data[TAG] == _BY_HAND
            else:
                may_be_data = only_its_class and (data[TAG] == _BY_HAND or len(self._members) < 2)
            if not may_be_data:
                raise
        return self.read(data["value"], strict=strict)

    def read(self, data: Any, *, strict: bool) -> Any:
        """Return what the annotation makes of JSON data. Raises `ValueError`."""
        if type(data) in self._plain:
            return data
        if self.annotation is Any:
            return from_json(to_json(data))
        text = to_json([data])
        if strict and self._is_json:
            # Strict, since `==` takes true for 1.
            try:
                value = self._adapter.validator.validate_json(text, strict=True)[0]
                if self._only_checks or value == data:
                    return value
            except ValidationError:
                pass
        value = self._adapter.validate_json(text, by_name=True)[0]
        if strict:
            self._check_unchanged(data, text, value)
        return value

    def _check_unchanged(self, data: Any, text: bytes, value: Any) -> None:
        if self._has_iterators:  # which writing would use up
            value = self.read(data, strict=False)
        written = UNKNOWN
        with suppress(ValueError, TypeError):
            again = self._adapter.serializer.to_json(
                (value,), by_alias=True, round_trip=True, warnings=False
            )
            if again == text:
                return
            [written] = from_json(again)
        if change := first_change(data, value, written):
            raise ValueError(change)

    def adopt(self, value: Any, *, strict: bool) -> Any:
        """Convert a value that was stored under another annotation. Raises `ValueError`."""
        converted = self._checker.validate_python((self._expendable(value),), by_name=True)[0]
        if strict and (change := first_change(value, converted)):
            raise ValueError(change)
        return without_loss(value, converted) if strict else converted

    def write_unchanged(self, value: Any) -> Any:
        """JSON data of which `read` makes this very value. Raises `ValueError` if there is none."""
        try:
            data = from_json(self._dump(value))
            changed = difference(value, self.read(data, strict=False), exact=self.is_exact)
        except (TypeError, PydanticUserError) as error:
            raise ValueError(str(error)) from None
        if changed or self._is_ambiguous(value, data):
            raise ValueError(changed)
        return data

    def schema(self) -> Any:
        """Return the type as JSON Schema, or None if it has none."""
        with suppress(PydanticUserError):
            return TypeAdapter(self.annotation).json_schema() or None
        return None

    def plain(self, value: Any) -> Any:
        """Return `value` with its models and dataclasses as dicts."""
        return self._adapter.dump_python((value,), warnings=False)[0]


# For what is only shown or hashed, and so need not come back.
AS_JSON = Codec(exact=False)


def _wrapped(data: Any) -> Any:
    """Return what is stored for JSON data that looks like a tagged value."""
    return {TAG: "", "value": data, "types": {}}


def _parsed(value: object, text: bytes) -> Any:
    check_size(value, len(text))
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
    why = "" if str(error) == f"a {type_name(value)} cannot be stored" else f" ({error!s:.300})"
    return Rejected(f"a {type_name(value)}, which cannot be stored{why}. {_WAY_OUT}")


def _cached(make: Callable[[Any, bool], T], annotation: Any, option: bool) -> T:
    try:
        hash(annotation)
    except TypeError:
        return make(annotation, option)
    # `int | str` equals `str | int`, but pydantic does not treat them alike.
    made: T = _made_once(make, annotation, repr(annotation), option)
    return made


@functools.lru_cache(maxsize=1024)
def _made_once(make: Any, annotation: Any, spelling: str, option: bool) -> Any:
    return make(annotation, option)


def _codec(annotation: Any, is_exact: bool) -> Codec:
    return Codec(annotation, exact=is_exact)


def _adapter(annotation: Any, base64: bool) -> TypeAdapter[Any]:
    # Inside a tuple, because pydantic takes no config for a bare dataclass or TypedDict.
    return TypeAdapter(tuple[annotation], config=_EXACT if base64 else _UNTYPED)


def check_with_verify(verify: Callable[[Any], object], codec: Codec, data: Any) -> None:
    """Raise `Unverified` unless the stored copy of an output passes its `verify=`."""
    try:
        verdict = verify(codec.decode(data))
        if type(verdict) is CoroutineType:
            verdict.close()
            raise TypeError("verify= must be a plain function, not async")
        passed = bool(verdict)
    except Exception as error:
        why = f"verify= raised {type(error).__name__}: {error}"
        raise Unverified(why, untagged(data)) from error
    if not passed:
        raise Unverified("verify= rejected the output.", untagged(data))
