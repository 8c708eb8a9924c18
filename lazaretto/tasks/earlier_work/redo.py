"""One run of a redo: which stages are copied, and how each of the others is run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

from pydantic_core import to_json

from lazaretto.errors import CorruptLog, Rejected, SourceChanged
from lazaretto.model import events as ev
from lazaretto.model.fitting import Fit, fit
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.sources.base import Source
from lazaretto.storage.log.rows import latest, rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.copying import copy_stage
from lazaretto.tasks.earlier_work.first_stage import FirstStage
from lazaretto.tasks.earlier_work.later_stage import LaterStage
from lazaretto.tasks.earlier_work.original import OldStage
from lazaretto.tasks.earlier_work.settling import dismiss_settled
from lazaretto.tasks.earlier_work.verdicts import Verdicts
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.values.digest import digest


class Redo:
    """Is owned by the `Stages` of a job that is a redo, or is a shard of one.

    Stages before the first chosen unit are copied. From there on they are redone. Redone work has
    spread once the job has had it other than as the items of a map, here or in the original. Any
    later unit may then depend on it.

    Attributes:
        original: the log of the job that this is a redo of.
    """

    def __init__(self, run: Run) -> None:
        job = run.job_log
        assert job.state.redo
        self._run = run
        self.plan = RedoPlan.model_validate(job.reader.values.read(job.state.redo.plan, 1))
        self._original_id = job.state.redo.id
        self.old_stage = cache(lambda name: OldStage(self.original, name))
        self._has_changed = cache(self._outputs_differ)
        # The stages that this run has come to and are redone; those of them whose keys may shift.
        self.redone: dict[str, None] = {}
        self._shifting: set[str] = set()
        self._entered: set[str] = set()
        self._has_spread = self.plan.again or job.state.runs_whole

    @cached_property
    def original(self) -> Log:
        log = Log(self._run.log.reader.store, self._original_id, "").view()
        if log.state.deleted or not log.state.seq:
            raise Rejected(f"Job {self._original_id}, which this job redoes, has been deleted.")
        if not log.state.ending:
            raise Rejected(
                f"The log of job {self._original_id}, which this job redoes, is unreadable."
            )
        return log

    @property
    def has_spread(self) -> bool:
        return self._has_spread or not self._run.checkpoints.read_by_job.isdisjoint(self.redone)

    def _is_first(self, name: str) -> bool:
        return not self.plan.again and name == next(iter(self.redone))

    def _begins_at(self, name: str) -> bool:
        """Whether the stage has units to run: chosen ones, or ones that were never finished."""
        plan = self.plan
        old = self.old_stage(name)
        if name in plan.raised:
            return False
        if name == plan.stage or name in plan.keys or name in plan.children or old.has_raised:
            return True
        if old.is_known:
            has_skipped = old.skipped and not plan.is_by_name
            return not old.state.sealed or bool(has_skipped or plan.to_complete(name))
        # The original has stopped in its first unit, or else a deploy has added it.
        state = self.original.state
        is_next = state.name != "succeeded" and state.stages.keys() <= self._entered
        return is_next or name in plan.unsure

    def enter(self, name: str) -> None:
        """Call this before each stage that the job's code comes to."""
        with self.reading_original(name):
            old = self.old_stage(name)
            if self.redone or self.plan.again or self._begins_at(name):
                self._note_reads(old.made_from)
                self.redone[name] = None
                if self._is_first(name) and old.state.kind == "loop" and not old.state.sealed:
                    self._copy_first_turns(old)
            elif old.state.sealed:
                self._copy(old)
        self._entered.add(name)

    def _note_reads(self, facts: ev.MadeFrom) -> None:
        read = (*facts.read_by_job, *facts.read_by_units)
        self._has_spread |= any(name in self.redone for name in read)

    def _copy_first_turns(self, old: OldStage) -> None:
        own = self._run.job_log.state
        known = own.stages.get(old.name)
        is_named = self.plan.stage == old.name or old.name in own.restarts
        if old.passed and not is_named and not (known and known.cursor.unit >= old.passed):
            self._copy(old, before=old.passed + 1)

    def _copy(self, old: OldStage, before: int | None = None) -> None:
        run = self._run
        known = run.job_log.state.stages.get(old.name)
        if run.state.is_shard or (known and known.sealed):
            return
        run.before_unit(ev.Place(part="source", stage=old.name, unit=1))
        run.checkpoints.save()
        job, usd, ms = old.origin
        last: dict[str, Any] = {
            "reused": ev.Reused(jobs={job: old.done}, usd=usd * old.done, ms=ms * old.done)
        }
        if keys := dict(old.idempotency_keys()):
            last["idempotency_keys"] = run.log.reader.values.keep(keys)
        if not before:
            last["cursor"] = old.cursor.model_copy(update={"unit": old.passed, "skip": 0})
            last["skipped_by_children"] = old.state.skipped_by_children
        copy_stage(old.log, run.checkpoints, old.name, before, last)
        run.checkpoints.save()

    @contextmanager
    def reading_original(self, name: str) -> Iterator[None]:
        """Damage that is met in the block is the original's, and must not void our own log."""
        with self._run.at(ev.Place(part="output", stage=name), self._run.options):
            try:
                yield
            except CorruptLog as damage:
                problem = f"The log of job {self._original_id}, which this job redoes, is damaged."
                raise Rejected(f"{problem} {damage}") from None

    def note_keys(self, caller: Caller, items: object, options: StageOptions) -> None:
        """Call this for each map that the job's code comes to."""
        if (name := caller.stage) not in self.redone:
            return
        upstream = items._stage if isinstance(items, Outputs) else None
        is_by_position = not isinstance(items, Source) or items._is_by_position
        may_shift = not options.key and (is_by_position or upstream in self._shifting)
        # The first stage keeps the original's keys, unless it runs whole.
        is_whole = name == self.plan.stage or name in self._run.job_log.state.restarts
        if (may_shift or not self._has_same_key(caller)) and (is_whole or not self._is_first(name)):
            self._shifting.add(name)

    def _has_same_key(self, caller: Caller) -> bool:
        old = self.old_stage(caller.stage)
        return old.lacks_facts or old.state.made_from.key == caller.made_from.key

    def redone_items(self, items: object) -> set[int] | None:
        """For a redone stage's outputs, return the numbers of those that were not copied."""
        if not (type(items) is Outputs and items._run is self._run and items._stage in self.redone):
            return None
        log = self._run.job_log
        ran = {*OldStage(log, items._stage).ran()}
        return {row.unit for row in rows(log, items._stage, outputs=False) if row.key in ran}

    def is_confirmed(self, name: str) -> bool:
        """Whether an operator has released the stage after it was parked at its source."""
        failed = self._run.state.failures_at(ev.Place(part="source", stage=name))
        return name in self._run.job_log.state.stages or failed.cause == "source_changed"

    def ask(self, name: str, question: str) -> None:
        """Park the job at the stage's source, unless an operator has released it from there."""
        if not self.is_confirmed(name):
            self._run.fail_at(ev.Place(part="source", stage=name, unit=1), SourceChanged(question))

    def for_map(
        self, caller: Caller, items: Iterable[Any], options: StageOptions
    ) -> FirstStage | LaterStage | None:
        """Say how to run a map that is not finished."""
        name = caller.stage
        if name not in self.redone:
            return None
        old = self.old_stage(name)
        verdicts = Verdicts(self._run, self.plan, old, options)
        with self.reading_original(name):
            old.load()
        key = caller.made_from.key
        # Finished units would show whether a new function gives the same keys.
        if self.plan.keyed.get(name, key) != key and not (old.done or verdicts.all_named):
            self.ask(
                name,
                f"The stage's key= has changed since its units began in job {self._original_id}. "
                "If it gives the same keys, `retry`. `restart` runs all with new idempotency keys.",
            )
        if self._is_first(name):
            if verdicts.all_named or not old.is_known:
                return LaterStage(verdicts)
            return FirstStage(verdicts, caller, options, is_confirmed=self.is_confirmed(name))
        redone = self.redone_items(items)
        # A log of format 1 does not say what its units have read.
        has_spread = self.has_spread or old.lacks_facts
        is_outside = isinstance(items, Source) and not isinstance(items, Outputs)
        return LaterStage(
            verdicts,
            may_copy=(
                self._keeps_effects(caller, verdicts)
                if verdicts.once
                else redone is not None and not has_spread
            ),
            is_derived=redone is not None or (self.has_spread and not is_outside),
            is_fresh=has_spread and (redone is None or bool(self._read_by_units(old))),
            by_digest=name in self._shifting,
            redone_items=redone,
            follows=(
                isinstance(items, Outputs)
                and redone is not None
                and old.cursor.source == items.reference
                and self._has_same_key(caller)
            ),
        )

    def _keeps_effects(self, caller: Caller, verdicts: Verdicts) -> bool:
        """Whether a map that is not idempotent keeps the outputs of its unchanged items."""
        name = caller.stage
        found = self._bound(caller)
        if found == "unknown" and verdicts.old.done and not verdicts.all_named:
            self.ask(
                name,
                f"This stage is not idempotent. The log of job {self._original_id} cannot tell "
                "whether its function has used anything that is redone. If it has not, `retry` "
                "keeps the outputs of unchanged items. `restart` runs the whole stage.",
            )
        return found != "other"

    def _read_by_units(self, old: OldStage) -> list[str]:
        """Return the redone stages whose outputs its units have read, or may have."""
        read = self.redone if old.lacks_facts else old.made_from.read_by_units
        return [name for name in read if name in self.redone and name != old.name]

    def _bound(self, caller: Caller) -> Fit:
        """Compare what a stage's function has, other than its items, with what it had before."""
        old = self.old_stage(caller.stage)
        if self._is_first(old.name) or not (self.has_spread or old.lacks_facts):
            return "same"
        if old.lacks_facts:
            return "unknown"
        with self.reading_original(old.name):
            if any(map(self._has_changed, self._read_by_units(old))):
                return "other"
        was = old.made_from
        found = fit(was.bound or "none", caller.made_from.bound or "none")
        # The fix may have edited a constant, or the job's code have put redone data there.
        return "unknown" if found == "same" and was.named and was.named != caller.named else found

    def for_call(
        self, caller: Caller, arguments: object, options: StageOptions
    ) -> LaterStage | None:
        """Say how to run a step or a loop. One that is not idempotent may be copied here."""
        name = caller.stage
        known = self._run.job_log.state.stages.get(name)
        if name not in self.redone or (known and known.sealed):
            return None
        old = self.old_stage(name)
        verdicts = Verdicts(self._run, self.plan, old, options)
        bound = self._bound(caller) if old.is_known else "same"
        with self.reading_original(name):
            first = next(old.units(), None)
            found = fit(first.digest, digest(arguments)) if first else "other"
            is_same = bound == "same" and found in ("same", self.has_spread or "unknown")
            is_chosen = any(map(verdicts.is_chosen, old.units()))
            if is_same and verdicts.once and old.state.sealed and not is_chosen:
                self._copy(old)
        return LaterStage(verdicts, is_derived=self.has_spread, bound=bound)

    def leave(self, name: str, *, is_map: bool) -> None:
        """Call this after each stage that is finished, or has raised."""
        run = self._run
        if name not in self.redone:
            return
        old = self.old_stage(name)
        with self.reading_original(name):
            if old.skipped or not (is_map or self.has_spread):
                run.checkpoints.save()
            state = run.job_log.state
            known = state.stages.get(name)
            self._has_spread |= not run.checkpoints.read_by_units.isdisjoint(self.redone)
            if not (known and known.sealed):
                self._has_spread |= bool(known or state.failed_units(name))
                return
            self._note_reads(known.made_from)
            if old.has_raised or not (is_map or self.has_spread or self._gives_the_same(old)):
                self._has_spread = True
            if old.skipped and not run.state.is_shard:
                dismiss_settled(run, old, partial(self._has_settled, name))

    def _gives_the_same(self, old: OldStage) -> bool:
        """A chosen stage never does: its output may name a file whose content is new."""
        name = old.name
        is_chosen = self._is_first(name) or name in self.plan.children | self.plan.incomplete.keys()
        return not old.state.sealed or not (is_chosen or self._has_changed(name))

    def _outputs_differ(self, name: str) -> bool:
        return _result(self._run.job_log, name) != _result(self.original, name)

    def _has_settled(self, name: str, key: str) -> bool:
        """Not if it has only been left skipped, as it was."""
        plan = self.plan
        is_chosen = not plan.is_by_name or plan.stage == name or key in plan.keys.get(name, ())
        state = self._run.state
        has_entry = state.failures_at(ev.Place(part="unit", stage=name, key=key)).parked_at
        return is_chosen or bool(has_entry) or key not in state.stages[name].skipped


def _result(log: Log, name: str) -> list[str]:
    """Return the digests of all that a stage has given the job."""
    if not (stage := log.state.stages.get(name)):
        return []
    if stage.kind != "loop":
        return [digest(to_json([row.key, row.outcome, row.output])) for row in rows(log, name)]
    last = latest(log, name)
    return [digest(to_json(last and log.reader.values.read(last, 0)))]
