"""Decides when a run checkpoints, by what a crash would cost, and writes its checkpoints."""

import statistics
import time
from collections import deque

from lazaretto.model.events import Checkpoint, Failure, MadeFrom
from lazaretto.tasks.options import Shared, StageOptions
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import OwnedLog

AFTER_MS = 500.0
AFTER_USD = 0.01
# The promise is 2%. The rest is for the unit loop, and for the write that ends a stage.
SHARE_FOR_SAVING = 0.012
_LONGEST_STRETCH = 60.0
# After a worker's loss: how many cheap units are recorded one by one, and then how many at a time.
CAREFUL_UNITS = 1000


class CheckpointPolicy:
    """Counts one run's unsaved work, across its stages, and says when a checkpoint is due."""

    def __init__(self, write_seconds: float, cleared: int = 0) -> None:
        self._writes = deque([write_seconds], maxlen=5)
        self._usual_write = write_seconds
        # When the last checkpoint was written, and what has been spent since.
        self._since = time.monotonic()
        self._declared_ms = 0.0
        self.usd = 0.0
        # The work that was done since the job's worker was last lost.
        self._units = cleared
        self._seconds = 0.0

    def spent(self, declared_ms: float, usd: float) -> None:
        self._declared_ms += declared_ms
        self.usd += usd

    def window(self, options: Shared) -> float:
        """Return the seconds of work that may go unsaved."""
        after = options.checkpoint_after.ms
        stretched = min(self._usual_write / SHARE_FOR_SAVING, _LONGEST_STRETCH)
        return max((AFTER_MS if after is None else after) / 1000, stretched)

    def due(self, options: Shared) -> bool:
        if not options.saves_in_bulk:
            return True
        limit = options.checkpoint_after.usd
        if self.usd and self.usd + 1e-12 >= (AFTER_USD if limit is None else limit):
            return True
        return max(time.monotonic() - self._since, self._declared_ms / 1000) >= self.window(options)

    def saved(self, write_seconds: float) -> None:
        # The median, so that one write that sat through an outage stretches nothing.
        self._writes.append(write_seconds)
        self._usual_write = statistics.median_low(self._writes)
        self._since = time.monotonic()
        self._declared_ms = 0
        self.usd = 0

    def worked(self, units: int, seconds: float) -> None:
        self._units += units
        self._seconds += seconds

    def within_reach(self, options: StageOptions) -> bool:
        """Return whether the run before this one could have got as far without saving."""
        if self._units < options.at_once * options.most_in_transaction:
            return True
        if (
            options.transaction
            or not options.shares_checkpoints
            or (self.has_cleared_enough(options) and options.concurrency > 1)
        ):
            return False
        return self._seconds < 2 * self.window(options) * options.concurrency

    def has_cleared_enough(self, options: StageOptions) -> bool:
        """Return whether enough units have run alone since a lost worker to share checkpoints."""
        return options.shares_checkpoints and self._units >= CAREFUL_UNITS + options.at_once


# These keep a record that steps share small.
_MOST_STEPS = 250
_LARGE_STEP_BYTES = 4096
_NOTHING = MadeFrom()


