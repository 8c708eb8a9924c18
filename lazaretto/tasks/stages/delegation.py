"""Runs `job.delegate` and `job.delegate_map`, whose outputs come from other jobs.

A small child is run inline: as one step of its parent, with no log of its own.
"""

import logging
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, Protocol

from lazaretto.dispatch.message import context_of
from lazaretto.dispatch.shown import Code, masking_for
from lazaretto.errors import ChildFailed, CorruptLog, SourceChanged, UsageError
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.limits import User
from lazaretto.model.parts import Ending
from lazaretto.model.redo_plan import OldChild
from lazaretto.model.state import JobState
from lazaretto.sources.base import Entry, Source
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.original import (
    children_of,
    digest_of_call,
    handed_over,
    has_units_to_redo,
)
from lazaretto.tasks.earlier_work.redo import RedoRun
from lazaretto.tasks.options import DelegateOptions
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.children import await_children, child_ids
from lazaretto.tasks.unit import Unit, current_unit
from lazaretto.tasks.units.buffer import CheckpointBuffer, SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.executors import settle_by_hand
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.reused import Earlier
from lazaretto.tasks.units.unit_loop import buffer_for
from lazaretto.values.arguments import without_job
from lazaretto.values.codec import Codec

MOST_CHILDREN = 10_000
Args = tuple[Any, ...]


class ChildDefinition(Code, Protocol):
    """What a parent needs of its child's `Definition`."""

    @property
    def codec(self) -> Codec: ...

    def run_here(self, log: Log, hooks: Hooks) -> Run: ...


class ChildTask(Protocol):
    """What `@lz.job` makes."""

    name: str
    _definition: ChildDefinition

    def _describe(
        self, args: Any, kwargs: Any, job_id: str, options: dict[str, Any]
    ) -> ev.Created: ...


def run_delegation(
    run: Run,
    child: ChildTask,
    calls: Any,
    caller: Caller,
    options: DelegateOptions,
    redo: RedoRun | None,
) -> None:
    """Start a child for each call, free the worker until all have ended, and take their results.

    `calls` are the arguments of a step, and else the items.
    """
    name = caller.stage
    reference = "step" if caller.is_step else "children"
    is_new = not (name in run.state.stages and run.state.stages[name].spawned)
    if is_new:
        every = _all_calls(run, caller, calls, options)
        buffer = buffer_for(run, name, options, SourceFacts(reference, len(every)))
        # A fork may begin with an output that was given by hand.
        if buffer.passed < len(every):
            settle_by_hand(run, caller, _pending(name, buffer.passed + 1, ()), buffer, options)
        if not every[buffer.passed :]:
            buffer.finish_stage(total=len(every))
            return
        buffer.save()
        firsts = _first_records(run, name, child, every, buffer.passed, options)
        copies = redo.match_children(name, firsts, calls, once=options._once) if redo else {}
        _hand_over(run, name, firsts, copies, len(every), options)

    stage = run.state.stages[name]
    with run.at(ev.Place(part="source", stage=name, unit=stage.cursor.unit + 1), options):
        plan, copies, numbers = handed_over(run.log, name)
    ended = _children_to_take(run, child, plan, numbers, options, is_new=is_new)
    if isinstance(ended, list) and not stage.accepted and any(map(_was_parked, ended)):
        every = _all_calls(run, caller, calls, options)
        _check_same_calls(run, name, _first_records(run, name, child, every, 0, options))
    logs = iter(ended)
    old_skips = redo.old_stage(name).state.skipped_by_children if redo and copies else {}
    buffer = buffer_for(run, name, options, SourceFacts(reference, stage.total))
    for number in range(buffer.passed + 1, (stage.total or 0) + 1):
        if number in copies:
            buffer.add_copy(number, str(number), copies[number].output)
            buffer.note_skips_of_child(copies[number].id, old_skips.get(copies[number].id, 0))
            continue
        log = next(logs)
        pending = _pending(name, number, (log.state.id,))
        if settle_by_hand(run, caller, pending, buffer, options):
            buffer.save()
        else:
            _take_result(run, pending, log, child._definition.codec, caller, buffer)
    original = run.state.redo
    buffer.finish_stage(
        reused=ev.Reused(jobs={original.id: len(copies)} if original and copies else {})
    )


