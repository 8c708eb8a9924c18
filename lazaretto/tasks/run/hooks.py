"""What a run tells the process around it, and asks of it."""

from collections.abc import Awaitable, Callable, Iterable
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from lazaretto.model.events import Evidence, Place, Policy, Value
from lazaretto.model.summary import Progress

if TYPE_CHECKING:
    from lazaretto.tasks.run.run import Run


class Position(Value):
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
    shard_of: str | None = None
    # Other work is unsaved or under way, so a death here is charged to nobody yet.
    shared: bool = False
    # It stands for many units. Which of them the run is at is in the witness's counters.
    counting: bool = False


# What each counter holds, written at far less cost than a scene: the first unit that is running
# or else 0, the last that the source was asked for, and when that first one began, in
# milliseconds of the monotonic clock, or 0 if it has only just.
RUNNING, REACHED, BEGAN = range(3)


class Hooks:
    """Sees nothing and never interrupts. A worker has a flight recorder in its place."""

    # Whether it must see every unit, alone and with all before it saved.
    watches_each_unit = False
    # Whether the run is that of a child inside a step of its parent.
    inline = False

    def __init__(self) -> None:
        self.counters = memoryview(bytearray(24)).cast("q")

    def enter(self, position: Position) -> None:
        """The run is now at `scene`."""

    def stand_in(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
        """The items that a map is really to run on."""
        return items

    def watched(self, run: "Run", fn: Callable[..., Any]) -> Callable[..., Any]:
        """The function that a stage is really to call."""
        return fn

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


def between(
    before: Callable[[], object], fn: Callable[..., Any], after: Callable[[], object]
) -> Callable[..., Any]:
    """`fn`, with `before` each of its calls and `after` each that returns, awaited or not."""

    async def awaited(returned: Awaitable[Any]) -> Any:
        output = await returned
        after()
        return output

    def call(*args: Any) -> Any:
        before()
        if isinstance(returned := fn(*args), CoroutineType):
            return awaited(returned)
        after()
        return returned

    return call
