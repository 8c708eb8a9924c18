"""Carries out what an operator or `on_poison=` has decided for a unit that failed.

For a patch, that means turning the operator's JSON into the unit's arguments.
"""

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from itertools import islice
from pathlib import PurePath
from typing import Any, Literal
from uuid import UUID

from pydantic import BaseModel, PydanticUserError

from lazaretto.errors import Poison, Rejected, SourceChanged, Unverified, UsageError
from lazaretto.evidence.masking import Arguments, Masker, fields_of, pasted
from lazaretto.model.events import OnPoison, Settled
from lazaretto.model.fitting import fit
from lazaretto.model.parts import PlaceFailures
from lazaretto.sources._csv import Row, UnfitRow
from lazaretto.sources.base import Source
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.pending import Output, Pending, UnitCall
from lazaretto.tasks.units.released import GONE
from lazaretto.values.annotations import (
    annotation_of,
    field_types,
    type_name,
    unwrap,
)
from lazaretto.values.codec import Codec
from lazaretto.values.fields import has_fields, unknown_fields
from lazaretto.values.typed_numbers import Number, as_typed, replaced

_REPLACED = (
    "This unit's item is not the one that failed here, so the decision made for that one was not "
    "applied. `retry` runs the unit on the current item."
)


def carry_out_action(run: Run, caller: Caller, call: UnitCall) -> None:
    """Give the call its outcome, if it is not to be made, or else any patched arguments."""
    pending = call.batch[0]
    failed = run.state.failures_at(pending.place)
    given = failed.order and failed.order.action
    if (given or failed.fate) and _is_other_item(pending, failed):
        with call:
            raise SourceChanged(_REPLACED)
    elif failed.fate in ("defer", "skip") or given in ("skip", "dismiss"):
        leave_out(call, failed.fate or "skip")
    elif given or pending.entry.fault:
        if pending.alone:  # checking what was given runs the job's own code
            caller.take_position(call)
        with call:
            _use_given_value(run, caller, call, failed)
        if pending.earlier:
            pending.earlier.input_hash = None  # Its output is not that of its item.
    elif pending.earlier and pending.earlier.objection and not failed.failures:
        with call:
            raise SourceChanged(pending.earlier.objection)


def _is_other_item(pending: Pending, failed: PlaceFailures) -> bool:
    """Return whether the unit's item is no longer the one that failed.

    One that was left out has been looked for, and may have been corrected since.
    """
    was, now = failed.place, pending.place
    if pending.is_behind_cursor or not failed.failures:
        return False
    is_other = fit(was.digest, now.digest, may_vary=was.keyed == now.keyed) == "other"
    return is_other or now.mark not in (None, failed.mark)


def leave_out(call: UnitCall, on_poison: OnPoison | Literal["retry"]) -> None:
    """Give the call of a poisoned unit the outcome with which its stage goes on."""
    outcome: Literal["deferred", "skipped"] = "deferred" if on_poison == "defer" else "skipped"
    call.outputs = [(Settled(unit=call.unit.number, key=call.unit.key, outcome=outcome), 0)]


def is_left_out(call: UnitCall) -> bool:
    return type(call.outputs[0][0]) is Settled


def _use_given_value(run: Run, caller: Caller, call: UnitCall, failed: PlaceFailures) -> None:
    entry = call.batch[0].entry
    given = failed.order
    if not (given and given.data):
        raise SourceChanged(GONE) if entry.fault is GONE else Poison(entry.fault)
    data = run.log.reader.values.read(given.data, failed.ordered)
    if given.action == "supply":
        call.outputs = [_supplied(caller, call.batch[0], data)]
        return
    if given.partial and entry.fault is GONE:
        raise SourceChanged(GONE)
    data = as_typed(data)
    call.is_patched = True
    refuse_shown_text(data, caller.input_of(call), run.masker)
    if given.partial:
        call.args = with_fields(call.args, data, entry.due)
    else:
        fn = _unannotated if caller.is_batched else caller.fn
        call.args = patched(fn, call.args, data, entry.due)


def _supplied(caller: Caller, pending: Pending, data: Any) -> Output:
    try:
        return caller.check(pending, caller.codec.decode_given(data))
    except (Rejected, Unverified) as error:
        raise Rejected(f"The supplied output is refused: {error}") from None


def _unannotated(*items: Any) -> None:
    """Stands for a batch's function in a patch, whose input is one item and not a list."""


_JSON = (str, int, float, bool, list, dict, type(None), Source)


def refuse_shown_text(data: Any, old: Arguments, masker: Masker) -> None:
    """Refuse a patch that copies the masked or shortened input, which must not become data."""
    masker.preview(old)
    if why := pasted(masker.stand_ins, data):
        raise Rejected(f"The patch is refused: {why}")


def with_fields(
    old: tuple[Any, ...], fields: dict[str, Any], due: Any = Any, *, as_data: bool = False
) -> tuple[Any, ...]:
    """Return copies of the arguments, with new values at paths such as `lines.0.price`.

    Of several arguments, a path begins with the number of one, from 0. With `as_data`, `old` is an
    earlier patch, and the values stay as they were typed.
    """
    item = old[0] if len(old) == 1 else old
    for path, value in fields.items():
        item = _with_field(item, path, value, as_data)
    if isinstance(item, UnfitRow):
        item, fault = item.to_model()
        if fault:
            raise Rejected(f"The patch is refused: the row then {fault}")
    elif due is not Any and not isinstance(item, due):  # a line that did not fit its model
        item = _converted(due, old[0], item)
    return (item,) if len(old) == 1 else item


