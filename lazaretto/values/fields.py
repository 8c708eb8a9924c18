"""Looks at the fields of models, dataclasses and named tuples.

It takes them apart and puts them together unvalidated. It finds a misspelt field in what a person
has typed, which pydantic would drop without a word. And it finds the fields that were never given,
as `model_dump(exclude_unset=True)` asks. A model's JSON has all its fields, so those are stored
beside it.
"""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic_core import to_json

from lazaretto.values.annotations import field_types


def has_fields(kind: Any) -> bool:
    if hasattr(kind, "__pydantic_fields__") or hasattr(kind, "__dataclass_fields__"):
        return True
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def holds_named_tuple(value: Any) -> bool:
    if has_fields(type(value)):
        return isinstance(value, tuple) or holds_named_tuple(public_fields(value))
    if isinstance(value, dict):
        return holds_named_tuple([*value.items()])
    is_container = isinstance(value, list | tuple | set | frozenset | deque)
    return is_container and any(map(holds_named_tuple, value))


def public_fields(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    found = {name: getattr(value, name, None) for name in field_types(kind)}
    return found | (value.model_extra or {}) if isinstance(value, BaseModel) else found


def fields_by_any_name(value: Any) -> dict[str, Any]:
    """Return the public fields, each under its name and under every alias that may give it."""
    known = public_fields(value)
    for name, field in getattr(type(value), "__pydantic_fields__", {}).items():
        alias = field.validation_alias or field.alias
        for each in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            if isinstance(each, AliasPath):
                known.setdefault(str(each.path[0]), None)
            elif each:
                known[each] = known[name]
    return known


def private_fields(value: Any) -> dict[str, Any]:
    """Return a model's private attributes, or those of a dataclass that are no fields."""
    if isinstance(value, BaseModel):
        return value.__pydantic_private__ or {}
    kind: type = type(value)
    return {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if name not in field_types(kind)
        and not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def assemble(kind: Any, fields: dict[str, Any], private: dict[str, Any]) -> Any:
    """Make a value from its fields, running no validator.

    Each has had its say already, and a second run may change a value.

    A field that the class has gained takes its default. Raises `TypeError` if it has none.
    """
    known = {name: each for name, each in fields.items() if name in field_types(kind)}
    if issubclass(kind, tuple):
        return kind(**known)
    value: Any
    if issubclass(kind, BaseModel):
        value = kind.model_construct(**fields)
        vars(value).update(known)  # one field's name may be another's alias
        value.model_fields_set.update(fields)
        private_fields(value).update(private)
    else:
        value = object.__new__(kind)
        for field in dataclasses.fields(kind):
            if field.name not in known and callable(field.default_factory):
                known[field.name] = field.default_factory()
        for name, each in (known | private).items():
            object.__setattr__(value, name, each)
    if missing := [name for name in field_types(kind) if not hasattr(value, name)]:
        raise TypeError(f"{missing[0]}: Field required")
    return value


def unknown_fields(data: Any, value: Any, path: str = "") -> Iterator[str]:
    """Yield the paths of the fields of `data` that played no part in making `value`."""
    if isinstance(value, RootModel):
        value = value.root
    if isinstance(data, list) and isinstance(value, list | tuple):
        for index, (given, made) in enumerate(zip(data, value, strict=False)):
            yield from unknown_fields(given, made, f"{path}{index}.")
    elif isinstance(data, dict) and (known := _by_name(data, value)) is not None:
        for name, given in data.items():
            if name in known:
                yield from unknown_fields(given, known[name], f"{path}{name}.")
            else:
                yield f"{path}{name}"


def _by_name(data: dict[str, Any], value: Any) -> Mapping[str, Any] | None:
    """Return the parts of `value` under each name that may give them, or None if unknown."""
    if isinstance(value, Mapping):
        keys_were_converted = len(value) == len(data) and not value.keys() & data.keys()
        return dict(zip(data, value.values(), strict=True)) if keys_were_converted else value
    if not has_fields(type(value)):
        return None
    known = fields_by_any_name(value)
    if decorators := getattr(value, "__pydantic_decorators__", None):
        if any(each.info.mode != "after" for each in decorators.model_validators.values()):
            return None  # it may take any field
        known |= dict.fromkeys(decorators.computed_fields)
    return known


# The names of the fields, by the path to their model.
Unset = dict[str, list[str]]
_Parts = Callable[[Any], Iterable[tuple[object, Any]]]


def unset_fields(value: Any) -> Unset:
    return {
        path: sorted(names)
        for path, model in _models_in(value, "", {}).items()
        if (names := type(model).__pydantic_fields__.keys() - model.__pydantic_fields_set__)
    }


def with_unset(value: Any, unset: Unset) -> Any:
    """Return `value`, after marking these fields of its models as not given."""
    for path, model in _models_in(value, "", {}).items():
        model.__pydantic_fields_set__.difference_update(unset.get(path, ()))
    return value


def _models_in(value: Any, path: str, found: dict[str, BaseModel]) -> dict[str, BaseModel]:
    if parts := _parts_of(value.__class__):
        if parts is _parts_of_model:
            found[path] = value
        for place, each in parts(value):
            if _parts_of(each.__class__):
                _models_in(each, f"{path}/{place}", found)
    return found


@functools.lru_cache(maxsize=1024)
def _parts_of(kind: type) -> _Parts | None:
    """Return what lists the parts of a value of this type, each with its place."""
    if issubclass(kind, BaseModel):
        return _parts_of_model
    if has_fields(kind):
        return lambda value: public_fields(value).items()
    if issubclass(kind, dict):
        return lambda value: enumerate((*value.values(), *value))
    if issubclass(kind, set | frozenset):  # whose order differs from one process to the next
        return lambda value: (
            (to_json(v, fallback=repr, bytes_mode="hex").decode(), v) for v in value
        )
    return enumerate if issubclass(kind, list | tuple | deque) else None


def _parts_of_model(model: BaseModel) -> Iterable[tuple[object, Any]]:
    # `vars` also has what a cached property has made, which may point back at the model.
    held = vars(model)
    is_plain = held.keys() == type(model).__pydantic_fields__.keys() and not model.model_extra
    return (held if is_plain else public_fields(model)).items()
