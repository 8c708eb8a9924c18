"""How units get their outcomes: by calling the function, or as an operator or a policy says."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

from lazaretto.errors import Poison, Rejected, SourceChanged, Unverified, UsageError
from lazaretto.model.events import Place, Settled
from lazaretto.tasks.batching import place_of
from lazaretto.tasks.codec import Codec, type_name
from lazaretto.tasks.feed import GONE, Pending
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.patches import patched
from lazaretto.tasks.run import Run
from lazaretto.tasks.setups import setup_value
from lazaretto.tasks.unit import Unit, running

Args = tuple[Any, ...]

_REPLACED = (
    "The item at this place is not the one that failed here, so what was decided for that one was "
    "not done. Retry runs it as it is now."
)


class Caller:
    """Calls `fn(item)`, `fn([items])` or, for a step, whose item is its arguments, `fn(*item)`."""

    def __init__(
        self, run: Run, fn: Callable[..., Any], options: StageOptions, *, is_step: bool
    ) -> None:
        self._run, self._fn, self._options, self.is_step = run, fn, options, is_step
        self._tools: Args = ()
        if "returns" in options.model_fields_set:
            self.codec = Codec(options.returns)
        else:
            self.codec = (
                Codec.for_output(fn).of_each() if options.batch_size else Codec.for_output(fn)
            )

    def settle(self, batch: list[Pending]) -> list[Settled]:
        units = [self._unit(each.place) for each in batch]
        trouble = self._run.state.trouble(batch[0].place)
        order = trouble.order and trouble.order.action
        if (order or trouble.fate) and batch[0].place.mark not in (None, trouble.mark):
            with self._in(batch[0].place, units, (batch[0].entry.item,)):
                raise SourceChanged(_REPLACED)
        if trouble.fate == "defer":
            return [Settled(unit=units[0].number, key=units[0].key, outcome="deferred")]
        if trouble.fate == "skip" or order in ("skip", "dismiss"):
            return [Settled(unit=units[0].number, key=units[0].key, outcome="skipped")]
        stored = map(self._run.log.history.keep, self._outputs(batch, units))
        return [
            Settled(unit=unit.number, key=unit.key, **dict(each), mark=pending.landmark)
            for unit, each, pending in zip(units, stored, batch, strict=True)
        ]

    def _unit(self, place: Place) -> Unit:
        state, trouble = self._run.state, self._run.state.trouble(place)
        assert place.stage and place.unit and place.key is not None
        edition = trouble.patched or state.restarts.get(place.stage, 0)
        return Unit(state.id, place.stage, place.unit, place.key, trouble.attempts + 1, edition)

    def _outputs(self, batch: list[Pending], units: list[Unit]) -> list[Any]:
        place, entry = place_of(batch), batch[0].entry
        trouble = self._run.state.trouble(place)
        args: Args = entry.item if self.is_step else tuple(each.entry.item for each in batch)
        if trouble.order or entry.fault:
            with self._in(place, units, args):
                if not (trouble.order and trouble.order.data):
                    raise SourceChanged(GONE) if entry.fault is GONE else Poison(entry.fault)
                data = self._run.log.history.value(trouble.order.data, trouble.ordered)
                if trouble.order.action == "supply":
                    return [self._supplied(place, data)]
                takes_item = _unannotated if self._options.batch_size else self._fn
                args = patched(takes_item, args, data, entry.due)
        self._run.witness.found(args)
        extra = self._setup(place)
        with self._in(place, units, args):
            if not self._options.batch_size:
                return [self._checked(place, self._run.witness.call(self._fn, (*args, *extra)))]
            outputs = _one_each(self._run.witness.call(self._fn, ([*args], *extra)), len(batch))
            return [self._checked(p.place, out) for p, out in zip(batch, outputs, strict=True)]

    @contextmanager
    def _in(self, place: Place, units: list[Unit], args: Args) -> Iterator[None]:
        with self._run.at(place, self._options, args[0] if len(args) == 1 else args):
            token = running.set(replace(units[0], _batch=(*units,)) if units[1:] else units[0])
            try:
                yield
            finally:
                running.reset(token)

    def _setup(self, place: Place) -> Args:
        if self._options.setup and not self._tools:
            with self._run.at(Place(part="setup", stage=place.stage), self._options):
                self._tools = (setup_value(self._options.setup),)
        return self._tools

    def _checked(self, place: Place, output: Any) -> Any:
        try:
            data = self.codec.encode(output)
        except Rejected as error:
            raise Rejected(f"Job {self._run.state.id}, {place} returned {error}") from None
        if verify := self._options.verify:
            try:
                passed = bool(verify(self.codec.decode(data)))
            except Exception as error:
                raise Unverified(f"verify= raised {type(error).__name__}: {error}", data) from error
            if not passed:
                raise Unverified("verify= turned the output down.", data)
        return data

    def _supplied(self, place: Place, data: Any) -> Any:
        try:
            return self._checked(place, self.codec.decode(data))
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
