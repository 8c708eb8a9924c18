"""Writes a value as JSON data with its types, where the data alone would bring back another.

The annotation still reads every part that it can. Each other part has a tag, under a path of
positions such as `/0/2`:

    "json"                            the data is the value
    "bytes", "Decimal", ...           text that stands for one of `_WRITTEN_AS_TEXT`
    ["datetime", zone, name, fold]    ISO text, and what that does not say. Also for "time".
    "list", "set", "dict", ...        that container of the parts below
    ["deque", maxlen]                 a deque of the parts below
    ["dict", keys]                    a dict with these keys, which are not all text
    ["class", name]                   what that class makes of the data
    ["member", name]                  the member of that enum which the data names
    ["fields", name, private, types]  that class, put together from the parts below. `types` has a
                                      digest of the annotation of each field that has a tag.
    ["subclass", name, tag, private, factory]
                                      that class, made from what the inner tag gives. `factory`
                                      names that of a defaultdict.

Format 1 has no `types`, and a plain "datetime", whose text ends with its zone in brackets.
"""

import base64
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, Protocol
from zoneinfo import ZoneInfo

from pydantic import BaseModel, PydanticUserError
from pydantic_core import to_json

from lazaretto.values.annotations import classes_in, field_types, first_problem, members, type_name
from lazaretto.values.class_names import name_of, resolve
from lazaretto.values.comparing import base_of, difference, zone_of
from lazaretto.values.fields import assemble, has_fields, private_fields, public_fields
from lazaretto.values.prechecks import JSON_SCALARS

Tags = dict[str, Any]


class Annotation(Protocol):
    """What pydantic can do with one annotation. Each method raises `ValueError` if it cannot."""

    @property
    def digest(self) -> str: ...

    def write_unchanged(self, value: Any) -> Any: ...

    def read(self, data: Any, *, strict: bool) -> Any: ...

    def adopt(self, value: Any, *, strict: bool) -> Any: ...


def _read_datetime(text: str, zone: str | None = None) -> datetime:
    stamp, _, in_brackets = text.removesuffix("]").partition("[")
    moment = datetime.fromisoformat(stamp)
    if not (zone := zone or in_brackets):
        return moment
    # By the clock's reading: a time that daylight saving skips would otherwise be moved.
    readings = [moment.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1)]
    fitting = (each for each in readings if each.utcoffset() == moment.utcoffset())
    return next(fitting, moment.astimezone(ZoneInfo(zone)))


def _read_moment(kind: str, text: str, zone: str | None, name: str | None, fold: int) -> Any:
    moment: Any = _read_datetime(text, zone) if kind == "datetime" else time.fromisoformat(text)
    if zone or name:
        given = ZoneInfo(zone) if zone else timezone(moment.utcoffset(), str(name))
        moment = moment.replace(tzinfo=given)
    return moment.replace(fold=1) if fold else moment


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()


_WRITTEN_AS_TEXT: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (_base64, base64.urlsafe_b64decode),
    "bytearray": (_base64, lambda text: bytearray(base64.urlsafe_b64decode(text))),
    "Decimal": (str, Decimal),
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}


