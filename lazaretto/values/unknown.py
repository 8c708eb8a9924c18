"""Finding a misspelt field in what a person has typed. Pydantic would drop it without a word."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import RootModel

from lazaretto.values.fields import fields_by_any_name, has_fields


def unknown_fields(data: Any, value: Any, path: str = "") -> Iterator[str]:
    """The paths of the fields of `data` that played no part in making `value`."""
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
    """The parts of `value`, under each name that may give them. None if that cannot be told."""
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
