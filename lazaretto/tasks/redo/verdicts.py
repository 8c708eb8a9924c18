"""What a redo does with one unit, once it is known which of the original's that is."""

from lazaretto.model.redo_plan import RedoPlan
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.redo.original import OldStage, OldUnit
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import key_for
from lazaretto.tasks.units.reused import Inherited

_WAYS_OUT = "`retry` runs it, `supply` and `skip` do not, and `restart` runs the whole stage."


class Verdicts:
    """Decides for each unit of one stage whether it is copied or run, and its idempotency key.

    Attributes:
        once: something in the stage is not idempotent, so no unit may run twice unasked.
        all_named: the operator has asked for the whole stage, by `--stage` or by a restart.
    """

    def __init__(self, run: Run, plan: RedoPlan, old: OldStage, options: StageOptions) -> None:
        name = old.name
        self.old = old
        self.once = not options.idempotent or name in plan.once
        self._edition = run.job_log.state.restarts.get(name, 0)
        self.all_named = plan.stage == name or bool(self._edition)
        self._plan = plan
        self._job_id = run.state.public_id
        self._named = {*plan.keys.get(name, ())}
        self._unsure = {*plan.unsure.get(name, ())}
        self._job = f"job {old.log.state.id}"

    def first_key(self, key: str) -> str:
        plan = self._plan
        name = self.old.name
        edition = plan.patches.get(name, {}).get(key) or plan.restarts.get(name, 0)
        return key_for(plan.first_job, name, key, edition)

    def is_chosen(self, unit: OldUnit) -> bool:
        """Whether it is to run, whatever its input."""
        if unit.outcome == "deferred" or self.all_named or unit.key in self._named:
            return True
        return unit.outcome == "skipped" and not self._plan.is_by_name

    def same(
        self, key: str, old_key: str, *, may_copy: bool, unit: OldUnit | None = None
    ) -> Inherited:
        """For a unit with the input that the original's unit `old_key` had."""
        if self.all_named or old_key in self._named:
            return Inherited(key=self._new_key(key), is_named=True)
        kept = self.old.idempotency_key(old_key)
        verdict = Inherited(key=kept or (None if key == old_key else self.first_key(old_key)))
        unit = unit or self.old.unit(old_key)
        if unit and unit.outcome == "done":
            if may_copy:
                verdict.output = unit.output
                verdict.origin = self.old.origin
            if self.once:
                why = "no longer fits" if may_copy else "may depend on outputs that have changed"
                verdict.objection = self._has_run(f"and its output {why}")
        elif unit and not self.is_chosen(unit) and (may_copy or self.once):
            verdict.stays_skipped = True
        elif old_key in self._unsure:
            verdict.objection = self._may_have_run()
        return verdict

    def other(self, key: str, *, may_replace_one: bool) -> Inherited:
        """For a unit whose input is new. It may stand for one that the original has done."""
        is_named = self.all_named or key in self._named
        verdict = Inherited(key=self._new_key(key), is_named=is_named)
        if self.once and may_replace_one and not is_named:
            verdict.objection = self._has_run("perhaps on another input")
        elif key in self._unsure and not is_named:
            verdict.objection = self._may_have_run()
        return verdict

    def was_done(self, key: str) -> bool:
        unit = self.old.unit(key)
        return unit is not None and unit.outcome == "done"

    def _new_key(self, key: str) -> str:
        return key_for(self._job_id, self.old.name, key, self._edition)

    def _has_run(self, how: str) -> str:
        return f"This unit is not idempotent. It has run in {self._job}, {how}. {_WAYS_OUT}"

    def _may_have_run(self) -> str:
        return (
            f"This unit, or an inner step of it, is not idempotent, and may have had its effect in "
            f"{self._job} or in another redo of that. Here it would run from the start. {_WAYS_OUT}"
        )
