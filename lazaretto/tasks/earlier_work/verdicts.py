"""What a redo does with one unit, once it is known which of the original's that is."""

from dataclasses import dataclass
from typing import Any

from lazaretto.evidence.masking import storable
from lazaretto.model.fitting import Fit
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.sources.entry import Entry
from lazaretto.tasks.earlier_work.original import OldStage, OldUnit
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import key_for
from lazaretto.tasks.units.reused import Origin

_WAYS_OUT = "`retry` runs it, `supply` and `skip` do not, and `restart` runs the whole stage."


@dataclass(slots=True)
class Verdict:
    """What a redo has decided for one entry of a source.

    Attributes:
        key: its idempotency key, or None for the one that the first job would have given it.
        output: with `origin`, the JSON text of the output that it is to have without running.
        digest: what that output was made from.
        has_moved: that output had another key.
        stays_skipped: it is left out, as it was before.
        is_named: the operator has said that its output is wrong.
        is_fresh: it takes nothing from `reuse=`.
        objection, doubt: see `Earlier`.
    """

    key: str | None = None
    output: str = ""
    origin: Origin | None = None
    digest: str = ""
    has_moved: bool = False
    stays_skipped: bool = False
    is_named: bool = False
    is_fresh: bool = False
    objection: str = ""
    doubt: str = ""


class Verdicts:
    """Decides for each unit of one stage whether it is copied or run, and its idempotency key.

    Attributes:
        once: something in the stage is not idempotent, so no unit may run twice unasked.
        has_key: the stage has `key=`.
        all_named: the operator has asked for the whole stage, by `--stage` or by a restart.
    """

    def __init__(self, run: Run, plan: RedoPlan, old: OldStage, options: StageOptions) -> None:
        name = old.name
        self.old = old
        self.once = not options.idempotent or name in plan.once
        self.has_key = options.key is not None
        self._edition = run.job_log.state.restarts.get(name, 0)
        self.all_named = plan.stage == name or bool(self._edition)
        self._plan = plan
        self._job_id = run.state.public_id
        self._named = {*plan.keys.get(name, ())}
        self._incomplete = {*plan.to_complete(name)}
        self._unsure = {*plan.unsure.get(name, ())}
        self._poisoned = plan.poisoned.get(name, {})
        self._job = f"job {old.log.state.id}"

    def first_key(self, key: str) -> str:
        """Return the idempotency key that the first job gave the unit with this key."""
        plan = self._plan
        name = self.old.name
        edition = plan.patches.get(name, {}).get(key) or plan.restarts.get(name, 0)
        return key_for(plan.first_job, name, key, edition)

    def is_chosen(self, unit: OldUnit) -> bool:
        """Whether it is to run, whatever its input."""
        if unit.outcome == "deferred" or self.all_named or unit.key in self._named:
            return True
        is_skipped = unit.outcome == "skipped" and not self._plan.is_by_name
        return is_skipped or unit.key in self._incomplete

    def decide(
        self, entry: Entry[Any], unit: OldUnit | None, fit: Fit, *, may_copy: bool
    ) -> Verdict:
        """Judge an entry whose input compares with that of the original's `unit` as `fit` says."""
        key = storable(entry.key)
        if not unit and entry.mark and self._poisoned.get(key, entry.mark) != entry.mark:
            fit = "other"
        old_key = unit.key if unit else key
        new_key = key_for(self._job_id, self.old.name, key, self._edition)
        if self.all_named or old_key in self._named:
            return Verdict(key=new_key, is_named=True, is_fresh=True)
        verdict = self._same(key, old_key, unit, may_copy) if fit == "same" else Verdict(new_key)
        if unit and unit.outcome == "done":
            if self.once:
                verdict.objection = self._has_run(fit, may_copy)
            elif fit == "unknown":
                verdict.doubt = (
                    f"The log of {self._job} cannot tell whether this unit has had the same input "
                    "there, and so which idempotency key it needs. `retry` runs it with a new key, "
                    "and `restart` does that for the whole stage."
                )
        elif old_key in self._unsure and not verdict.stays_skipped:
            verdict.objection = (
                "This unit, or an inner step of it, is not idempotent, and may have had its effect "
                f"in {self._job} or in another redo of that. Here it would run from the start. "
                + _WAYS_OUT
            )
        return verdict

    def _same(self, key: str, old_key: str, unit: OldUnit | None, may_copy: bool) -> Verdict:
        kept = self.old.idempotency_key(old_key)
        verdict = Verdict(key=kept or (None if key == old_key else self.first_key(old_key)))
        if not unit:
            return verdict
        verdict.digest = unit.digest
        verdict.has_moved = key != old_key
        if unit.outcome == "done" and may_copy and not self.is_chosen(unit):
            verdict.output = unit.output
            verdict.origin = self.old.origin
        elif unit.outcome != "done" and not self.is_chosen(unit):
            verdict.stays_skipped = may_copy or self.once
        return verdict

    def _has_run(self, fit: Fit, may_copy: bool) -> str:
        how = "perhaps on another input"
        if fit == "same":
            why = "no longer fits" if may_copy else "may depend on outputs that have changed"
            how = f"and its output {why}"
        return f"This unit is not idempotent. It has run in {self._job}, {how}. {_WAYS_OUT}"
