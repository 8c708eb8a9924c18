"""How a unit gets its outcome: by calling the function, or as an operator ordered."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from lazaretto.errors import Poison, Rejected
from lazaretto.model.events import Place, Settled
from lazaretto.tasks.codec import Codec
from lazaretto.tasks.feed import Pending
from lazaretto.tasks.options import StageOptions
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
        place, entry = pending.place, pending.entry
        assert place.unit is not None and place.key is not None
        trouble = self._run.state.trouble(place)
        if trouble.order and trouble.order.action == "skip":
            return Settled(unit=place.unit, key=place.key, outcome="skipped")
        args = entry.item if self._spread else (entry.item,)
        extra = () if entry.fault else self._setup
        unit = Unit(
            self._run.state.id,
            self._stage,
            place.unit,
            place.key,
            trouble.attempts + 1,
            trouble.patched,
        )
        with self._run.at(place, self._options, args[0] if len(args) == 1 else args):
            if entry.fault:
                raise Poison(entry.fault)
            token = running.set(unit)
            try:
                data = self._encode(place, self._fn(*args, *extra))
            finally:
                running.reset(token)
        stored = self._run.log.history.keep(data)
        return Settled(unit=place.unit, key=place.key, value=stored.value, blob=stored.blob)

    @cached_property
    def _setup(self) -> tuple[Any, ...]:
        if not self._options.setup:
            return ()
        with self._run.at(Place(part="setup", stage=self._stage), self._options):
            return (setup_value(self._options.setup),)

    def _encode(self, place: Place, output: Any) -> Any:
        try:
            return self.codec.encode(output)
        except Rejected as error:
            raise Rejected(f"Job {self._run.state.id}, {place} returned {error}") from None
