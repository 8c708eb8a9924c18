"""Taking models, dataclasses and named tuples apart, and putting them together unvalidated."""

import dataclasses
import functools
from collections import deque
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel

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
    """A model's private attributes, or those of a dataclass that are no fields."""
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
    """No validator runs: each has had its say already, and a second run may change a value.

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
