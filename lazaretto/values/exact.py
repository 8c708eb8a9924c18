"""A value as JSON data together with its types, for when the data alone would bring back another.

The annotation still reads every part that it can. Each other part has a tag, under a path of
positions such as `/0/2`:

    "json"                       the data is the value
    "bytes", "datetime", ...     text that stands for one of `_WRITTEN_AS_TEXT`
    "list", "set", "dict", ...   that container of the parts below
    ["dict", keys]               a dict with these keys, which are not all text
    ["class", name]              what that class makes of the data
    ["fields", name, private]    that class, put together from the parts below
"""

import base64
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any, Protocol
from zoneinfo import ZoneInfo

from pydantic import BaseModel, PydanticUserError
from pydantic_core import to_json

from lazaretto.values.annotations import field_types, members, parts, type_name
from lazaretto.values.class_names import name_of, resolve
from lazaretto.values.comparing import base_of, difference
from lazaretto.values.fields import assemble, has_fields, private_fields, public_fields

Tags = dict[str, Any]


class Annotation(Protocol):
    """What pydantic can do with one annotation. Each method raises `ValueError` if it cannot."""

    def write_unchanged(self, value: Any) -> Any: ...

    def read(self, data: Any) -> Any: ...

    def check(self, value: Any) -> None: ...


def _write_moment(moment: datetime | time) -> str:
    zone = getattr(moment.tzinfo, "key", None)
    return moment.isoformat() + (f"[{zone}]" if zone else "")


def _read_datetime(text: str) -> datetime:
    stamp, _, zone = text.removesuffix("]").partition("[")
    moment = datetime.fromisoformat(stamp)
    if not zone:
        return moment
    # By the clock's reading: a time that daylight saving skips would otherwise be moved.
    readings = [moment.replace(tzinfo=ZoneInfo(zone), fold=fold) for fold in (0, 1)]
    fitting = (each for each in readings if each.utcoffset() == moment.utcoffset())
    return next(fitting, moment.astimezone(ZoneInfo(zone)))


_WRITTEN_AS_TEXT: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "bytes": (lambda data: base64.urlsafe_b64encode(data).decode(), base64.urlsafe_b64decode),
    "datetime": (_write_moment, _read_datetime),
    "Decimal": (str, Decimal),
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_AS_THEY_ARE = (str, int, float, bool, type(None))


class Writer:
    """Writes one value, and gathers its `tags`. Raises `ValueError` for a part that it cannot."""

    def __init__(self, annotation: Callable[[Any], Annotation]) -> None:
        self._annotation = annotation
        self.tags: Tags = {}

    def write(self, value: Any, declared: Any, path: str = "") -> Any:
        if declared is Any and type(value) in _AS_THEY_ARE:
            return value
        if declared is not Any:
            with suppress(ValueError):
                return self._annotation(declared).write_unchanged(value)
        return self.write_tagged(value, declared, path)

    def write_tagged(self, value: Any, declared: Any, path: str = "") -> Any:
        kind = base_of(value)
        tags_before = len(self.tags)
        if kind in _AS_THEY_ARE:
            self.tags[path] = "json"
            return value
        if kind in (bytes, datetime, Decimal):
            self.tags[path] = kind.__name__
            return _WRITTEN_AS_TEXT[kind.__name__][0](value)
        data: Any
        if kind is dict:
            tag, data = self._write_dict(value, declared, path)
        elif kind in _SEQUENCES.values():
            tag = kind.__name__
            data = [
                self.write(each, _item_type(declared, kind, index), f"{path}/{index}")
                for index, each in enumerate(value)
            ]
        else:
            tag, data = self._write_instance(value, kind, path)
        is_json = declared is Any and tag in ("list", "dict") and len(self.tags) == tags_before
        if not is_json:
            self.tags[path] = tag
        return data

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
            name: self.write(each, Any, f"{path}/.{name}")
            for name, each in private_fields(value).items()
            if name not in fresh or difference(each, fresh[name])
        }
        return ["fields", name_of(kind), private], data


class Reader:
    """The inverse of `Writer`. Raises `ValueError` for data that today's types do not fit."""

    def __init__(self, annotation: Callable[[Any], Annotation], tags: Tags) -> None:
        self._annotation = annotation
        self._tags = tags

    def read(self, data: Any, declared: Any, path: str = "") -> Any:
        if path not in self._tags:
            return self._annotation(declared).read(data)
        match self._tags[path]:
            case "json":
                return data
            case "dict":
                return self._read_dict([*data], data, declared, path)
            case str(name) if name in _WRITTEN_AS_TEXT:
                return _WRITTEN_AS_TEXT[name][1](data)
            case str(name):
                kind = _SEQUENCES[name]
                return kind(
                    self.read(each, _item_type(declared, kind, index), f"{path}/{index}")
                    for index, each in enumerate(data)
                )
            case ["dict", keys]:
                keys = [self.read(key, Any, f"{path}/k{index}") for index, key in enumerate(keys)]
                return self._read_dict(keys, data, declared, path)
            case ["class", name]:
                return self._annotation(_class_named(name, declared)).read(data)
            case ["fields", name, private]:
                return self._read_fields(_class_named(name, declared), data, private, path)
        raise ValueError("it was stored by a later release")

    def _read_dict(self, keys: list[Any], data: Any, declared: Any, path: str) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        kinds = [typing.get_origin(each) or each for each in members(declared)]
        if any(each in (Counter, OrderedDict, defaultdict) for each in kinds) and dict not in kinds:
            found = self._annotation(declared).read({})
        for index, (key, each) in enumerate(zip(keys, data.values(), strict=True)):
            found[key] = self.read(each, _item_type(declared, dict, key), f"{path}/{index}")
        return found

    def _read_fields(self, kind: type, data: Any, private: Any, path: str) -> Any:
        fields = {}
        for index, (name, each) in enumerate(data.items()):
            declared = field_types(kind).get(name, Any)
            fields[name] = self.read(each, declared, f"{path}/{index}")
            if f"{path}/{index}" in self._tags:  # a deploy may have changed the field's type
                with suppress(PydanticUserError):
                    self._annotation(typing.Union[*members(declared)]).check(fields[name])
        private = {name: self.read(each, Any, f"{path}/.{name}") for name, each in private.items()}
        try:
            return assemble(kind, fields, private)
        except TypeError as error:
            raise ValueError(str(error)) from None


def _item_type(declared: Any, container: type, place: Any) -> Any:
    """The annotation for what a container holds at an index or a key, if only one can be meant."""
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


def _class_named(name: str, declared: Any) -> type:
    for kind in _candidates(name, declared):
        if name_of(kind) == name:
            return kind
    raise ValueError(f"the class {name} cannot be found")


def _candidates(name: str, declared: Any) -> Iterator[type]:
    """The annotation's own classes first, since they may be defined inside a function."""
    named = [each for each in parts(declared) if isinstance(each, type) and each is not object]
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