def _with_field(item: Any, path: str, value: Any, as_data: bool) -> Any:
    if isinstance(item, Row):  # whose cells are text, under headers in any spelling
        value = value.text if isinstance(value, Number) else value
        text = value if isinstance(value, str) else "" if value is None else json.dumps(value)
        if path not in item:
            raise Rejected(f"The patch is refused: the row has no column {path!r}.")
        return item.with_cell(path, text)
    parts = _parts_of(item)
    name, rest = (path, "") if path in parts else path.partition(".")[::2]
    if name not in parts and (rest or not isinstance(item, Mapping)):
        known = f"Its fields: {', '.join(islice(parts, 20))}" if parts else "Give a whole input"
        raise Rejected(f"The patch is refused: a {type_name(item)} has no field {name!r}. {known}.")
    key, old = parts.get(name, (name, None))
    if rest:
        value = _with_field(old, rest, value, as_data)
    elif not as_data:
        kind: type = type(item)
        declared = field_types(kind).get(key, Any) if has_fields(kind) else Any
        value = _converted(_due(declared, old), old, value)
    return _replaced(item, key, value)


def _parts_of(item: Any) -> dict[str, tuple[Any, Any]]:
    """Return each key, attribute or index with its value, by its name in a path."""
    if (fields := fields_of(item)) is None and isinstance(item, list | tuple):
        fields = dict(enumerate(item))
    elif fields is None:
        fields = {n: v for n, v in getattr(item, "__dict__", {}).items() if not n.startswith("_")}
    return {str(key): (key, value) for key, value in fields.items()}


def _replaced(item: Any, key: Any, value: Any) -> Any:
    if isinstance(item, BaseModel):
        return item.model_copy(update={key: value})
    if isinstance(item, tuple):
        if has_fields(type(item)):
            return item._replace(**{key: value})  # type: ignore[attr-defined]
        return (*item[:key], value, *item[key + 1 :])
    if isinstance(item, Mapping) and not isinstance(item, dict):
        return {**item, key: value}
    item = copy.copy(item)
    if isinstance(item, dict | list):
        item[key] = value
    else:
        object.__setattr__(item, key, value)  # a frozen dataclass too
    return item


def patched(
    fn: Callable[..., Any], old: tuple[Any, ...], data: Any, due: Any = Any
) -> tuple[Any, ...]:
    """Return the patched arguments, each as the type that is due.

    `data` is the one argument, or a list of them all.

    That is `due`, if the source says; else what `fn` is annotated with; else the old one's type.
    """
    if isinstance(due, type) and issubclass(due, dict):
        cells = replaced(data, Number, lambda number: number.text)
        return (due(_converted(dict[str, Any], old[0], cells)),)
    if due is not Any:
        return (_converted(due, old[0], data),)
    values = [data] if len(old) == 1 else data
    if not isinstance(values, list) or len(values) != len(old):
        raise Rejected(f"The patch is refused: give a list of this step's {len(old)} arguments.")
    names: list[str] = []
    with suppress(TypeError, ValueError):  # a builtin has no signature
        names = [*inspect.signature(fn).parameters]
    names += [""] * len(old)
    return tuple(map(lambda *each: _argument(fn, *each), names, old, values))


def _argument(fn: Callable[..., Any], name: str, old: Any, value: Any) -> Any:
    kind = Any
    with suppress(UsageError):
        kind = annotation_of(unwrap(fn), name)
    return _converted(_due(kind, old), old, value)


def _due(declared: Any, old: Any) -> Any:
    return type(old) if declared is Any and not isinstance(old, _JSON) else declared


def _like(old: Any, value: Any) -> Any:
    """Give each part of `value` the type that it had, where JSON has none such, as for a date."""
    if type(value) is dict and isinstance(old, dict):
        return {name: _like(old.get(name), each) for name, each in value.items()}
    if type(value) is list and isinstance(old, list) and old:
        return [_like(old[min(place, len(old) - 1)], each) for place, each in enumerate(value)]
    with suppress(Rejected):
        if isinstance(old, Decimal | date | time | UUID | PurePath) and value is not None:
            return _converted(type(old), None, value)
    return value


def _converted(kind: Any, old: Any, value: Any) -> Any:
    try:
        codec = Codec(kind)
        value = _like(old, value) if isinstance(old, dict | list) else value
        converted = codec.convert(codec.with_its_numbers(value)[0])
        # A field that the old input had is no typo, even if the type does not take it.
        for path in unknown_fields(value, converted):
            if path.partition(".")[0] not in _parts_of(old) or has_fields(type(old)):
                raise Rejected(f"a value with the field {path!r}, which {codec.shape} lacks.")
        return converted
    except PydanticUserError:
        why = f"the input is a {type_name(old)}, which JSON cannot describe. Use supply or skip."
    except Rejected as error:
        why = f"it is {error}".removesuffix(" Correct the value or the annotation.")
    raise Rejected(f"The patch is refused: {why}")
