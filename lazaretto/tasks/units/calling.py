"""Calls a stage's function, checks what it returns, and blames what it raises.

The value of `setup=` is made once for each process, and anew when it may have died.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from time import monotonic
from types import CellType, CoroutineType
from typing import Any, NoReturn, Protocol

from lazaretto.errors import Rejected, UsageError
from lazaretto.evidence.masking import Arguments
from lazaretto.model import rules
from lazaretto.model.events import Event, Intent, MadeFrom, Place
from lazaretto.model.fitting import fit
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import CallFacts, Run
from lazaretto.tasks.unit import Declaration, Unit, key_for, usd_in
from lazaretto.tasks.units import awaiting
from lazaretto.tasks.units.attempt import Attempts
from lazaretto.tasks.units.pending import Output, Pending, Slot, UnitCall
from lazaretto.tasks.units.rows import ITEM, Row, Rows
from lazaretto.values.annotations import type_name, unwrap
from lazaretto.values.codec import Codec, check_with_verify
from lazaretto.values.copies import NO_COPY
from lazaretto.values.digest import digest
from lazaretto.values.functions import bound_digest, identify, named_digest, uses_setup_of
from lazaretto.values.prechecks import refuse_if_huge

Wait = Callable[[Awaitable[Any]], Any]


class Transactions(Protocol):
    """What the unit loop needs of `tasks.transactions.committing.Committer`."""

    slots: int

    def around(self, call: UnitCall) -> AbstractContextManager[tuple[Any, ...]]:
        """Give the call its last arguments, and commit once it has its outputs."""

    def make_together(
        self, quick: Any, rows: list[Row], take: Callable[[int], Rows], slot: Slot
    ) -> tuple[list[UnitCall], Exception | None]:
        """Call some of `rows` in one transaction, by `QuickCalls`, and `take` those that began.

        Returns their calls, of which only the last may have failed. If the others could not be
        committed, it also returns why.
        """


class Caller:
    """Calls `fn(item)`, `fn([items])` or, for a step, whose item is its arguments, `fn(*item)`.

    Every call goes the same way: `prepare`, `make`, and `judge` or `blame` if it has an error. Only
    `make` and `make_async` may be used on another thread than the job's.

    Attributes:
        codec: stores the outputs, by the function's return annotation or by `returns=`.
        setup: has the stage's `setup=` value.
        wrapped: the function, with whatever the run's hooks have put around it.
        encode: returns an output as it is stored, if it fits the type and passes `verify=`.
        transactions: is set while the stage's calls run under `transaction=`.
    """

    transactions: Transactions | None = None

    def __init__(
        self, run: Run, stage: str, fn: Callable[..., Any], options: StageOptions, *, is_step: bool
    ) -> None:
        self.stage = stage
        self.fn = fn
        self.is_step = is_step
        self.is_async = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))
        if self.is_async and options.transaction:
            raise UsageError(
                f'Stage "{stage}" has transaction=, so its function cannot be async: a transaction '
                "belongs to one thread. Use a plain function, with concurrency= if it waits."
            )
        self.is_batched = bool(options.batch_size)
        self.codec = codec_for(fn, options).in_format(run.job_log.state.begun_in)
        self.setup = StageSetup(run, stage, options)
        self._run = run
        self._options = options
        self.wrapped = run.hooks.timed(run.hooks.wrap(fn), options.unit_timeout)
        self.encode = self._encode_verified if options.verify else self.codec.encode_sized
        self._job_id = run.state.public_id
        self._edition = run.state.restarts.get(stage) or run.job_log.state.restarts.get(stage, 0)
        run.masker.learn_call(fn)
        self._host = Attempts(run, options, lambda: self.named, self.shown_item).open

    @cached_property
    def made_from(self) -> MadeFrom:
        """Return what the stage's outputs are made from. Ask before a call, which may change it."""
        key = self._options.key
        keyed = digest(identify(self._run.app.package, fn=key)) if key else ""
        made_from = MadeFrom(key=keyed, bound=bound_digest(self.fn))
        if not self._options.runs_once:
            return made_from
        function = getattr(unwrap(self.fn), "__qualname__", "")
        return made_from.model_copy(update={"named": self.named, "function": function})

    @cached_property
    def named(self) -> str:
        """Return the digest of the data that the function names.

        It takes too long for every stage.
        """
        return named_digest(self._run.app.package, self.fn)

    def prepare(self, batch: Sequence[Pending]) -> UnitCall:
        """Return the call for these units. Nothing is run yet."""
        first = batch[0]
        key = first.entry.key
        unit = Unit(
            self._job_id, self.stage, first.number, key, 1, self._edition, self._host, first
        )
        unit._is_batch = self.is_batched and self._options.batch_size != 1
        if first.alone or first.has_history:
            failed = self._run.state.failures_at(first.place)
            unit.attempt = failed.attempts + 1
            unit._edition = failed.patched or self._edition
            if failed.patched and (earlier := first.earlier) and earlier.key:
                earlier.key = key_for(self._job_id, self.stage, key, failed.patched)
                earlier.stores_key = True
                earlier.doubt = ""
        if len(batch) == 1:
            return UnitCall(batch, unit, first.entry.item if self.is_step else (first.entry.item,))
        unit._batch = functools.cache(functools.partial(self._units_of, batch, unit._declarations))
        items = (
            batch.column(ITEM) if isinstance(batch, Rows) else (each.entry.item for each in batch)
        )
        return UnitCall(batch, unit, (*items,))

    def _units_of(self, batch: Sequence[Pending], shared: list[Declaration]) -> tuple[Unit, ...]:
        unit = functools.partial(
            Unit, self._job_id, self.stage, attempt=1, _edition=self._edition, _declarations=shared
        )
        return tuple(unit(each.number, each.entry.key, _pending=each) for each in batch)

    def take_position(self, call: UnitCall, *, once: bool = False) -> None:
        """Give the call a position of its own. With `once`, it must not be made twice."""
        if isinstance(rows := call.batch, Rows) and len(rows) > 1:
            # No evidence is kept of a batch that crashes, since it is run again in parts.
            self._run.tracker.move(call.place, self._options, once=once)
            self._run.masker.learn_when_needed(lambda: self._with_names(rows.as_given()))
            return
        self._run.tracker.move(call.place, self._options, self.input_of(call), once=once)
        call.has_position = True

    def intent_of(self, call: UnitCall) -> Intent:
        """Return the intent of a call that runs beside others, and must not be made twice."""
        position = self._run.tracker.position_at(call.place, self._options, self.input_of(call))
        return Intent(place=call.place, policy=position.policy, input=position.input, once=True)

    def input_of(self, call: UnitCall) -> Arguments:
        """Return a call's input for evidence: as the call got it, and not as it has left it."""
        args = call.args
        if call.made and not call.is_patched:
            copies = tuple(each.pristine for each in call.batch)
            args = args if any(each is NO_COPY for each in copies) else copies
        return self._with_names(args)

    def _with_names(self, args: Sequence[Any]) -> Arguments:
        if self.is_step:
            return Arguments.of(self.fn, args)
        return Arguments(self._name * len(args), args)

    @cached_property
    def _name(self) -> list[str]:
        """Return the name of the parameter that takes a map's item, in a list."""
        return [*Arguments.of(self.fn, [None]).names]

    def shown_item(self, item: Any) -> Any:
        """Return an item as evidence shows it.

        Any thread may call this, so it has a masker of its own.
        """
        given = self._with_names(item if self.is_step else [item])
        return copy(self._run.masker).preview(given)

    def can_repeat(self, call: UnitCall) -> bool:
        """Return whether a call that has failed can be made again as it was, in this run.

        A map has copies of its items. A step's arguments, and all that its function holds, must be
        plain data that the call has left as it was. And it must use nothing else that the job's
        code sets up.
        """
        if not self.is_step:
            return all(pending.pristine is not NO_COPY for pending in call.batch)
        pending, bound = call.batch[0], self.made_from.bound
        app = self._run.app
        return (
            (not bound or fit(bound, bound_digest(self.fn)) == "same")
            and fit(pending.digest, digest(pending.entry.item)) == "same"
            and not uses_setup_of(app.package, app.job_function, self.fn)
        )

    def items_of(self, call: UnitCall) -> list[Any]:
        """Return an item for each unit. That of a step is its argument, or the tuple of several."""
        return [call.args] if self.is_step and len(call.args) != 1 else [*call.args]

    def make(
        self, call: UnitCall, wait: Wait = awaiting.wait, called: Callable[[], Any] | None = None
    ) -> None:
        """Give the call its outputs or its error. `wait` awaits what an `async def` returns.

        If the function has been `called` already, that returns or raises what it did.
        """
        with call:
            if called or not self.transactions:
                self._make(call, wait, called)
                return
            with self.transactions.around(call) as database:
                self._make(call, wait, functools.partial(self._invoke, call, *database))
        if call.error is not None:  # Its commit may have failed.
            call.outputs = ()

    def _make(self, call: UnitCall, wait: Wait, called: Callable[[], Any] | None) -> None:
        is_async = False
        try:
            returned = called() if called else self._invoke(call)
            if is_async := type(returned) is CoroutineType:
                returned = wait(returned)
        finally:
            _leave(call.unit, wait if is_async else None)
        call.outputs = self._outputs(call.batch, returned)

    async def make_async(self, call: UnitCall) -> None:
        """Make a call on an event loop that runs other calls too."""
        with call:
            try:
                returned = await self._invoke(call)
            finally:
                call.unit._host = None
                if attempt := call.unit._attempt:
                    await attempt.wait_for_steps(sys.exception())
                    attempt.close(None)
            call.outputs = self._outputs(call.batch, returned)

    def _invoke(self, call: UnitCall, *database: Any) -> Any:
        call.made = True
        if self.is_batched:
            return self.wrapped([*call.args], *self.setup.args, *database)
        return self.wrapped(*(call.args + self.setup.args + database))

    def judge(self, call: UnitCall, *, also_poisoned: int = 0) -> Event | None:
        """Return the record with which the call's error would end the run, if it is a failure.

        `also_poisoned` units have been skipped or deferred that the log does not know of yet.
        """
        assert call.error is not None
        tracker = self._run.tracker
        tracker.recount_poisoned(self._options)
        position = tracker.position_at(
            call.place, self._options, self.input_of(call), also_poisoned
        )
        facts = self._facts(call)._replace(seconds=call.seconds)
        verdict, call.fingerprint = self._run.judge(call.error, position, self._options, facts)
        return verdict

    def blame(self, call: UnitCall, others: Sequence[UnitCall] = ()) -> NoReturn:
        """End the run for the call's error. `others` failed beside it, and use no attempt."""
        assert call.error is not None
        facts = self._facts(call, others)
        if not call.has_position:
            facts = facts._replace(seconds=call.seconds)
            self._run.finish_and_save()
            self._run.tracker.move(call.place, self._options, self.input_of(call))
        self._run.fail(call.error, self._options, facts)

    def _facts(self, call: UnitCall, others: Sequence[UnitCall] = ()) -> CallFacts:
        attempt = call.unit._attempt
        return CallFacts(
            step=attempt.step_of(call.error) if attempt and call.error else None,
            declarations=[each for failed in (*others, call) for each in self._wasted(failed)],
            on_old_setup=call.made and self.setup.is_old_for(call.batch[0]),
        )

    def is_put_off(self, call: UnitCall) -> bool:
        return rules.is_put_off(self._run.state, call.error, self._options.transient)

    def _wasted(self, call: UnitCall) -> list[Declaration]:
        """Return what a failed call has declared.

        If it named no cost, it has cost the stage's price.
        """
        declarations = call.unit._declarations
        price = self._options.cost.usd
        if price and call.made and not self.is_put_off(call) and usd_in(declarations) is None:
            return [*declarations, price * len(call.batch)]
        return declarations

    def _outputs(self, batch: Sequence[Pending], returned: Any) -> list[Output]:
        outputs: list[Output] = []
        try:
            if returned is None and not self._options.verify:
                return [self.encode(None)] * len(batch)
            values = _one_each(returned, len(batch)) if self.is_batched else [returned]
            if self.is_batched:
                refuse_if_huge(values)
            outputs.extend(map(self.encode, values))
        except Rejected as error:
            raise self.refusal(batch[len(outputs)], error) from None
        return outputs

    def refusal(self, pending: Pending, error: Rejected) -> Rejected:
        """Return the error of an output that cannot be stored, with the unit that returned it."""
        return Rejected(f"Job {self._job_id}, {pending.place} returned {error}")

    def check(self, pending: Pending, value: Any) -> Output:
        """Return what `encode` does for one unit's output, or raise its `refusal`."""
        try:
            return self.encode(value)
        except Rejected as error:
            raise self.refusal(pending, error) from None

    def _encode_verified(self, value: Any) -> Output:
        assert self._options.verify
        output = self.codec.encode_sized(value)
        check_with_verify(self._options.verify, self.codec, output[0])
        return output


