"""Tracking where a run is."""

from collections.abc import Callable

from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.position import BEGAN, FIRST_CALL, LOWEST, REACHED, RUNNING, Position
from lazaretto.model.summary import Progress, of_own_units, progress
from lazaretto.tasks.options import Shared
from lazaretto.tasks.run.checkpoints import CAREFUL_UNITS, CheckpointWriter
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.ownership import OwnedLog

_NO_INPUT = object()
# Until a source's size is known, its first few rows would make any share look large.
_ASSUMED_UNITS = 1000


class PositionTracker:
    """Publishes a run's position before each thing that it does, so that a death can be blamed.

    A unit that is called alone gets a position of its own. Units that share a call, a checkpoint
    or a process share one position, and only counters say which of them is running.
    """

    def __init__(
        self,
        owned: OwnedLog,
        checkpoints: CheckpointWriter,
        hooks: Hooks,
        masker: Masker,
        policy: ev.Policy,
    ) -> None:
        """`policy` is the job's own."""
        self.position = Position(place=ev.Place(part="code"), policy=policy)
        self._owned = owned
        self._log = owned.log
        self._checkpoints = checkpoints
        self._hooks = hooks
        self._counters = hooks.counters
        self._masker = masker
        self._progress = progress(self._log.state)
        # The stage whose units `_progress` keeps count of.
        self._counted_stage: str | None = None
        self._missed_failed_stage = self._log.state.failed_in is not None
        self._poisoned_elsewhere = 0
        self._count_elsewhere: Callable[[int], int] | None = None
        # The options and the number of units that the position's policy was made for.
        self._policy_for: tuple[Shared | None, int] = None, 0
        # For a position that counts units: the log's last record then. Another makes it stale.
        self._counting_since: int | None = None
        self._waiting_since: int | None = None

    def move(
        self,
        place: ev.Place,
        options: Shared,
        item: object = _NO_INPUT,
        *,
        once: bool = False,
        counting: bool = False,
        waiting: bool = False,
    ) -> None:
        """Say that the run is at `place`. With `once`, what it does there must not happen twice."""
        self._owned.unwind_if_suspended()
        state = self._log.state
        if place.stage and place.stage == self._counted_stage:
            self._progress = progress(state, place.stage, self._progress.total)
        units = self.units_expected
        policy = self.position.policy
        if self._policy_for[0] is not options or self._policy_for[1] != units:
            policy = self.policy(options, units)
            self._policy_for = options, units
        if place.part == "code" and not options.idempotent:
            # The job's own code may have had an effect, which another attempt would repeat.
            policy = policy.model_copy(update={"max_attempts": 1})
            self._policy_for = None, 0
        self._missed_failed_stage = self._missed_failed_stage and place.stage != state.failed_in
        shown = None if item is _NO_INPUT else self._masker.preview(item)
        if not waiting and rules.needs_intent(state, place, once=once):
            intent = ev.Intent(place=place, policy=policy, input=shown, once=once)
            if not self._hooks.is_alone and (leave := rules.leave_to_be_alone(state, intent)):
                self._owned.suspend(leave)
            self._owned.append(intent)
        in_unit = place.part == "unit" and not waiting
        self.position = Position(
            place=place,
            policy=policy,
            seq=state.seq,
            input=shown,
            missed_failed_stage=bool(place.stage) and self._missed_failed_stage,
            timeout=options.unit_timeout if in_unit else None,
            memory=options.unit_memory if in_unit else None,
            progress=self._progress_at(place),
            shard_of=state.parent.id if state.parent and state.is_shard else None,
            shared=counting or waiting or bool(self._checkpoints.unsaved),
            counting=counting,
            only_waits=waiting,
        )
        self._counting_since = state.seq if counting else None
        self._waiting_since = state.seq if waiting else None
        self._hooks.moved(self.position)

    def _progress_at(self, place: ev.Place) -> Progress:
        """A step or a turn has no source, whose reading would have brought this up to date."""
        state = self._log.state
        if place.stage == self._counted_stage or place.part not in ("unit", "source", "setup"):
            return of_own_units(state, self._progress)
        total = 1 if place.key == place.stage else None
        return of_own_units(state, progress(state, place.stage, total))

    def position_at(
        self, place: ev.Place, options: Shared, item: object, also_poisoned: int = 0
    ) -> Position:
        """For judging a call where the run stands. It is not published."""
        used = self._poisoned_elsewhere + also_poisoned
        policy = options.policy(self.position.policy.backoff_seconds, self.units_expected, used)
        return Position(place=place, policy=policy, input=self._masker.preview(item))

    def move_to_wait(self, place: ev.Place, options: Shared) -> None:
        """Say that the run only waits to start the unit at `place`, which a death is not due to."""
        state = self._log.state
        if self._waiting_since == state.seq:
            return
        if rules.shutdowns_are_free(state):
            self.move(place.model_copy(update={"last": place.unit}), options, waiting=True)
        else:
            self.move(ev.Place(part="code", stage=state.stage), options)

    def move_to_source(self, stage: str, number: int, total: int | None, options: Shared) -> None:
        """Say that the run reads the stage's source, for unit `number`."""
        self._progress = progress(self._log.state, stage, total)
        self._counted_stage = stage
        self.move(ev.Place(part="source", stage=stage, unit=number), options)

    def count_from(self, stage: str, number: int, total: int | None, options: Shared) -> None:
        """Have a position that stands for the units from `number` on, unless there is one."""
        if self._counting_since == self._log.state.seq:
            return
        known = self._progress.total if self._progress.stage == stage else None
        self._progress = progress(self._log.state, stage, total or known)
        self._counted_stage = stage
        place = ev.Place(part="unit", stage=stage, unit=number, last=number + CAREFUL_UNITS - 1)
        self.move(place, options, counting=True)

    def count_reading(self, stage: str, number: int, total: int | None, options: Shared) -> None:
        """As `move_to_source`, by the counters."""
        self._counters[REACHED] = number
        if self._counting_since != self._log.state.seq:
            self.count_from(stage, number, total, options)

    def count_several(self, oldest: int, began: float, lowest: int) -> None:
        """Say which of several calls have been running longest. Any thread may call this."""
        self._counters[BEGAN] = int(began * 1000)
        self._counters[RUNNING] = oldest
        self._counters[LOWEST] = lowest

    def show_call(self, pair: int, unit: int, began: float) -> None:
        """Say that one of several calls is running or, with unit 0, that it has ended."""
        self._counters[FIRST_CALL + 2 * pair + 1] = int(began * 1000)
        self._counters[FIRST_CALL + 2 * pair] = unit

    def refresh_progress(self) -> None:
        """Have the next position count what the log holds now."""
        self._progress = progress(self._log.state)
        self._counted_stage = None

    @property
    def units_expected(self) -> int:
        """The size of the current stage, as far as it is known."""
        return self._progress.total or max(self._progress.done, _ASSUMED_UNITS)

    def policy(self, options: Shared, units: int) -> ev.Policy:
        """The policy of a stage that has these options and so many units."""
        backoff = self.position.policy.backoff_seconds
        return options.policy(backoff, units, self._poisoned_elsewhere)

    def share_max_poisoned(self, count: Callable[[int], int], options: Shared) -> None:
        """For a shard: `count(max_poisoned)` says how much of that the others have used."""
        self._count_elsewhere = count
        self.recount_poisoned(options)

    def recount_poisoned(self, options: Shared) -> None:
        """Bring a shard's policy up to date, before a verdict."""
        if self._count_elsewhere:
            most = options.policy(0, self.units_expected).max_poisoned
            self._poisoned_elsewhere = self._count_elsewhere(most)
            self._policy_for = None, 0
            policy = self.policy(options, self.units_expected)
            self.position = self.position.model_copy(update={"policy": policy})
