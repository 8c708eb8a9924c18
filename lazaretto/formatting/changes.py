"""What a patch changes in a unit's input, masked as the evidence of a failure is."""

from collections.abc import Iterable, Iterator
from typing import Any

from lazaretto.evidence.masking import Masker
from lazaretto.evidence.secrets import MASK
from lazaretto.formatting.text import as_text
from lazaretto.model.summary import Derived

_WHOLE = "the input"
_ABSENT = "(absent)"
_NOT_KEPT = "(not in the evidence)"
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


def in_words(changes: Iterable[FieldChange]) -> list[str]:
    return [f"{each.field}: {each.before} → {each.after}" for each in changes]


def changes_of(shown: Any, data: Any, partial: bool, masker: Masker) -> list[FieldChange]:
    """`shown` is the input as the evidence has it, and `data` is the patch as it was typed."""
    if not partial:
        return [*_differences("", shown, masker.preview(data))]
    found: list[FieldChange] = []
    for path, value in data.items():
        # Under its path, which may be the name of a secret.
        [(name, after)] = masker.preview({path: value}).items()
        found += _differences(name, _at(shown, path), after)
    return found


def without_kept(changes: list[FieldChange], earlier: Any, data: Any) -> list[FieldChange]:
    """A patch of fields is stored together with the `earlier` one, whose values it only keeps."""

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
                yield FieldChange(field=inner, before=_NOT_KEPT, after="(more than is compared)")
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
