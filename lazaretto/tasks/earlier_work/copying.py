"""Copying a stage from one job's log into another's, for a fork or a redo."""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from lazaretto.model import events as ev
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import Row, parts_of, rows
from lazaretto.storage.log.values import Chain
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoints import CheckpointWriter
from lazaretto.tasks.units.buffer import MERGED, REDONE, CheckpointBuffer, SourceFacts

_AUDITED_A_RECORD = 1000
_SHARING = StageOptions(checkpoint="auto")


def copy_stage(
    old: Log,
    writer: CheckpointWriter,
    name: str,
    before: int | None,
    more: Mapping[str, Any] | None = None,
) -> None:
    """The stage's units, or those `before` one. `more` are fields of the last checkpoint.

    It goes on where a copy that was cut short has stopped.
    """
    stage = old.state.stages[name]
    source = SourceFacts(stage.cursor.source, stage.total, copied=True, made_from=stage.made_from)
    buffer = CheckpointBuffer(writer, name, StageOptions(), source)
    chain = Chain()
    last: Row | None = None
    for last in takewhile(lambda row: not before or row.unit < before, rows(old, name)):
        if last.unit <= buffer.passed:
            continue
        done = last.outcome == "done"
        if buffer.is_full or (buffer.count and (stage.kind == "loop" or not done)):
            writer.save_in_time(buffer.take(), _SHARING)
        output = last.output
        if stage.kind == "loop" and done:
            stored = writer.log.reader.values.keep_state(output, last.unit, chain)
            output = ev.Settled(unit=last.unit, key=last.key, **vars(stored))
        buffer.add_copy(last.unit, last.key, output, last.digest, skipped=not done)
    final = buffer.take(sealed=not before)
    for audit in _audits(old, name, before):
        writer.save_in_time(final.model_copy(update={"audit": audit, "sealed": False}), _SHARING)
        final = final.model_copy(update={"units": [], "span": None})
    cursor = _cursor_before(old, name, last) if before and last else final.cursor
    writer.save_in_time(final.model_copy(update={"cursor": cursor, **(more or {})}), _SHARING)


def _cursor_before(old: Log, name: str, last: Row) -> ev.Cursor:
    """The nearest that the original saved, and how far to go on from it to be past `last`."""
    source = old.state.stages[name].cursor.source
    if source == "loop":
        return ev.Cursor(unit=last.unit, source=source, position=last.unit)
    is_own = source != MERGED and not source.startswith(REDONE)
    found = ev.Cursor(source=source if is_own else "")
    for part in _parts(old, name, last.at) if is_own else ():
        if found.unit < part.cursor.unit <= last.unit and part.cursor.position is not None:
            found = part.cursor
    # That of an earlier stage's outputs begins with a record's number, which only saves reads.
    position = (
        [0, found.position[1]]
        if found.position and source.startswith("outputs of ")
        else found.position
    )
    skip = found.skip + last.unit - found.unit
    return ev.Cursor(
        unit=last.unit, source=found.source, position=position, skip=skip, key=last.key
    )


def _parts(log: Log, name: str, last: int) -> Iterator[ev.Checkpoint]:
    for record in log.reader.scan(log.state, log.state.stages[name].first, last):
        yield from parts_of(record, name)


def _audits(old: Log, name: str, before: int | None) -> Iterator[ev.Audit]:
    """The decisions and accesses behind the outputs that are copied, gathered into few records."""
    gathered = ev.Audit()
    for audit in _audited(old, name, before):
        size = len(gathered.decisions) + len(gathered.accesses)
        if audit.governance != gathered.governance or size >= _AUDITED_A_RECORD:
            yield from [gathered] if size else []
            gathered = ev.Audit(governance=audit.governance)
        gathered.decisions.extend(audit.decisions)
        gathered.accesses.extend(audit.accesses)
    yield from [gathered] if gathered != ev.Audit() else []


def _audited(log: Log, name: str, before: int | None) -> Iterator[ev.Audit]:
    stage = log.state.stages[name]
    for audit in filter(None, (part.audit for part in _parts(log, name, stage.last))):
        decisions = [each for each in audit.decisions if not before or each.unit < before]
        accesses = [each for each in audit.accesses if not before or each.unit < before]
        yield ev.Audit(governance=audit.governance, decisions=decisions, accesses=accesses)
    if not (stage.spawned and isinstance(plan := log.reader.read(stage.spawned).event, ev.Spawned)):
        return
    ids = plan.children
    if before and not stage.sharded:
        ids = ids[: max(0, before - 1 - ((plan.total or 0) - len(ids)))]
    for child in Catalog(log.reader.store).views(ids):
        for each in child.state.stages:
            yield from _audited(child, each, before if stage.sharded else None)
