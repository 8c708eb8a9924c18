"""A new job that begins where another once stood.

What it inherits is copied into its own log, so the original may be deleted. It has no markers until
the copy is whole, so nothing ever runs half of one.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile

from lazaretto.dispatch.message import routing_of
from lazaretto.errors import LazarettoError, Refused
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.storage.log.rows import rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.copying import copy_stage
from lazaretto.tasks.run.checkpoints import CheckpointWriter
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import OwnedLog, claim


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
