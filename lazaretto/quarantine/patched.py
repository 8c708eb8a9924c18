"""What the patches in a log have changed. The old input comes from the failure before each."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from lazaretto.dispatch.shown import masked_record, shown_job
from lazaretto.errors import CorruptLog
from lazaretto.formatting.changes import FieldChange, changes_of, without_kept
from lazaretto.formatting.records import Flat
from lazaretto.model import events as ev
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.values.typed_numbers import as_typed


def changes_in_force(
    log: Log, definitions: Definitions, place: ev.Place, original: Any
) -> list[FieldChange]:
    """How the input that the unit now runs on differs from the source's."""
    failed = log.state.failures_at(place)
    if (given := failed.order) and given.action == "patch" and given.data:
        with suppress(CorruptLog):
            data = as_typed(log.reader.values.read(given.data, failed.ordered))
            masker = shown_job(log, definitions.get(log.state.task)).masker
            return changes_of(original, data, given.partial, masker)
    return []


def with_changes(log: Log, definitions: Definitions, records: Iterable[Flat]) -> Iterator[Flat]:
    """Any stretch of the log's records as they are shown: masked, and each patch with `changes`."""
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