def _children_to_take(
    run: Run,
    child: ChildTask,
    plan: ev.Spawned,
    numbers: list[int],
    options: DelegateOptions,
    *,
    is_new: bool,
) -> Iterable[Log]:
    """Return the logs of the children past the cursor, once all have ended.

    `numbers` are their units'.
    """
    name = plan.stage
    stage = run.state.stages[name]
    taken = bisect(numbers, stage.cursor.unit)

    def await_all() -> list[Log]:
        with run.at(ev.Place(part="source", stage=name, unit=stage.cursor.unit + 1), options):
            assert plan.calls
            firsts = run.log.reader.values.read(plan.calls, stage.spawned)
        why = f'stage "{name}" waits for {len(firsts)} of {child.name}'
        return await_children(
            run, name, why, lambda n: ev.Created.model_validate(firsts[n]), are_new=is_new
        )

    def as_needed() -> Iterator[Log]:
        store = run.log.reader.store
        ids = run.state.stages[name].children[taken:]
        logs = overlapped(store, lambda job_id: Log(store, job_id, run.log.by).view(), ids)
        for number, log in enumerate(logs, taken):
            if not log.state.ending:  # All had ended before, so it has been damaged since.
                yield from await_all()[number:]
                return
            yield log

    # Each child that has failed costs the parent a run, which must not read all the others again.
    if taken or {*numbers} & {failed.place.unit for failed in run.state.failed_units(name)}:
        return as_needed()
    return await_all()


def _was_parked(child: Log) -> bool:
    verb = child.state.last_action.partition(",")[0]
    return verb in ("retry", "skip", "patch", "supply", "accept", "restart")


def _check_same_calls(run: Run, name: str, now: dict[int, ev.Created]) -> None:
    """Park the job if its items were edited while a child was parked.

    At other times they may vary, as the rows that a query finds undone do once children have run.
    """
    was = {each.unit: each.digest for each in children_of([run.log], name)}
    other = [n for n in was if n in now and was[n] != digest_of_call(now[n].call)]
    total = run.state.stages[name].total
    if other or len(now) != total:
        how = (
            f"item {other[0]} is different" if other else f"there were {total}, and are {len(now)}"
        )
        why = (
            f"The items have changed since the children were started: {how}. `accept` takes their "
            "results for the items as they were. `restart` runs all on the items as they are now."
        )
        run.fail_at(ev.Place(part="source", stage=name, unit=1), SourceChanged(why))


def _all_calls(run: Run, caller: Caller, calls: Any, options: DelegateOptions) -> list[Args]:
    name = caller.stage
    with run.at(ev.Place(part="source", stage=name, unit=1), options):
        items = calls._unwatched() if isinstance(calls, Source) else calls
        each = [calls] if caller.is_step else ((item,) for item in items)
        every = [*islice(each, MOST_CHILDREN + 1)]
        if len(every) > MOST_CHILDREN:
            raise UsageError(
                f'Stage "{name}" has over {MOST_CHILDREN} children, which is the limit. Give each '
                "child several items, or use job.map with shards=."
            )
    return every


def _pending(stage: str, number: int, item: Args) -> Pending:
    return Pending(stage, number, Entry(str(number), item, number))


def _first_records(
    run: Run, name: str, child: ChildTask, calls: list[Args], done: int, options: DelegateOptions
) -> dict[int, ev.Created]:
    """Return the first records of the children that are still needed, by their units' numbers."""
    place = ev.Place(part="source", stage=name, unit=done + 1)
    run.before_unit(place)
    ids = child_ids(run, name, len(calls))
    with run.at(place, options):
        context = context_of(run.log.created())
        return {
            index + 1: _with_secrets(
                run, child, first_record(child, calls[index], ids[index], context)
            )
            for index in range(done, len(calls))
        }


def _with_secrets(run: Run, child: ChildTask, first: ev.Created) -> ev.Created:
    """Keep this job's secrets masked in its child, whatever the child names its parameters."""
    places = [n for n, each in enumerate(first.call.args) if run.masker.is_job_secret_in(each)]
    if not places:
        return first
    masking = masking_for(child._definition, first.call, ev.Masking(secret_args=places))
    return first.model_copy(update={"masking": masking})


