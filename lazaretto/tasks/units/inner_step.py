"""One call of `current_unit().step`: its options, its own unit, and its output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lazaretto.errors import Rejected, Unverified, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.inside import is_within, step_name
from lazaretto.model.parts import PlaceFailures
from lazaretto.model.position import InStep
from lazaretto.tasks.options import InnerStepOptions
from lazaretto.tasks.unit import Unit, running
from lazaretto.tasks.units.verifying import hold_to
from lazaretto.values.codec import Codec


class InnerStep:
    """One inner step of a unit. An `Attempt` makes it, and stores its output.

    Attributes:
        place: that of its unit, with the step's full name.
        facts: what the rules need to know if it fails.
        unit: what `current_unit()` gives inside it.
    """

    def __init__(
        self,
        outer: Unit,
        place: ev.Place,
        name: str,
        fn: object,
        given: Mapping[str, Any],
        begun_in: int,
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 500 or name != storable(name):
            raise UsageError('A step needs a short name first, as in unit.step("fetch", fetch).')
        if not callable(fn):
            raise UsageError(f'Step "{name}" needs the function itself, not what a call returned.')
        options = InnerStepOptions.checked(f'Step "{name}"', given)
        full_name = step_name(outer._step, name)
        self.place = place.model_copy(update={"step": full_name})
        self.facts = InStep(
            name=full_name, max_attempts=options.max_attempts, once=not options.idempotent
        )
        self.unit = replace(outer, _step=full_name, _declarations=[])
        self._outer = outer
        codec = Codec(options.returns) if "returns" in given else Codec.for_output(fn)
        self._codec = codec.in_format(begun_in)
        self._verify: Callable[[Any], object] | None = options.verify

    def count_attempts(self, failed: PlaceFailures) -> None:
        at = failed.place.step
        name = self.facts.name
        is_ours = not at or is_within(at, name) or is_within(name, at)
        self.unit.attempt = failed.attempts + 1 if is_ours else 1

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Around the call. What one that fails has spent is stored with its unit's outcome."""
        token = running.set(self.unit)
        try:
            yield
        except BaseException:
            self._outer._declarations += self.unit._declarations
            raise
        finally:
            running.reset(token)
            self.unit._host = None

    def checked(self, value: Any) -> Any:
        """`value` as JSON data, if it fits the step's type and passes its `verify=`."""
        try:
            data = self._codec.encode(value)
        except Rejected as error:
            raise Rejected(f"Job {self.unit.job_id}, {self.place} returned {error}") from None
        if self._verify:
            hold_to(self._verify, self._codec, data)
        return data

    def checked_as_given(self, data: Any) -> Any:
        try:
            return self.checked(self._codec.decode_given(data))
        except (Rejected, Unverified) as error:
            raise Rejected(f"The supplied output is refused: {error}") from None

    def output(self, done: ev.StepDone, data: Any) -> Any:
        """What the unit gets."""
        if done.usd:  # so that the stage's `Cost(usd=)` is not counted on top of it
            self._outer._declarations.append(0.0)
        try:
            return self._codec.decode(data)
        except Rejected as error:
            raise Rejected(
                f"The stored output of {self.place} is of another type: {error}. Put the type "
                "back, or give the step a new name, and retry."
            ) from None