class Writer:
    """Writes one value, and gathers its `tags`. Raises `ValueError` for a part that it cannot.

    Without `exact`, a subclass of a built-in type is written as its base.
    """

    def __init__(self, annotation: Callable[[Any], Annotation], *, exact: bool) -> None:
        self._annotation = annotation
        self._exact = exact
        self.tags: Tags = {}
        # Whether a part without a tag is more than its JSON data.
        self.needs_annotation = False

    def write(self, value: Any, declared: Any, path: str = "") -> Any:
        if declared is Any and type(value) in JSON_SCALARS:
            return value
        if declared is not Any:
            with suppress(ValueError):
                data = self._annotation(declared).write_unchanged(value)
                self.needs_annotation = self.needs_annotation or bool(difference(value, data))
                return data
        return self.write_tagged(value, declared, path)

    def write_tagged(self, value: Any, declared: Any, path: str = "") -> Any:
        kind = base_of(value)
        tags_before = len(self.tags)
        tag, data = self._write_as(kind, value, declared, path)
        if self._exact and kind is not type(value):
            private = self._write_private(getattr(value, "__dict__", {}), path)
            tag = ["subclass", name_of(type(value)), tag, private, _factory_of(value)]
        is_json = declared is Any and tag in ("list", "dict") and len(self.tags) == tags_before
        if not is_json:
            self.tags[path] = tag
        return data

    def _write_as(self, kind: type, value: Any, declared: Any, path: str) -> tuple[Any, Any]:
        if kind in JSON_SCALARS:
            return "json", value
        if kind in (bytes, bytearray, Decimal):
            return kind.__name__, _WRITTEN_AS_TEXT[kind.__name__][0](value)
        if kind in (datetime, time):
            zone, name = zone_of(value)
            more = [name, value.fold] if self._exact else [None, 0]
            return [kind.__name__, zone, *more], value.isoformat()
        if kind is timedelta:  # A subclass has a tag of its own, around this one.
            value = timedelta(value.days, value.seconds, value.microseconds)
        if kind is dict:
            return self._write_dict(value, declared, path)
        if kind not in _SEQUENCES.values():
            return self._write_instance(value, kind, path)
        data = [
            self.write(each, _item_type(declared, kind, index), f"{path}/{index}")
            for index, each in enumerate(value)
        ]
        return ["deque", value.maxlen] if kind is deque and self._exact else kind.__name__, data

    def _write_dict(self, value: Mapping[Any, Any], declared: Any, path: str) -> tuple[Any, Any]:
        keys = [self.write(key, Any, f"{path}/k{index}") for index, key in enumerate(value)]
        data: dict[str, Any] = {}
        for index, (key, each) in enumerate(value.items()):
            name = keys[index] if isinstance(keys[index], str) else to_json(keys[index]).decode()
            while name in data:  # as for 1 and "1"
                name += "'"
            data[name] = self.write(each, _item_type(declared, dict, key), f"{path}/{index}")
        return "dict" if all(type(key) is str for key in value) else ["dict", keys], data

    def _write_instance(self, value: Any, kind: type, path: str) -> tuple[Any, Any]:
        with suppress(ValueError):
            return ["class", name_of(kind)], self._annotation(kind).write_unchanged(value)
        if isinstance(value, Enum):
            return ["member", name_of(kind)], value.name
        if not has_fields(kind):
            secret = "Secret" in kind.__name__
            fault = "would be stored as stars" if secret else "cannot be stored"
            raise ValueError(f"a {type_name(value)} {fault}")
        fields = public_fields(value)
        for name, field in kind.model_fields.items() if issubclass(kind, BaseModel) else ():
            if field.exclude:  # its author does not want it written anywhere
                del fields[name]
        data = {
            name: self.write(each, field_types(kind).get(name, Any), f"{path}/{index}")
            for index, (name, each) in enumerate(fields.items())
        }
        fresh = private_fields(assemble(kind, public_fields(value), {}))
        private = {
            name: each
            for name, each in private_fields(value).items()
            if name not in fresh or difference(each, fresh[name], exact=self._exact)
        }
        types = {
            name: self._annotation(field_types(kind).get(name, Any)).digest
            for index, name in enumerate(fields)
            if f"{path}/{index}" in self.tags
        }
        return ["fields", name_of(kind), self._write_private(private, path), types], data

    def _write_private(self, private: dict[str, Any], path: str) -> dict[str, Any]:
        return {name: self.write(each, Any, f"{path}/.{name}") for name, each in private.items()}