def _leave(unit: Unit, wait: Wait | None) -> None:
    """Close a unit's saves and inner steps, once its function has returned or raised."""
    unit._host = None
    if unit._attempt:
        unit._attempt.close(wait)


def codec_for(fn: Callable[..., Any], options: StageOptions) -> Codec:
    """Return the codec of one output of a stage."""
    if "returns" in options.model_fields_set:
        return Codec(options.returns)
    return Codec.for_output(fn).of_each() if options.batch_size else Codec.for_output(fn)


def _one_each(outputs: Any, count: int) -> list[Any]:
    if outputs is None:
        return [None] * count
    due = "Under batch_size the function must return a list with one output for each item, or None"
    if not isinstance(outputs, Iterable) or isinstance(outputs, str | bytes | Mapping | Set):
        raise UsageError(f"{due}. It returned a {type_name(outputs)}.")
    found = [*islice(outputs, count + 1)]
    if len(found) != count:
        raise UsageError(
            f"{due}. For {count} it returned {'more' if found[count:] else len(found)}."
        )
    return found


class StageSetup:
    """The `setup=` value of one stage in one run.

    Attributes:
        args: what the stage's function gets after its item: the value, or nothing.
    """

    def __init__(self, run: Run, stage: str, options: StageOptions) -> None:
        self.args: tuple[Any, ...] = ()
        self._run = run
        self._stage = stage
        self._options = options
        # The unit for which this run has made the value, if it has.
        self._made_for: str | None = None

    def have_ready(self, first: Pending) -> None:
        """Make the value if it is needed for the call that begins with the unit `first`."""
        options = self._options
        if not options.setup or (self.args and not first.alone):
            return
        run = self._run
        renew = rules.needs_new_setup(
            run.state,
            first.place,
            options.policy(0, run.tracker.units_expected),
            idempotent=options.idempotent,
            has_transient=bool(options.transient),
        )
        if self.args and not renew:
            return
        self.args = ()
        with run.at(Place(part="setup", stage=self._stage), options):
            began = monotonic()
            made = _made_by(options.setup, run.identity, first.place.id, renew=renew)
            run.checkpoints.add_setup_time(monotonic() - began)
        self.args = (made.value,)
        self._made_for = made.unit if made.run is run.identity else None

    def is_old_for(self, unit: Pending) -> bool:
        """Return whether there is a value, and it was not made just for `unit`."""
        return bool(self.args) and self._made_for != unit.place.id


