"""What a patch changes in a unit's input, masked as the evidence of a failure is."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any

from lazaretto.evidence.masking import MASK, Masker
from lazaretto.formatting.text import as_text
from lazaretto.model.summary import Derived

_WHOLE = "the input"
_ABSENT = "(absent)"
_NOT_KEPT = "(not in the evidence)"
_UNCOMPARED = "(more than is compared)"
# What a preview has in place of the parts that it leaves out.
_MORE = "..."
_NOTHING = object()


class FieldChange(Derived):
    """One field that a patch changes in a unit's input. Secrets are masked.

    Attributes:
        field: the field's path, such as `address.city`.
        before: its old value as JSON text, or a remark in brackets, such as `(absent)`.
        after: its new value, in the same form.
    """

    field: str
    before: str
    after: str


def change_lines(changes: Iterable[FieldChange]) -> list[str]:
    return [f"{each.field}: {each.before} → {each.after}" for each in changes]


def changes_of(shown: Any, data: Any, partial: bool, masker: Masker) -> list[FieldChange]:
    """Compare the input, as the evidence has `shown` it, with the `data` of a patch as typed."""
    if not partial:
        return [*_differences("", shown, masker.preview(data))]
    found: list[FieldChange] = []
    for path, value in data.items():
        # Under its path, which may be the name of a secret.
        [(name, after)] = masker.preview({path: value}).items()
        found += _differences(name, _at(shown, path), after)
    return found


def doubts_about(changes: list[FieldChange]) -> str:
    """Name the fields that a patch drops or adds, since either may be a slip."""
    dropped = [each.field for each in changes if each.after == _ABSENT]
    if any(each.after == _UNCOMPARED and each.before == _NOT_KEPT for each in changes):
        dropped.append("any of those beyond the evidence that it lacks")
    added = [each.field for each in changes if each.before == _ABSENT]
    said = [f"The patch drops these fields of the input: {', '.join(dropped)}."] * bool(dropped)
    return " ".join(said + [f"The input has had no field {', '.join(added)}."] * bool(added))


def misspelling(shown: Any, data: Any, changes: list[FieldChange], error: str) -> str:
    """Say why to refuse a patch that adds a field which looks like a slip for one that is there.

    It is none if the unit's `error` names the new field, or if the patch `data` has the old too.
    """
    for change in (each for each in changes if each.before == _ABSENT):
        parent, dot, name = change.field.rpartition(".")
        for other in _parts(_at(shown, parent) if parent else shown) or ():
            is_meant = re.search(rf"\b{re.escape(name)}\b", error)
            path = parent + dot + other
            if _is_slip(name, other) and not is_meant and _at(data, path) is _NOTHING:
                return (
                    f'The input has no field "{change.field}". Did you mean "{path}"? If you do '
                    f'mean a new field, give "{path}" too.'
                )
    return ""


def _is_slip(name: str, other: str) -> bool:
    # A row's columns go by any case and spacing, and numbered fields are not slips for each other.
    name, other = (re.sub(r"[\W\d_]", "", each.casefold()) for each in (name, other))
    is_like = sorted(name) == sorted(other) or SequenceMatcher(None, name, other).ratio() >= 0.8
    return is_like and name != other


def without_kept(changes: list[FieldChange], earlier: Any, data: Any) -> list[FieldChange]:
    """Leave out the changes that a patch has only kept from the `earlier` one."""

    def is_kept(change: FieldChange) -> bool:
        old, new = (_at(each, change.field) for each in (earlier, data))
        return old == new and old not in (_NOTHING, _MORE)

    return [change for change in changes if not is_kept(change)]


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, list):
        parts = {str(index): each for index, each in enumerate(value)}
        if value and isinstance(value[-1], str) and value[-1].startswith(f"{_MORE} ("):
            parts[_MORE] = parts.pop(str(len(value) - 1))
        return parts
    return value if isinstance(value, dict) else None


def _at(shown: Any, path: str) -> Any:
    if (parts := _parts(shown)) is None:
        return MASK if shown == MASK else _MORE
    if path in parts:
        return parts[path]
    name, _, rest = path.partition(".")
    if name in parts:
        return _at(parts[name], rest)
    return _MORE if _MORE in parts else _NOTHING


def _differences(path: str, before: Any, after: Any) -> Iterator[FieldChange]:
    old = _parts(before)
    new = _parts(after)
    if old is not None and new is not None and type(before) is type(after):
        for name in old | new:
            inner = f"{path}.{name}" if path else name
            if name == _MORE:
                yield FieldChange(field=inner, before=_NOT_KEPT, after=_UNCOMPARED)
            else:
                yield from _differences(inner, _member(old, name), _member(new, name))
        return
    was = _text(before)
    now = _text(after)
    # It may have been masked by its parameter's name, or by a function that only workers have.
    if MASK in was and MASK not in now and after is not _NOTHING:
        now = _text(MASK)
    # Of two values that are both masked or shortened, nobody can tell whether they differ.
    if was != now or MASK in now or now == _NOT_KEPT or now.endswith(' characters)"'):
        yield FieldChange(field=path or _WHOLE, before=was, after=now)


def _member(parts: dict[str, Any], name: str) -> Any:
    return parts.get(name, _MORE if _MORE in parts else _NOTHING)


def _text(value: Any) -> str:
    if value is _NOTHING:
        return _ABSENT
    if isinstance(value, float) and hasattr(value, "text"):  # as it was typed, such as 1.10
        return str(value.text)
    return _NOT_KEPT if value == _MORE else as_text(value)