class Reader:
    """Reads what a `Writer` wrote. Raises `ValueError` for data that today's types do not fit.

    With `strict`, they do not fit if they would drop or change any of it. `classes` are found even
    if they cannot be imported.
    """

    def __init__(
        self,
        annotation: Callable[[Any], Annotation],
        tags: Tags,
        classes: Sequence[type],
        *,
        strict: bool,
    ) -> None:
        self._annotation = annotation
        self._tags = tags
        self._classes = classes
        self._strict = strict

    def read(self, data: Any, declared: Any, path: str = "") -> Any:
        if path in self._tags:
            return self._read_as(self._tags[path], data, declared, path)
        if declared is Any and type(data) in JSON_SCALARS:
            return data
        return self._annotation(declared).read(data, strict=self._strict)

    def _read_as(self, tag: Any, data: Any, declared: Any, path: str) -> Any:
        match tag:
            case "json":
                return data
            case "dict":
                return self._read_dict([*data], data, declared, path)
            case "datetime":
                return _read_datetime(data)
            case str(name) if name in _WRITTEN_AS_TEXT:
                return _WRITTEN_AS_TEXT[name][1](data)
            case str(name) if kind := _SEQUENCES.get(name):
                return kind(
                    self.read(each, _item_type(declared, kind, index), f"{path}/{index}")
                    for index, each in enumerate(data)
                )
            case ["datetime" | "time" as kind, zone, name, fold]:
                return _read_moment(kind, data, zone, name, fold)
            case ["deque", maxlen]:
                return deque(self._read_as("deque", data, declared, path), maxlen)
            case ["dict", keys]:
                keys = [self.read(key, Any, f"{path}/k{index}") for index, key in enumerate(keys)]
                return self._read_dict(keys, data, declared, path)
            case ["class", name]:
                annotation = self._annotation(self._class_named(name, declared))
                return annotation.read(data, strict=self._strict)
            case ["member", name]:
                known = getattr(self._class_named(name, declared), "__members__", {})
                if data not in known:
                    raise ValueError(f"{name} has no member {data}")
                return known[data]
            case ["fields", name, private, *types]:
                kind = self._class_named(name, declared)
                fields = self._read_fields(kind, data, types[0] if types else {}, path)
                return self._assemble(kind, fields, self._read_private(private, path))
            case ["subclass", name, inner, private, factory]:
                base = self._read_as(inner, data, declared, path)
                kind = self._class_named(name, declared)
                return _as_subclass(kind, base, factory, self._read_private(private, path))
        raise ValueError("it was stored by a later release")

    def _read_dict(self, keys: list[Any], data: Any, declared: Any, path: str) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        kinds = [typing.get_origin(each) or each for each in members(declared)]
        if any(each in (Counter, OrderedDict, defaultdict) for each in kinds) and dict not in kinds:
            found = self._annotation(declared).read({}, strict=False)
        for index, (key, each) in enumerate(zip(keys, data.values(), strict=True)):
            found[key] = self.read(each, _item_type(declared, dict, key), f"{path}/{index}")
        return found

    def _read_fields(self, kind: type, data: Any, types: Any, path: str) -> dict[str, Any]:
        fields = {}
        for index, (name, each) in enumerate(data.items()):
            declared = field_types(kind).get(name, Any)
            place = f"{path}/{index}"
            try:
                fields[name] = self.read(each, declared, place)
                if place in self._tags and types.get(name) != self._annotation(declared).digest:
                    # A deploy may have changed the field's type. Its validators have had their say.
                    bare = self._annotation(typing.Union[*members(declared)])
                    with suppress(PydanticUserError):
                        adopted = bare.adopt(fields[name], strict=self._strict)
                        fields[name] = adopted if name in types else fields[name]
            except ValueError as error:
                raise ValueError(f"{name}: {first_problem(error)}") from None
        return fields

    def _read_private(self, private: Any, path: str) -> dict[str, Any]:
        return {name: self.read(each, Any, f"{path}/.{name}") for name, each in private.items()}

    def _assemble(self, kind: type, fields: dict[str, Any], private: dict[str, Any]) -> Any:
        try:
            value = assemble(kind, fields, private)
        except TypeError as error:
            raise ValueError(str(error)) from None
        if self._strict and (dropped := fields.keys() - public_fields(value).keys()):
            raise ValueError(f"{min(dropped)} of {kind.__name__} would be dropped")
        return value

    def _class_named(self, name: str, declared: Any) -> type:
        for kind in _candidates(name, declared, self._classes):
            if name_of(kind) == name:
                return kind
        raise ValueError(f"the class {name} cannot be imported")


def _factory_of(value: Any) -> str | None:
    if not isinstance(value, defaultdict) or value.default_factory is None:
        return None
    factory: Any = value.default_factory
    with suppress(ImportError, AttributeError, ValueError):
        if resolve(name_of(factory)) is factory:
            return name_of(factory)
    raise ValueError("the default_factory of a defaultdict cannot be imported")


def _as_subclass(kind: Any, base: Any, factory: str | None, private: dict[str, Any]) -> Any:
    if not issubclass(kind, base_of(base)):
        raise ValueError(f"{name_of(kind)} is no longer a {base_of(base).__name__}")
    try:
        first = [factory and resolve(factory)] if issubclass(kind, defaultdict) else []
        value = kind(*first, base)
        getattr(value, "__dict__", {}).update(private)
    except Exception as error:  # its constructor may take anything
        raise ValueError(f"a {kind.__name__} cannot be made from its data: {error}") from None
    return value


def _item_type(declared: Any, container: type, place: Any) -> Any:
    """Return the annotation of a container's item at an index or key, if only one can be meant."""
    choices = [each for each in members(declared) if each is not type(None)]
    if len(choices) != 1:
        return Any
    origin = typing.get_origin(choices[0])
    args = typing.get_args(choices[0])
    if container is dict and hasattr(choices[0], "__required_keys__") and not origin:
        return field_types(choices[0]).get(place, Any)
    if not (isinstance(origin, type) and issubclass(container, origin) and args):
        return Any
    if origin is tuple and args[-1] is not ...:
        return args[place] if place < len(args) else Any
    return args[-1] if container is dict else args[0]


def _candidates(name: str, declared: Any, classes: Sequence[type]) -> Iterator[type]:
    """Yield the classes that `name` may mean, the annotation's first, since those may be local."""
    named = [*classes_in(declared), *classes]
    yield from named
    with suppress(ImportError, AttributeError, ValueError):
        # `Box[int]` is a subclass of `Box`.
        if isinstance(found := resolve(name.partition("[")[0]), type):
            yield found
            named.append(found)
    for kind in named:
        subclasses: list[type] = type.__subclasses__(kind)[::-1]
        yield from subclasses
        named += subclasses
