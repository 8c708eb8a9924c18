"""What a run tells the process around it, and asks of it."""

from collections.abc import Callable, Iterable
from typing import Any

from lazaretto.model.events import Evidence, Place, Policy, Value
from lazaretto.model.summary import Progress


class Scene(Value):
    """Where a run is: all that is needed to charge its death to the right place."""

    place: Place
    policy: Policy
    # The log's last record when the run came here.
    seq: int = 0
    input: Any = None
    strayed: bool = False
    timeout: float | None = None
    memory: int | None = None
    progress: Progress = Progress()


class Witness:
    """Sees nothing and never interrupts. A worker has a flight recorder in its place."""

    def enter(self, scene: Scene) -> None:
        """The run is now at `scene`."""

    def stand_in(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        """The items that a map is really to run on."""
        return items

    def found(self, args: tuple[Any, ...]) -> None:
        """The next unit has these arguments. Its set-up has not run yet."""

    def call(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        return fn(*args)

    def progressed(self) -> None:
        """The run has written a checkpoint."""

    def interruption(self, before: Place) -> str | None:
        """Why the run should give the job up before this unit, if it should."""
        return None

    def stopping(self) -> bool:
        """Whether the worker is shutting down, which breaks things that units rely on."""
        return False

    def complete(self, evidence: Evidence) -> Evidence:
        """Add what was measured at the current scene."""
        return evidence