def _hand_over(
    run: Run,
    name: str,
    firsts: dict[int, ev.Created],
    copies: dict[int, OldChild],
    total: int,
    options: DelegateOptions,
) -> None:
    cap = run.budget
    state = run.state
    parent = ev.Parent(
        id=state.id,
        stage=name,
        short=options.route != "long",
        once=options._once,
        max_cost_usd=cap and (cap - state.usd + state.usd_allowed_from) / max(1, len(firsts)),
    )
    data = [
        each.model_copy(update={"parent": parent}).model_dump(exclude_defaults=True)
        for each in firsts.values()
    ]
    keep = run.log.reader.values.keep
    run.owned.append(
        ev.Spawned(
            stage=name,
            after=run.checkpoints.previous_stage,
            children=[each.id for each in firsts.values()],
            total=total,
            calls=keep(data),
            copies=keep({str(n): vars(each) for n, each in copies.items()}) if copies else None,
        )
    )


def first_record(child: ChildTask, args: Args, job_id: str, options: dict[str, Any]) -> ev.Created:
    try:
        return child._describe(args, {}, job_id, options)
    except TypeError as error:
        raise UsageError(f"The arguments do not fit {child.name}: {error}.") from None


def _take_result(
    run: Run, pending: Pending, child: Log, codec: Codec, caller: Caller, buffer: CheckpointBuffer
) -> None:
    ending = child.state.ending
    assert ending
    call = caller.prepare([pending])
    call.unit.spent(usd=child.state.usd)
    try:
        if ending.outcome != "succeeded":
            raise ChildFailed(how_it_failed(f"job {child.state.id}", ending))
        data = child.reader.values.read(ending.result, child.state.progressed)
        output, _ = caller.check(pending, codec.decode(data))
    except Exception as error:
        buffer.save()
        in_child = isinstance(error, CorruptLog)
        call.error = UsageError(f"In job {child.state.id}: {error}") if in_child else error
        caller.blame(call)
    buffer.add_copy(pending.number, pending.entry.key, output)
    buffer.add_cost(call)
    buffer.note_skips_of_child(
        child.state.id, Catalog(child.reader.store).summary(child.state).skipped
    )
    if buffer.is_full or run.state.failures_at(pending.place).failures:
        buffer.save()


def how_it_failed(child: str, ending: Ending) -> str:
    return (
        f"Its child, {child}, {ending.outcome.replace('cancelled', 'was cancelled')}: {ending.why}"
    )


_SKIPPED = "Job %s, %s: its inline child has gone on without a unit. `redo` runs that child again."


class _Inline(Hooks):
    """The hooks of an inline child, whose failures and permits are those of its parent's step."""

    inline = True
    retries_mid_run = False

    def __init__(self, parent: Run) -> None:
        super().__init__()
        self.clock = parent.hooks.clock
        self.limits = parent.hooks.limits
        self._parent = parent

    def limit_user(self, state: JobState) -> User:
        return self._parent.hooks.limit_user(self._parent.state)

    def waiting(self) -> AbstractContextManager[None]:
        return self._parent.hooks.waiting()

    def charged(self, log: Log, failure: ev.Failure, error: BaseException | None) -> None:
        return


def inline(parent: Run, child: ChildTask) -> Callable[..., Any]:
    """Return the child as a plain function, whose checkpoints last only as long as the call."""
    definition = child._definition

    def call(*args: Any) -> Any:
        unit = current_unit()
        created = first_record(child, args, unit.idempotency_key, {})
        log = Log(MemoryStore(), created.id, "inline")
        log.append(created)
        try:
            while not log.state.ending:
                run = definition.run_here(log, _Inline(parent))
                copes = rules.inline_child_copes(run.owned.final_record, run.tracker.position)
                if not (log.state.ending or copes):
                    raise run.error or UsageError(rules.NOT_INLINE)
        finally:
            _pass_on_declarations(log, unit)
        if log.state.ending.outcome != "succeeded":
            raise ChildFailed(how_it_failed(child.name, log.state.ending))
        if has_units_to_redo(log):
            unit._pending.earlier = earlier = unit._pending.earlier or Earlier()
            earlier.is_incomplete = True
            logging.getLogger("lazaretto").warning(_SKIPPED, unit.job_id, unit._pending.place)
        return definition.codec.decode(log.reader.values.read(log.state.ending.result, 0))

    # So that evidence masks an argument by its parameter's name.
    call.__signature__ = without_job(definition.fn)  # type: ignore[attr-defined]
    return call


def _pass_on_declarations(log: Log, unit: Unit) -> None:
    unit._declarations += [log.state.usd] if log.state.usd else []
    for record in log.reader.scan(log.state, 1, log.state.seq):
        for part in ev.spendings(record.event):
            unit._declarations += (
                [*part.audit.decisions, *part.audit.accesses] if part.audit else []
            )
