"""How a unit gets its outcome: by calling the function, or as an operator ordered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from lazaretto.errors import Poison, Rejected, Unverified
from lazaretto.model.events import Action, Place, Settled
from lazaretto.tasks.codec import Codec
from lazaretto.tasks.feed import Pending
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.patches import patched
from lazaretto.tasks.run import Run
from lazaretto.tasks.setups import setup_value
from lazaretto.tasks.unit import Unit, running


class Caller:
    """Calls `fn(item)`, or for a step, whose item is its arguments, `fn(*item)`."""

    def __init__(
        self, run: Run, stage: str, fn: Callable[..., Any], options: StageOptions, *, spread: bool
    ) -> None:
        self._run, self._stage, self._fn, self._options = run, stage, fn, options
        self._spread = spread
        given = "returns" in options.model_fields_set
        self.codec = Codec(options.returns) if given else Codec.for_output(fn)

    def settle(self, pending: Pending) -> Settled:
        place = pending.place
        assert place.unit is not None and place.key is not None
        trouble = self._run.state.trouble(place)
        if trouble.order and trouble.order.action == "skip":
            return Settled(unit=place.unit, key=place.key, outcome="skipped")
        job_id, attempt = self._run.state.id, trouble.attempts + 1
        unit = Unit(job_id, self._stage, place.unit, place.key, attempt, trouble.patched)
        stored = self._run.log.history.keep(self._output(pending, unit, trouble.order))
        return Settled(unit=place.unit, key=place.key, value=stored.value, blob=stored.blob)

    def _output(self, pending: Pending, unit: Unit, order: Action | None) -> Any:
        place, entry = pending.place, pending.entry
        args = entry.item if self._spread else (entry.item,)
        if order or entry.fault:
            with self._in(place, unit, args):
                if not (order and order.data):
                    raise Poison(entry.fault)
                data = self._run.log.history.value(
                    order.data, self._run.state.trouble(place).ordered
                )
                if order.action == "supply":
                    return self._supplied(place, data)
                args = patched(self._fn, args, data)
        self._run.witness.found(args)
        extra = self._setup
        with self._in(place, unit, args):
            return self._checked(place, self._run.witness.call(self._fn, (*args, *extra)))

    @contextmanager
    def _in(self, place: Place, unit: Unit, args: tuple[Any, ...]) -> Iterator[None]:
        with self._run.at(place, self._options, args[0] if len(args) == 1 else args):
            token = running.set(unit)
            try:
                yield
            finally:
                running.reset(token)

    @cached_property
    def _setup(self) -> tuple[Any, ...]:
        if not self._options.setup:
            return ()
        with self._run.at(Place(part="setup", stage=self._stage), self._options):
            return (setup_value(self._options.setup),)

    def _checked(self, place: Place, output: Any) -> Any:
        try:
            data = self.codec.encode(output)
        except Rejected as error:
            raise Rejected(f"Job {self._run.state.id}, {place} returned {error}") from None
        if verify := self._options.verify:
            try:
                passed = bool(verify(self.codec.decode(data)))
            except Exception as error:
                why = f"verify= raised {type(error).__name__}: {error}"
                raise Unverified(why, data) from error
            if not passed:
                raise Unverified("verify= turned the output down.", data)
        return data

    def _supplied(self, place: Place, data: Any) -> Any:
        try:
            return self._checked(place, self.codec.decode(data))
        except (Rejected, Unverified) as error:
            raise Rejected(f"The supplied output is refused: {error}") from None