class CheckpointWriter:
    """Writes the checkpoints of one run's stages. Those of cheap steps wait to share a record.

    Attributes:
        log: the log that they go to.
        policy: says when one is due.
        unsaved: the checkpoints that wait.
        previous_stage: the last stage that the job's code has come through, or "" for none. It is
            None if no code is running, as when a fork is being copied.
        read_by_units: the maps whose outputs the units of the current stage have read in this run.
        named: see `MadeFrom.named`, for the current stage, if an inner step has set it.
        read_by_job: those that the job's own code has read.
    """

    def __init__(self, owned: OwnedLog, hooks: Hooks, previous_stage: str | None = "") -> None:
        self.log = owned.log
        self.policy = CheckpointPolicy(self.log.write_seconds, self.log.state.cleared)
        self.unsaved: tuple[Checkpoint, ...] = ()
        self.previous_stage = previous_stage
        self.read_by_units: set[str] = set()
        self.named = ""
        self.read_by_job: set[str] = set()
        # Those of the last that an earlier stage lists already.
        self._listed: set[str] = set()
        self._owned = owned
        self._hooks = hooks
        self._last_saved: Checkpoint | None = None
        self._setup_seconds = 0.0
        self._untold: list[tuple[Failure, BaseException | None]] = []

    @property
    def latest(self) -> Checkpoint | None:
        """Return the last checkpoint of this run, saved or not."""
        return self.unsaved[-1] if self.unsaved else self._last_saved

    def save(self, checkpoint: Checkpoint | None = None) -> None:
        """Write the steps that are unsaved, and `checkpoint`, as one record."""
        parts = [*self.unsaved, checkpoint] if checkpoint else [*self.unsaved]
        if not parts:
            return
        of_the_record = {
            "steps": parts[:-1],
            "write_ms": float(f"{self.log.write_seconds * 1000:.2g}"),
            "setup_ms": round(self._setup_seconds * 1000),
        }
        self._owned.append(parts[-1].model_copy(update=of_the_record))
        self.unsaved = ()
        self._last_saved = parts[-1]
        self._setup_seconds = 0
        self.policy.saved(self.log.write_seconds)
        self._tell(parts)

    def _tell(self, parts: list[Checkpoint]) -> None:
        if not all(part.is_only_mid_run for part in parts):
            self._hooks.saved()
        if events := [event for part in parts for event in part.in_place]:
            self._hooks.recorded(self.log.state, events)
            untold = self._untold
            self._untold = []
            for failure, error in untold:
                self._hooks.charged(self.log, failure, error)

    def hold(self, checkpoint: Checkpoint) -> None:
        """Let `checkpoint` share the next record."""
        self.unsaved += (checkpoint,)

    def tell_once_saved(self, failure: Failure, error: BaseException | None) -> None:
        """Report a mid-run failure to the hooks once the next record has stored it."""
        self._untold.append((failure, error))

    def save_in_time(self, step: Checkpoint, options: Shared, *, now: bool = False) -> None:
        """Let `step` wait for a later record, if it is small and `options` allow that."""
        self.hold(step)
        state = self.log.state
        large = (
            len(self.unsaved) >= _MOST_STEPS
            or any(unit.blob for unit in step.units)
            or len(step.model_dump_json()) > _LARGE_STEP_BYTES
        )
        under_suspicion = state.suspect or (state.split and state.split.stage == step.stage)
        needs_care = now or under_suspicion or self._hooks.watches_each_unit
        if large or needs_care or self.policy.due(options):
            self.save()

    def add_setup_time(self, seconds: float) -> None:
        self._setup_seconds += seconds

    def made_from(self, stage: str, given: MadeFrom) -> MadeFrom | None:
        """Return `given` with all that has been read, unless the log says just that already."""
        known = self._known_of(stage)
        by_units = {*known.read_by_units, *given.read_by_units, *self.read_by_units}
        by_job = {*known.read_by_job, *given.read_by_job, *(self.read_by_job - self._listed)}
        is_more = len(by_units) + len(by_job) > len(known.read_by_units) + len(known.read_by_job)
        named = given.named or self.named or known.named
        if not is_more and (given.key, given.bound, named) == (known.key, known.bound, known.named):
            return None
        read = {"read_by_units": sorted(by_units), "read_by_job": sorted(by_job)}
        return given.model_copy(update={"named": named, **read})

    def _known_of(self, stage: str) -> MadeFrom:
        for part in reversed(self.unsaved):
            if part.stage != stage:
                break
            if part.made_from and not part.is_only_mid_run:
                return part.made_from
        known = self.log.state.stages.get(stage)
        return known.made_from if known else _NOTHING

    def leave_stage(self, name: str) -> None:
        """Note that the job's code has come through this stage.

        One without a checkpoint does not count.
        """
        self.read_by_units = set()
        self.named = ""
        if name in self.log.state.stages or (self.unsaved and self.unsaved[-1].stage == name):
            self.previous_stage = name
            self._listed.update(self._known_of(name).read_by_job)
