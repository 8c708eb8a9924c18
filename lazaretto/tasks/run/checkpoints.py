"""Writing a run's checkpoints."""

from lazaretto.model.events import Checkpoint, Failure, MadeFrom
from lazaretto.tasks.options import Shared
from lazaretto.tasks.run.checkpoint_policy import CheckpointPolicy
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import OwnedLog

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
        """The last checkpoint of this run, saved or not."""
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
        if not all(part.only_in_place for part in parts):
            self._hooks.saved()
        if in_place := [event for part in parts for event in part.in_place]:
            self._hooks.recorded(self.log.state, in_place)
            untold = self._untold
            self._untold = []
            for failure, error in untold:
                self._hooks.charged(self.log, failure, error)

    def hold(self, checkpoint: Checkpoint) -> None:
        """Let `checkpoint` share the next record."""
        self.unsaved += (checkpoint,)

    def tell_once_saved(self, failure: Failure, error: BaseException | None) -> None:
        """For a failure that is recorded in place, by the next record."""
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
            if part.made_from and not part.only_in_place:
                return part.made_from
        known = self.log.state.stages.get(stage)
        return known.made_from if known else _NOTHING

    def leave_stage(self, name: str) -> None:
        """The job's code has come through this stage. One without a checkpoint does not count."""
        self.read_by_units = set()
        self.named = ""
        if name in self.log.state.stages or (self.unsaved and self.unsaved[-1].stage == name):
            self.previous_stage = name
            self._listed.update(self._known_of(name).read_by_job)
