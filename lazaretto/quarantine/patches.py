"""Reads the patches in a log: the one that is in force, and what each has changed."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from lazaretto.dispatch.shown import masked_record, shown_job
from lazaretto.errors import CorruptLog, Refused, Rejected
from lazaretto.formatting.changes import FieldChange, changes_of, without_kept
from lazaretto.formatting.records import Flat
from lazaretto.model import events as ev
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.units.operator_actions import with_fields
from lazaretto.values.typed_numbers import as_typed


def patch_in_force(log: Log, place: ev.Place) -> tuple[Any, bool] | None:
    """Return the data of the patch that is in force, and whether it changes only some fields."""
    failed = log.state.failures_at(place)
    if not (failed.order and failed.order.action == "patch" and failed.order.data):
        return None
    return as_typed(log.reader.values.read(failed.order.data, failed.ordered)), failed.order.partial


def on_top_of_earlier(log: Log, place: ev.Place, fields: Any) -> tuple[Any, bool]:
    """Return one patch that does what the one in force does, and then sets `fields`."""
    if not (isinstance(fields, dict) and fields and all(type(path) is str for path in fields)):
        raise Refused('Give the new values by their fields, as in {"amount": 5}.')
    earlier, is_partial = patch_in_force(log, place) or ({}, True)
    if is_partial:  # they are applied in order
        return {path: each for path, each in earlier.items() if path not in fields} | fields, True
    try:
        return with_fields((earlier,), fields, as_data=True)[0], False
    except Rejected as error:
        raise Refused(str(error)) from None


def changes_in_force(
    log: Log, definitions: Definitions, place: ev.Place, original: Any
) -> list[FieldChange]:
    """Return how the input that a unit now runs on differs from its source's."""
    with suppress(CorruptLog):
        if patch := patch_in_force(log, place):
            masker = shown_job(log, definitions.get(log.state.task)).masker
            return changes_of(original, *patch, masker)
    return []


def with_changes(log: Log, definitions: Definitions, records: Iterable[Flat]) -> Iterator[Flat]:
    """Yield a log's records as they are shown: masked, and each patch with its `changes`."""
    shown = shown_job(log, definitions.get(log.state.task))
    inputs: dict[str, Any] = {}
    patches: dict[str, Any] = {}
    for record in records:
        if record["kind"] == "failure":
            inputs[ev.Place(**record["place"]).id] = record["evidence"].get("input")
        elif record["kind"] == "action" and record["action"] == "patch" and "data" in record:
            with suppress(CorruptLog):
                place = ev.Place(**record["place"])
                seq = record["seq"]
                before = inputs[place.id] if place.id in inputs else _input_before(log, place, seq)
                data = as_typed(log.reader.values.read(ev.Stored(**record["data"]), seq))
                changes = changes_of(before, data, "partial" in record, shown.masker)
                changes = without_kept(changes, patches.get(place.id), data)
                patches[place.id] = data
                record = record | {"changes": [*map(dict, changes)]}
        yield masked_record(record, shown, definitions.get)


def _input_before(log: Log, place: ev.Place, seq: int) -> Any:
    state, _ = log.reader.state_at(seq - 1)
    for last in state.failures_at(place).failures[-1:]:
        for failure in ev.failures_in(log.reader.read(last).event):
            if failure.place.id == place.id:
                return failure.evidence.input
    return None
