"""How units get their outcomes: by calling the function, or as an operator or a policy says."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from itertools import islice
from time import monotonic
from types import CoroutineType
from typing import Any, NoReturn

from lazaretto.errors import Poison, Rejected, SourceChanged, Unverified, UsageError
from lazaretto.model import rules
from lazaretto.model.events import Place, Settled
from lazaretto.model.parts import PlaceFailures
from lazaretto.model.tagged import untagged
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import Unit, running
from lazaretto.tasks.units import awaiting
from lazaretto.tasks.units.batching import place_of
from lazaretto.tasks.units.feed import GONE, Pending
from lazaretto.tasks.units.patches import patched, refuse_shown_text, with_fields
from lazaretto.tasks.units.setups import made_by
from lazaretto.values.annotations import type_name
from lazaretto.values.codec import Codec

Args = tuple[Any, ...]
# An output as JSON data, and its size.
Encoded = tuple[Any, int]

# A dead connection may raise what `transient=` names. An outage does too, so the gaps grow.
_RENEW_AFTER_WAITS = (2, 8, 32, 128)
_REPLACED = (
    "The item at this place is not the one that failed here, so what was decided for that one was "
    "not done. Retry runs it as it is now."
)


class Caller:
    """Calls `fn(item)`, `fn([items])` or, for a step, whose item is its arguments, `fn(*item)`."""

    def __init__(
        self, run: Run, stage: str, fn: Callable[..., Any], options: StageOptions, *, is_step: bool
    ) -> None:
        self._run, self.stage, self._options = run, stage, options
        self._given, self._fn = fn, run.hooks.watched(run, fn)
        self.is_step, self.is_async = (
            is_step,
            any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__))),
        )
        self._batched, self._verify = bool(options.batch_size), options.verify
        self._tools: Args = ()
        # The unit for which this run has made the `setup=` value, if it has.
        self._made_for: str | None = None
        self._job_id = run.state.public_id
        self._edition = run.state.restarts.get(stage) or run.origin.state.restarts.get(stage, 0)
        # How long the call in `settle` took, if there was one.
        self.seconds = 0.0
        if "returns" in options.model_fields_set:
            self.codec = Codec(options.returns)
        else:
            self.codec = Codec.for_output(fn).of_each() if self._batched else Codec.for_output(fn)

    def unit(self, batch: list[Pending]) -> Unit:
        """What `current_unit()` is to give."""
        first = batch[0]
        unit = Unit(self._job_id, self.stage, first.number, first.entry.key, 1, self._edition)
        if first.alone:
            failed = self._run.state.failures_at(first.place)
            unit.attempt, unit._edition = failed.attempts + 1, failed.patched or self._edition
        elif len(batch) > 1:
            unit._batch = tuple(self.unit([each]) for each in batch)
            for each in unit._batch:
                each._declarations = unit._declarations
        return unit

    def set_up(self, first: Pending) -> None:
        """Have the `setup=` value ready for the call that begins with `first`."""
        if not (setup := self._options.setup):
            return
        run = self._run
        renew = self._needs_new_value(first)
        if renew or not self._tools:
            self._tools = ()
            with run.at(Place(part="setup", stage=self.stage), self._options):
                began = monotonic()
                made = made_by(setup, run.identity, first.place.id, renew=renew)
                run.setup_seconds += monotonic() - began
            self._tools = (made.value,)
            self._made_for = made.unit if made.run is run.identity else None

    def _needs_new_value(self, first: Pending) -> bool:
        """A value that has died, such as a dropped connection, must not poison a unit."""
        state, place = self._run.state, first.place
        if self._tools and not first.alone:
            return False
        if not self._options.idempotent:  # it has no attempt to spare for finding out
            return True
        failed, policy = state.failures_at(place), self._options.policy(0, self._run.units_expected)
        if failed.put_off in _RENEW_AFTER_WAITS[0 if self._options.transient else 1 :]:
            return True
        if not rules.is_last_attempt(state, place, policy):
            return False
        if failed.failures or failed.put_off:
            return rules.may_blame_setup(state, place, policy, failed.detail)
        return state.must_run_alone(place)

    def invoke(self, batch: list[Pending]) -> Any:
        if self._batched:
            return self._fn([each.entry.item for each in batch], *self._tools)
        return self._fn(batch[0].entry.item, *self._tools)

    def outputs(
        self, batch: list[Pending], wait: Callable[[Awaitable[Any]], Any] = awaiting.wait
    ) -> list[Encoded]:
        """Make the call of a map, with no scene of its own. What it raises is for `blame`."""
        returned = self.invoke(batch)
        return self.encoded(batch, wait(returned) if type(returned) is CoroutineType else returned)

    def output(self, pending: Pending) -> Encoded:
        """As `outputs`, for one unit without `batch_size`, in as few calls as can be."""
        returned = self._fn(pending.entry.item, *self._tools)
        if type(returned) is CoroutineType:
            returned = awaiting.wait(returned)
        return self._checked(pending, returned)

    def encoded(self, batch: list[Pending], returned: Any) -> list[Encoded]:
        if not self._batched:
            return [self._checked(batch[0], returned)]
        return [*map(self._checked, batch, _one_each(returned, len(batch)))]

    def blame(
        self, batch: list[Pending], unit: Unit, error: BaseException, seconds: float
    ) -> NoReturn:
        self._run.wind_up()
        self._run.judge.seconds = seconds
        with self._in(batch, unit, self._args(batch), called=seconds > 0):
            raise error

    def settle(self, batch: list[Pending], unit: Unit) -> list[Encoded]:
        """The outcomes of a call that has a scene of its own. Each may be a whole `Settled`."""
        first, self.seconds = batch[0], 0
        if not first.alone:
            return self._call(batch, unit, self._args(batch))
        failed = self._run.state.failures_at(first.place)
        order = failed.order and failed.order.action
        if (
            (order or failed.fate)
            and first.place.mark not in (None, failed.mark)
            and failed.failures
        ):
            with self._in(batch, unit, (first.entry.item,)):
                raise SourceChanged(_REPLACED)
        if failed.fate == "defer":
            return [(Settled(unit=unit.number, key=unit.key, outcome="deferred"), 0)]
        if failed.fate == "skip" or order in ("skip", "dismiss"):
            return [(Settled(unit=unit.number, key=unit.key, outcome="skipped"), 0)]
        outputs = self._as_ordered(batch, unit, failed)
        if first.landmark:
            stored = vars(self._run.log.reader.values.keep(outputs[0][0]))
            return [(Settled(unit=unit.number, key=unit.key, **stored, mark=first.landmark), 0)]
        return outputs

    def _args(self, batch: list[Pending]) -> Args:
        items = tuple(each.entry.item for each in batch)
        return items[0] if self.is_step else items

    def _as_ordered(self, batch: list[Pending], unit: Unit, failed: PlaceFailures) -> list[Encoded]:
        run, entry, args = self._run, batch[0].entry, self._args(batch)
        if failed.order or entry.fault:
            with self._in(batch, unit, args):
                if not (failed.order and failed.order.data):
                    raise SourceChanged(GONE) if entry.fault is GONE else Poison(entry.fault)
                data = run.log.reader.values.read(failed.order.data, failed.ordered)
                if failed.order.action == "supply":
                    return [self._supplied(batch[0], data)]
                if failed.order.partial and entry.fault is GONE:
                    raise SourceChanged(GONE)
                data = untagged(data)
                refuse_shown_text(data, args, run.masker)
                if failed.order.partial:
                    args = with_fields(args, data, entry.due)
                else:
                    fn = _unannotated if self._batched else self._given
                    args = patched(fn, args, data, entry.due)
        return self._call(batch, unit, args)

    def _call(self, batch: list[Pending], unit: Unit, args: Args) -> list[Encoded]:
        run = self._run
        run.hooks.found(args)
        self.set_up(batch[0])
        with self._in(batch, unit, args, called=True, once=not self._options.idempotent):
            given, began = ([*args],) if self._batched else args, monotonic()
            returned = run.hooks.call(self._fn, (*given, *self._tools))
            if type(returned) is CoroutineType:
                returned = awaiting.wait(returned)
            self.seconds = monotonic() - began or 1e-9
            return self.encoded(batch, returned)

    @contextmanager
    def _in(
        self,
        batch: list[Pending],
        unit: Unit,
        args: Args,
        *,
        called: bool = False,
        once: bool = False,
    ) -> Iterator[None]:
        shown = args[0] if len(args) == 1 else args
        with self._run.at(place_of(batch), self._options, shown, once=once):
            token = running.set(unit)
            try:
                yield
            except BaseException as error:
                self._run.judge.waste(unit, error, self._options if called else None)
                self._run.judge.had_used_setup = (
                    called and bool(self._tools) and self._made_for != batch[0].place.id
                )
                raise
            finally:
                running.reset(token)

    def _checked(self, pending: Pending, output: Any) -> Encoded:
        try:
            encoded = self.codec.encode_sized(output)
        except Rejected as error:
            raise Rejected(f"Job {self._job_id}, {pending.place} returned {error}") from None
        if self._verify:
            data = encoded[0]
            shown = untagged(data)
            try:
                verdict = self._verify(self.codec.decode(data))
                if type(verdict) is CoroutineType:
                    verdict.close()
                    raise TypeError("verify= must be a plain function, not async")
                passed = bool(verdict)
            except Exception as error:
                raise Unverified(
                    f"verify= raised {type(error).__name__}: {error}", shown
                ) from error
            if not passed:
                raise Unverified("verify= turned the output down.", shown)
        return encoded

    def given(self, pending: Pending, data: Any) -> Encoded:
        """An output that comes from a person, as JSON data, held to the type and to `verify`."""
        return self._checked(pending, self.codec.decode_given(data))

    def delegated(self, pending: Pending, data: Any) -> Encoded:
        """As `given`, for the stored result of a child job."""
        return self._checked(pending, self.codec.decode(data))

    def _supplied(self, pending: Pending, data: Any) -> Encoded:
        try:
            return self.given(pending, data)
        except (Rejected, Unverified) as error:
            raise Rejected(f"The supplied output is refused: {error}") from None


def _unannotated(*items: Any) -> None:
    """Stands for a batch's function in a patch, whose input is one item and not a list."""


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
