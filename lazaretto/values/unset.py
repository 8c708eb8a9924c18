"""Which fields of a model were never given, as `model_dump(exclude_unset=True)` asks.

A model's JSON has all its fields, so those that were left at their default are stored beside it.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from lazaretto.values.fields import has_fields, public_fields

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
