"""`job.delegate` and `job.delegate_map`: outputs that come from other jobs."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol

from lazaretto.dispatch.message import context_of
from lazaretto.errors import ChildFailed, CorruptLog, UsageError
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model.parts import Ending
from lazaretto.sources.base import Entry
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import DelegateOptions
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.children import await_children, child_ids
from lazaretto.tasks.unit import Unit, current_unit
from lazaretto.tasks.units.buffer import CheckpointBuffer, Origin
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.feed import Pending
from lazaretto.tasks.units.runners import Exact

if TYPE_CHECKING:
    from lazaretto.tasks.definition import Definition

MOST_CHILDREN = 10_000
NOT_INLINE = (
    "This job is run inline, as one step of its parent, so it cannot wait or have a step that is "
    "not idempotent. Delegate it with uses_tools=True, or without steps=."
)
Args = tuple[Any, ...]


class Child(Protocol):
    """What `@lz.job` makes."""

    name: str
    _definition: "Definition"

    def _describe(
        self, args: Any, kwargs: Any, job_id: str, options: dict[str, Any]
    ) -> ev.Created: ...


def run_delegation(
    run: Run,
    name: str,
    child: Child,
    calls: Iterable[Args],
    caller: Caller,
    options: DelegateOptions,
) -> None:
    origin = Origin("step" if caller.is_step else "children")
    ledger = CheckpointBuffer(run, name, options, origin)
    if not (name in run.state.stages and run.state.stages[name].spawned):
        with run.at(ev.Place(part="source", stage=name, unit=1), options):
            every = [*islice(calls, MOST_CHILDREN + 1)]
            if len(every) > MOST_CHILDREN:
                raise UsageError(f'Stage "{name}" has over {MOST_CHILDREN} children. Use shards=.')
        origin.total = len(every)
        _take_orders(run, name, every, caller, ledger, options)
        if not every[ledger.passed :]:
            return run.save(ledger.close(sealed=True))
        ledger.save()
        _hand_over(run, name, child, every, ledger.passed, options)
    run.move(ev.Place(part="source", stage=name, unit=ledger.passed + 1), options)
    with run.charging(options):
        spawned = run.log.reader.read(seq := run.state.stages[name].spawned).event
        assert isinstance(spawned, ev.Spawned) and spawned.calls and spawned.total
        firsts = run.log.reader.values.read(spawned.calls, seq)
    why = f'stage "{name}" waits for {len(firsts)} of {child.name}'
    logs = await_children(
        run, name, why, lambda number, _: ev.Created.model_validate(firsts[number])
    )
    origin.total = spawned.total
    for number, log in enumerate(logs, spawned.total - len(logs) + 1):
        if number > ledger.passed:
            _take_in(
                run,
                Pending(name, number, Entry(str(number), (log.state.id,), number)),
                log,
                caller,
                ledger,
                options,
            )
    return run.save(ledger.close(sealed=True))


def _take_orders(
    run: Run,
    name: str,
    calls: list[Args],
    caller: Caller,
    ledger: CheckpointBuffer,
    options: DelegateOptions,
) -> None:
    """A fork may begin with an output that was given by hand."""
    number = ledger.passed + 1
    pending = Pending(name, number, Entry(str(number), (), number), alone=True)
    order = run.state.failures_at(pending.place).order
    if order and order.action in ("supply", "skip") and number <= len(calls):
        Exact(run, caller, ledger, options).settle([pending])


def _hand_over(
    run: Run, name: str, child: Child, calls: list[Args], done: int, options: DelegateOptions
) -> None:
    place = ev.Place(part="source", stage=name, unit=done + 1)
    run.before_unit(place)
    ids = child_ids(run, name, len(calls))[done:]
    cap, state = run.options.max_cost_usd, run.state
    parent = ev.Parent(
        id=state.id,
        stage=name,
        short=options.route != "long",
        once=options._once,
        max_cost_usd=cap and (cap - state.usd + state.usd_allowed_from) / len(ids),
    )
    with run.at(place, options):
        context = context_of(run.log.created())
        firsts = [
            _first_record(child, args, job_id, context)
            for args, job_id in zip(calls[done:], ids, strict=True)
        ]
    data = [
        each.model_copy(update={"parent": parent}).model_dump(exclude_defaults=True)
        for each in firsts
    ]
    run.append(
        ev.Spawned(
            stage=name,
            after=run.previous,
            children=ids,
            total=len(calls),
            calls=run.log.reader.values.keep(data),
        )
    )


def _first_record(child: Child, args: Args, job_id: str, options: dict[str, Any]) -> ev.Created:
    try:
        return child._describe(args, {}, job_id, options)
    except TypeError as error:
        raise UsageError(f"The arguments do not fit {child.name}: {error}.") from None


def _take_in(
    run: Run,
    pending: Pending,
    child: Log,
    caller: Caller,
    ledger: CheckpointBuffer,
    options: DelegateOptions,
) -> None:
    ending, unit = child.state.ending, caller.unit([pending])
    assert ending
    unit.spent(usd=child.state.usd)
    order = run.state.failures_at(pending.place).order
    if order and order.action in ("supply", "skip"):
        pending.alone = True
        return Exact(run, caller, ledger, options).take([pending])
    try:
        if ending.outcome != "succeeded":
            raise ChildFailed(_failed(f"job {child.state.id}", ending))
        data = child.reader.values.read(ending.result, child.state.progressed)
        output, size = caller.delegated(pending, data)
    except Exception as error:
        ledger.save()
        problem = (
            UsageError(f"In job {child.state.id}: {error}")
            if isinstance(error, CorruptLog)
            else error
        )
        caller.blame([pending], unit, problem, 0)
    ledger.add(pending.number, pending.entry.key, output, size)
    ledger.charge(unit, 0)
    ledger.passed = pending.number
    return ledger.save() if ledger.full or run.state.failures_at(pending.place).failures else None


def _failed(child: str, ending: Ending) -> str:
    return (
        f"Its child, {child}, {ending.outcome.replace('cancelled', 'was cancelled')}: {ending.why}"
    )


class _Inline(Hooks):
    inline = True


def inline(child: Child) -> Callable[..., Any]:
    """The child as a plain function. Its stages' checkpoints last only as long as the call."""
    definition = child._definition

    def call(*args: Any) -> Any:
        unit = current_unit()
        created = _first_record(child, args, unit.idempotency_key, {})
        log = Log(MemoryStore(), created.id, "inline")
        log.append(created)
        try:
            while not log.state.ending:
                log.append(ev.Claimed(owner=ev.Owner(lease="", run="", worker="inline", pid=0)))
                run = Run(log, definition.options, 0, _Inline(), Masker(definition.options.redact))
                run.attempt(partial(definition.call, run, created.call))
                run.conclude()
                if not (log.state.ending or _copes(run)):
                    raise run.error or UsageError(NOT_INLINE)
        finally:
            _pass_on_notes(log, unit)
        if log.state.ending.outcome != "succeeded":
            raise ChildFailed(_failed(child.name, log.state.ending))
        return definition.codec.decode(log.reader.values.read(log.state.ending.result, 0))

    return call


def _copes(run: Run) -> bool:
    """Whether the child's own options deal with its failure. Any other is the parent's step's."""
    word, position = run.last_word, run.position
    if isinstance(word, ev.Requeued):
        return word.split is not None
    by_policy = position.place.part == "unit" and position.policy.on_poison in ("skip", "raise")
    return isinstance(word, ev.Failure) and (
        word.verdict == "raise" or (by_policy and word.verdict != "park")
    )


def _pass_on_notes(log: Log, unit: Unit) -> None:
    unit._declarations += [log.state.usd] if log.state.usd else []
    for record in log.reader.scan(log.state, 1, log.state.seq):
        for part in ev.spendings(record.event):
            unit._declarations += (
                [*part.audit.decisions, *part.audit.accesses] if part.audit else []
            )
