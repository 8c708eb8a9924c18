"""Where in its job a run is."""

from typing import Any

from lazaretto.model.events import Place, Policy, Value
from lazaretto.model.summary import Progress


class InStep(Value):
    """The inner step that a unit is in, with what a verdict needs to know of it."""

    name: str
    max_attempts: int | None = None
    once: bool = False


class Position(Value):
    """All that is needed to charge a failure or a death to the right place.

    A run publishes one before it does anything new. In a worker it goes to the run's slot, where
    the monitor process can read it even after a kill.
    """

    place: Place
    policy: Policy
    # The log's last record when the run came here.
    seq: int = 0
    # The unit's input, masked and shortened.
    input: Any = None
    # The run has not come to the stage in which the run before it failed.
    missed_failed_stage: bool = False
    # The unit's limits, in seconds and bytes.
    timeout: float | None = None
    memory: int | None = None
    progress: Progress = Progress()
    shard_of: str | None = None
    # Other work is unsaved or under way, so a death here is charged to nobody yet.
    shared: bool = False
    # It stands for many units, and the counters say which of them the run is at.
    counting: bool = False
    # The run does nothing but wait to start the unit at `place`.
    only_waits: bool = False

    def in_step(self, step: InStep | None) -> "Position":
        if not step or self.place.part != "unit" or self.place.last:
            return self
        attempts = {"max_attempts": step.max_attempts or self.policy.max_attempts}
        place = self.place.model_copy(update={"step": step.name})
        policy = self.policy.model_copy(update=attempts)
        return self.model_copy(update={"place": place, "policy": policy})


# The counters, which cost far less to write than a position. They hold the unit that has been
# running longest, or else 0; the last unit that the source was asked for; when that oldest one
# began, in milliseconds of the monotonic clock, or 0 if it has only just; and of several that are
# running, the lowest. From `FIRST_CALL` on come pairs, each a running unit or 0, and when it began.
RUNNING, REACHED, BEGAN, LOWEST, FIRST_CALL = range(5)
MOST_CALLS_SHOWN = 256
COUNTER_BYTES = 8 * (FIRST_CALL + 2 * MOST_CALLS_SHOWN)