@dataclass
class _Made:
    # What the function held or was given. A value that was made from something else is no use.
    given: object
    value: Any
    # The run that it was made in, and the unit that it was made for.
    run: object
    unit: str


# One value for each piece of code, so that a closure made anew for every job cannot fill memory.
_made: dict[object, _Made] = {}
_lock = threading.RLock()


def _made_by(setup: Callable[[], Any], run: object, unit: str, *, renew: bool) -> _Made:
    """Return this process's value of `setup`. With `renew`, one from an earlier run is dropped."""
    code, given = _parts(setup)
    with _lock:
        usable = code in _made and _same(_made[code].given, given)
        if not usable or (renew and _made[code].run is not run):
            _made.pop(code, None)  # first, since there may be no room for two
            value = setup()
            value = awaiting.wait(value) if inspect.iscoroutine(value) else value
            _made[code] = _Made(given, value, run, unit)
        return _made[code]


def _parts(fn: Callable[..., Any]) -> tuple[object, object]:
    """Return a function's code and what it holds, by which to tell whether it is the same.

    A lambda or a partial is a new object on every run.
    """
    if isinstance(fn, functools.partial):
        code, given = _parts(fn.func)
        return code, (given, fn.args, fn.keywords)
    if inspect.isfunction(fn):
        # What the cells hold now: a loop goes on to put other things in the same cells.
        held = [_content(cell) for cell in fn.__closure__ or ()]
        return (fn.__module__, fn.__code__), (held, fn.__defaults__, fn.__kwdefaults__)
    if inspect.ismethod(fn):
        return fn.__func__, fn.__self__
    return (fn if inspect.isclass(fn) or inspect.isbuiltin(fn) else type(fn)), fn


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has no value yet
        return None


def _same(old: object, new: object) -> bool:
    try:
        return bool(old == new)
    except Exception:  # arrays, for one, refuse to say
        return False
