"""Makes a fork: a new job that begins where another once stood. A redo copies stages likewise.

What it inherits is copied into its own log, so the original may be deleted. It has no markers until
the copy is whole, so nothing ever runs half of one.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from lazaretto.dispatch.message import routing_of
from lazaretto.errors import LazarettoError, Refused
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import UnitRow, parts_of, rows
from lazaretto.storage.log.values import Chain
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoints import CheckpointWriter
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import OwnedLog, claim
from lazaretto.tasks.units.buffer import MERGED, REDONE, CheckpointBuffer, SourceFacts


def first_record(old: Log, new: Log, why: str) -> ev.Created:
    """Return that of a fork or a redo, which has its original's arguments but no callbacks."""
    first = old.created()
    state = old.state
    return ev.Created(
        id=new.state.id,
        task=first.task,
        call=first.call.model_copy(update={"options": routing_of(first, state.queue)}),
        queue=state.queue,
        why=why,
        begun_in=state.begun_in,
        masking=state.masking,
    )


def fork(
    old: Log,
    new: Log,
    stage: str,
    unit: int,
    supply: Callable[[ev.Place], ev.Action] | None,
    why: str,
) -> JobState:
    """Write a fork into the empty log `new`, and return its state at the first record.

    `supply` makes the record that gives the fork's first unit its output by hand.
    """
    key = _key_at(old, stage, unit, replacing=supply is not None)
    state = old.state
    origin = ev.Fork(id=state.id, seq=state.seq, hash=state.hash, stage=stage, unit=unit)
    new.append(first_record(old, new, why).model_copy(update={"fork": origin}))
    unstarted = new.state.model_copy()
    try:
        _inherit(old, new, stage, unit)
        if supply:
            new.append(supply(ev.Place(part="unit", stage=stage, unit=unit, key=key)))
    except LazarettoError:
        new.reader.erase()
        raise
    return unstarted


def _key_at(old: Log, name: str, unit: int, *, replacing: bool) -> str | None:
    """Return the key of the unit that the fork begins at, or refuse one that was not reached."""
    state = old.state
    failed_places = old.state.failed_units(name)
    if state.is_shard:
        raise Refused(f"Job {state.id} is a shard. Fork job {state.public_id}.")
    raised = (each.place.stage for each in state.failed_places.values() if each.fate == "raise")
    stopped_in = state.ending.stage if state.ending else state.current_stage
    reached = [*dict.fromkeys(filter(None, [*state.stages, *raised, stopped_in]))]
    if name not in reached:
        known = ", ".join(reached[:20]) or "none yet"
        raise Refused(f'Job {state.id} has not reached a stage "{name}". Its stages: {known}.')
    stage = state.stages.get(name)
    last = max(1, stage.cursor.unit + (not stage.sealed)) if stage else 1
    if not 1 <= unit <= last:
        raise Refused(f'Stage "{name}" can be forked from unit 1 to {last}, not from {unit}.')
    keys = {each.place.unit: each.place.key for each in failed_places}
    for row in takewhile(
        lambda row: row.unit <= unit, rows(old, name, outputs=False) if stage else ()
    ):
        if row.outcome == "deferred" and row.unit < unit:
            raise Refused(
                f"Unit {row.unit} is deferred, and has no output. Fork from it or before."
            )
        keys[row.unit] = row.key if row.unit == unit else None
    if replacing and not keys.get(unit) and not (unit == 1 and state.review):
        raise Refused(f'Unit {unit} of stage "{name}" has not run, so it has no output to replace.')
    return keys.get(unit) or "1"


def _inherit(old: Log, new: Log, stage: str, unit: int) -> None:
    # With no process id, which tells this record from the start of a real run.
    claim(new, ev.Claimed(owner=ev.Owner(lease="", run="", worker=new.by, pid=0)))
    writer = CheckpointWriter(OwnedLog(new), Hooks(), previous_stage=None)
    state = old.state
    here = _first_record_of(state, stage)
    earlier = [*takewhile(lambda name: name != stage, state.stages)]
    if stage not in state.stages:  # it has saved nothing, though later stages may have
        earlier = [name for name in earlier if state.stages[name].first < here]
    for name in (name for name in earlier if state.stages[name].sealed):
        copy_stage(old, writer, name, None)
    if unit > 1:
        copy_stage(old, writer, stage, unit)
    writer.save()
    new.append(ev.Requeued(why=f"it has all that job {state.id} did before this point"))
    for raised in raised_before(old, stage):
        new.append(raised)


def raised_before(old: Log, stage: str) -> Iterator[ev.Failure]:
    """Yield the failures that the job's code met as `UnitFailed` before `stage`, to meet again."""
    here = _first_record_of(old.state, stage)
    for failed in old.state.failed_places.values():
        if failed.fate == "raise" and failed.place.stage != stage and failed.failures[-1] < here:
            raised = ev.raised_in(old.reader.read(failed.failures[-1]).event)
            yield raised.model_copy(update={"usd": 0})


def _first_record_of(state: JobState, stage: str) -> int:
    if stage in state.stages:
        return state.stages[stage].first
    failed = state.failed_units(stage)
    if failed and all(each.fate == "raise" for each in failed):
        return min(each.failures[0] for each in failed if each.failures)
    return state.seq + 1


_AUDITED_A_RECORD = 1000
_SHARING = StageOptions(checkpoint="auto")


def copy_stage(
    old: Log,
    writer: CheckpointWriter,
    name: str,
    before: int | None,
    more: Mapping[str, Any] | None = None,
) -> None:
    """Copy a stage's units, or those `before` one, into another job's log.

    `more` are fields of the last checkpoint.

    It goes on where a copy that was cut short has stopped.
    """
    stage = old.state.stages[name]
    source = SourceFacts(stage.cursor.source, stage.total, copied=True, made_from=stage.made_from)
    buffer = CheckpointBuffer(writer, name, StageOptions(), source)
    chain = Chain()
    last: UnitRow | None = None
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
    final = buffer.take(finished=not before)
    for audit in _audits(old, name, before):
        writer.save_in_time(final.model_copy(update={"audit": audit, "sealed": False}), _SHARING)
        final = final.model_copy(update={"units": [], "span": None})
    cursor = _cursor_before(old, name, last) if before and last else final.cursor
    writer.save_in_time(final.model_copy(update={"cursor": cursor, **(more or {})}), _SHARING)


def _cursor_before(old: Log, name: str, last: UnitRow) -> ev.Cursor:
    """Return the nearest cursor that the original saved, and how far `last` is beyond it."""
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
    """Yield the decisions and accesses behind the copied outputs, gathered into few records."""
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
    ids = log.children(name)
    if ids and before and not stage.sharded:
        ids = ids[: max(0, before - 1 - ((log.spawned(name).total or 0) - len(ids)))]
    for child in Catalog(log.reader.store).views(ids):
        for each in child.state.stages:
            yield from _audited(child, each, before if stage.sharded else None)
