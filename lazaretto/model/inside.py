"""What a unit that is not settled yet has stored of its own progress: saves and inner steps."""

from lazaretto.model import events as ev
from lazaretto.model.fitting import BY_POSITION, fit
from lazaretto.model.parts import Folded, PlaceFailures

# Progress takes back so many of a unit's attempts, and no more, so that no loop is endless.
MOST_FORGIVEN = 30
_WITHIN = " > "


def step_name(outer: str | None, name: str) -> str:
    """The full name of a step, which begins with those of the steps that it is inside."""
    name = name.replace(">", ">>")
    return f"{outer}{_WITHIN}{name}" if outer else name


def is_within(step: str | None, outer: str) -> bool:
    """Whether `step` is the step `outer`, or is inside it."""
    return step is not None and (step == outer or step.startswith(outer + _WITHIN))


class Inside(Folded):
    """Belongs to a `JobState`. Steps go by their full names, and the unit itself by ""."""

    place: ev.Place
    # The record of the last save of the unit, and of each step that saves.
    saves: dict[str, int] = {}
    # The record that has each finished step's output.
    steps: dict[str, int] = {}
    # Steps that are not idempotent, have been started, and have no output of their own.
    started: dict[str, ev.Intent] = {}
    # Whether any such step has finished, and their names, which a snapshot of format 1 lacks.
    has_effects: bool = False
    effects: list[str] = []
    # Such steps that ran for an item which has changed since. Each waits for a person.
    earlier_effects: list[str] = []
    # The unit has been poisoned, or a change of its source accepted, since it last stored anything.
    is_in_doubt: bool = False
    # See `InnerProgress.read`.
    read: list[str] = []
    # The step that a suspect has announced, until that is finished.
    entered: str | None = None
    # Of the unit's attempts: those that progress has taken back, and those that it never will.
    forgiven: int = 0
    lost: int = 0
    # What its saves and steps have cost, and the last `progress()` that came with one.
    usd: float = 0
    told: tuple[float, float] | None = None

    @property
    def open_steps(self) -> list[ev.Intent]:
        """Those that may or may not have had their effect."""
        return [intent for name, intent in [*self.started.items()] if name not in self.steps]

    @property
    def all_effects(self) -> list[str]:
        """The steps that are not idempotent and have been started, for this item or any before."""
        finished = self.effects or ([*self.steps] if self.has_effects else [])
        return [*self.earlier_effects, *finished, *self.started]

    def is_of(self, place: ev.Place) -> bool:
        """Whether this was made from the item that the unit at `place` has."""
        was = self.place
        if None not in (was.mark, place.mark) and was.mark != place.mark:
            return False
        if self.is_in_doubt and was.stamp and place.stamp and was.stamp != place.stamp:
            return False
        may_vary = was.keyed == place.keyed != BY_POSITION and not self.is_in_doubt
        return fit(was.digest, place.digest, may_vary=may_vary) != "other"

    def apply(self, event: ev.InnerEvent, seq: int, failed: PlaceFailures) -> None:
        self.place = event.place
        self.is_in_doubt = False
        name = event.place.step or ""
        if isinstance(event, ev.Intent):
            self.entered = name
            if event.once:
                self.started[name] = event
                self.earlier_effects = [each for each in self.earlier_effects if each != name]
            return
        if isinstance(event, ev.InnerProgress):
            self.usd += event.usd
            self.told = event.told or self.told
            self.read = event.read or self.read
        if isinstance(event, ev.Saved):
            self.saves[name] = seq
        else:
            self.entered = None
            was_once = self.started.pop(name, None) is not None
            if isinstance(event, ev.StepPutOff):
                return
            if was_once:
                self.has_effects = True
                self.effects.append(name)
            self.steps[name] = seq
            self.saves.pop(name, None)
        self._forgive(failed, name, finished=isinstance(event, ev.StepDone))

    def _forgive(self, failed: PlaceFailures, name: str, *, finished: bool) -> None:
        """A step's attempts are its own: progress elsewhere in the unit does not take them back."""
        at = failed.place.step
        count = failed.attempts - self.lost
        if count <= 0 or failed.fate:
            return
        if at and finished and is_within(at, name):
            failed.attempts = self.lost
        elif (not at or is_within(name, at)) and self.forgiven + count <= MOST_FORGIVEN:
            self.forgiven += count
            failed.attempts = self.lost

    def release(self, step: str | None) -> None:
        """An operator has asked for fresh attempts, having seen a failure at `step`."""
        self.forgiven = 0
        self.lost = 0
        if step and self.started.pop(step, None):
            self.steps.pop(step, None)  # an output that was given by hand, and did not fit

    def supply(self, step: str, seq: int) -> None:
        """An operator's record has the output of a step that is not idempotent."""
        self.steps[step] = seq
