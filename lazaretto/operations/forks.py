"""A new job that begins where another once stood.

What it inherits is copied into its own log, so the original may be deleted. It has no markers until
the copy is whole, so nothing ever runs half of one.
"""

import uuid
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from lazaretto.dispatch.message import routing_of
from lazaretto.errors import LazarettoError, Refused
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.quarantine.actions import Actions
from lazaretto.quarantine.checking import with_value
from lazaretto.storage.backends.overlay import OverlayStore
from lazaretto.storage.log.rows import rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions
from lazaretto.tasks.redo.copying import copy_stage
from lazaretto.tasks.run.checkpoints import CheckpointWriter
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import OwnedLog, claim

UNCHANGED: Any = object()


def fork(
    old: Log,
    stage: str,
    unit: int,
    output: Any,
    actions: Actions,
    definitions: Definitions,
    *,
    who: str,
    why: str,
    dry_run: bool,
) -> str:
    """Returns the new job's id."""
    key = _key_at(old, stage, unit, replacing=output is not UNCHANGED)
    state = old.state
    first = old.created()
    origin = ev.Fork(id=state.id, seq=state.seq, hash=state.hash, stage=stage, unit=unit)
    call = first.call.model_copy(update={"options": routing_of(first, state.queue)})
    created = ev.Created(
        id=str(uuid.uuid4()), task=first.task, call=call, queue=state.queue, why=why, fork=origin
    )
    store = OverlayStore(old.reader.store) if dry_run else old.reader.store
    new = Log(store, created.id, who, definitions.version_of(first.task))
    new.append(created)
    unstarted = new.state.model_copy()
    try:
        _inherit(old, new, stage, unit)
        if output is not UNCHANGED:
            place = ev.Place(part="unit", stage=stage, unit=unit, key=key)
            action = ev.Action(action="supply", who=who, why=why, place=place)
            new.append(with_value(definitions, new, action, output, dry_run=False)[0])
    except LazarettoError:
        new.reader.erase()
        raise
    if not dry_run:
        old.reader.add_fork(created.id)
        actions.start(new, unstarted)
    return created.id


def _key_at(old: Log, name: str, unit: int, *, replacing: bool) -> str | None:
    """The key of the unit that the fork begins at. Refuses one that the job has not reached."""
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
    """What the job's code has met as `UnitFailed` on its way to `stage`, and must meet again."""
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
