"""Whether a stored value fits today's type: nothing in it may be dropped or changed."""

from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

from pydantic import RootModel
from pydantic_core import to_json

from lazaretto.values.annotations import type_name
from lazaretto.values.fields import fields_by_any_name, has_fields, public_fields

UNKNOWN: Any = object()


def first_change(stored: Any, made: Any, written: Any = UNKNOWN, path: str = "") -> str | None:
    """Describe the first part of `stored` that is dropped or changed in `made`, if there is one.

    `made` is what a type has made of `stored`, and may have more fields. `written` is the JSON data
    that the type writes for `made`, which tells what its aliases and serializers do.
    """
    if stored is made or (written is not UNKNOWN and to_json(stored) == to_json(written)):
        return None
    if has_fields(type(stored)) and isinstance(stored, type(made)):  # checked when it was read
        return None
    if isinstance(made, RootModel):
        made = made.root
    if isinstance(made, Iterator):  # writing it has used it up
        made = written
    if has_fields(type(stored)) and not isinstance(stored, tuple):
        stored = public_fields(stored)
    if isinstance(stored, Mapping) and (isinstance(made, Mapping) or has_fields(type(made))):
        return _in_fields(stored, made, written if isinstance(written, dict) else {}, path)
    if all(isinstance(each, list | tuple | deque | Set) for each in (stored, made)):
        return _in_items(stored, made, written, path)
    text = _as_json(made)
    if text == _as_json(stored) or (type(stored) is int and type(made) is float and stored == made):
        return None
    if written is not UNKNOWN and to_json(written) != text:
        return None  # The user's serializer need not write the same twice, as when it encrypts.
    now = "another" if type(made) is type(stored) else f"a {type_name(made)}"
    return f"the {type_name(stored)}{_at(path)} would become {now}"


def _in_fields(stored: Any, made: Any, written: dict[str, Any], path: str) -> str | None:
    if isinstance(made, Mapping):
        # JSON has only text as keys.
        known = dict(zip(written, made.values(), strict=False)) | dict(made)
    else:
        computed = stored.keys() & getattr(type(made), "__pydantic_computed_fields__", ())
        known = written | {name: getattr(made, name) for name in computed}
        known |= fields_by_any_name(made)
    for name, each in stored.items():
        place = f"{path}.{str(name)[:80]}"
        if name not in known:
            return f"{place[1:]} would be dropped"
        if found := first_change(each, known[name], written.get(name, UNKNOWN), place):
            return found
    return None


def _in_items(stored: Any, made: Any, written: Any, path: str) -> str | None:
    # A named tuple may have gained a field.
    if len(made) < len(stored) or (len(made) > len(stored) and not has_fields(type(made))):
        return f"the {len(stored)} items{_at(path)} would become {len(made)}"
    if not (isinstance(written, list) and len(written) == len(made)):
        written = [UNKNOWN] * len(made)
    pairs = [*zip(made, written, strict=True)]
    if not isinstance(made, Set):
        both = enumerate(zip(stored, pairs, strict=False))
        changes = (first_change(each, *pair, f"{path}.{index}") for index, (each, pair) in both)
        return next(filter(None, changes), None)
    # A set's order differs from one process to the next.
    unchanged = {_as_json(form) for pair in pairs for form in pair}
    for each in stored:
        if _as_json(each) not in unchanged and all(first_change(each, *pair) for pair in pairs):
            return f"an item of the set{_at(path)} would change"
    return None


def _as_json(value: Any) -> object:
    """Return the JSON that pydantic writes unasked, or else something that equals nothing."""
    with suppress(ValueError):
        return to_json(value, bytes_mode="base64")
    return object()


def _at(path: str) -> str:
    return f" at {path[1:]}" if path else ""
