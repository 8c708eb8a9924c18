"""Carries out one run of a redo: which stages and children are copied, and how the others run.

It takes the original's skipped units out of quarantine once it has dealt with them.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog, Refused, Rejected, RetryLater, SourceChanged
from lazaretto.model import events as ev
from lazaretto.model.fitting import Fit, fit
from lazaretto.model.redo_plan import OldChild, RedoPlan
from lazaretto.model.state import JobState
from lazaretto.sources.base import Source
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import early_rows, latest, rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.fork import copy_stage
from lazaretto.tasks.earlier_work.original import (
    ANY_CHILD,
    OldStage,
    ancestry,
    children_of,
    digest_of_call,
    has_units_to_redo,
    logs_behind,
)
from lazaretto.tasks.earlier_work.redo_plan import PlannedRedo
from lazaretto.tasks.earlier_work.redo_stages import FirstStage, LaterStage
from lazaretto.tasks.earlier_work.taking import Verdicts
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.calling import Caller
from lazaretto.values.digest import digest


class RedoRun:
    """Decides how each stage is run in a job that is a redo, or in a shard of one.

    Stages before the first chosen unit are copied. From there on they are redone. Once the job has
    used redone work other than as the items of a map, here or in the original, any later unit may
    depend on it.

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
        # The original's stages whose databases may have finished units that its log lacks.
        self._has_lost_commits: set[str] = set()
        self._job_used_redone = self.plan.again or job.state.runs_whole

    @cached_property
    def original(self) -> Log:
        log = Log(self._run.log.reader.store, self._original_id, "").view()
        if log.state.deleted or not log.state.seq:
            raise Rejected(f"Job {self._original_id}, which this job redoes, has been deleted.")
        if not log.state.ending:
            raise Rejected(
                f"The log of job {self._original_id}, which this job redoes, is unreadable."
            )
        for behind in logs_behind(log):
            if not behind.ending or behind.must_catch_up:
                raise RetryLater(f"job {behind.id} has yet to copy its last commits to its log")
            self._has_lost_commits.update(behind.uncopied)
        return log

    @property
    def job_used_redone(self) -> bool:
        return self._job_used_redone or not self._run.checkpoints.read_by_job.isdisjoint(
            self.redone
        )

    def _is_first(self, name: str) -> bool:
        return not self.plan.again and name == next(iter(self.redone))

    def _begins_at(self, name: str) -> bool:
        """Return whether the stage has units to run: chosen ones, or ones never finished."""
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
        """Copy a stage that the job's code has come to, or note that it is redone."""
        with self._reading_original(name):
            old = self.old_stage(name)
            if self.redone or self.plan.again or self._begins_at(name):
                self._note_reads(old.made_from)
                self.redone[name] = None
                if self._is_first(name) and old.state.kind == "loop" and not old.state.sealed:
                    self._copy_first_turns(old)
            elif old.state.sealed:
                self._copy(old)
        if name in self._has_lost_commits and name != self.plan.stage and not old.state.sealed:
            self._ask(
                name,
                f"Job {self._original_id} ended while its database was out of reach, so its log "
                "may lack the last units that it committed. `retry` runs all that the log lacks, "
                "and so may change some rows twice.",
            )
        self._entered.add(name)

    def _note_reads(self, facts: ev.MadeFrom) -> None:
        read = (*facts.read_by_job, *facts.read_by_units)
        self._job_used_redone |= any(name in self.redone for name in read)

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
    def _reading_original(self, name: str) -> Iterator[None]:
        """Report damage in the block as the original's, so that it does not void our own log."""
        with self._run.at(ev.Place(part="output", stage=name), self._run.options):
            try:
                yield
            except CorruptLog as damage:
                problem = f"The log of job {self._original_id}, which this job redoes, is damaged."
                raise Rejected(f"{problem} {damage}") from None

    def note_keys(self, caller: Caller, items: object, options: StageOptions) -> None:
        """Note whether the keys may have shifted in a map that the job's code has come to."""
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

    def _redone_items(self, items: object) -> set[int] | None:
        """Return the numbers of the items that ran again, if they are a redone stage's outputs."""
        if not (type(items) is Outputs and items._run is self._run and items._stage in self.redone):
            return None
        log = self._run.job_log
        ran = {*OldStage(log, items._stage).ran()}
        return {row.unit for row in rows(log, items._stage, outputs=False) if row.key in ran}

    def _is_confirmed(self, name: str) -> bool:
        """Return whether an operator has released the stage after it was parked at its source."""
        failed = self._run.state.failures_at(ev.Place(part="source", stage=name))
        return name in self._run.job_log.state.stages or failed.cause == "source_changed"

    def _ask(self, name: str, question: str) -> None:
        """Park the job at the stage's source, unless an operator has released it from there."""
        if not self._is_confirmed(name):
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
        with self._reading_original(name):
            old.load()
        key = caller.made_from.key
        # Finished units would show whether a new function gives the same keys.
        if self.plan.keyed.get(name, key) != key and not (old.done or verdicts.all_named):
            self._ask(
                name,
                f"The stage's key= has changed since its units began in job {self._original_id}. "
                "If it gives the same keys, `retry`. `restart` runs all with new idempotency keys.",
            )
        if self._is_first(name):
            if verdicts.all_named or not old.is_known:
                return LaterStage(verdicts)
            own = early_rows(self._run.log, name) if name in self._run.state.stages else ()
            early = {row.key: row.unit for row in own}
            return FirstStage(verdicts, caller, options, self._is_confirmed(name), early)
        redone = self._redone_items(items)
        # A log of format 1 does not say what its units have read.
        job_used_redone = self.job_used_redone or old.lacks_facts
        is_outside = isinstance(items, Source) and not isinstance(items, Outputs)
        return LaterStage(
            verdicts,
            may_copy=(
                self._keeps_effects(caller, verdicts)
                if verdicts.once
                else redone is not None and not job_used_redone
            ),
            is_derived=redone is not None or (self.job_used_redone and not is_outside),
            is_fresh=job_used_redone and (redone is None or bool(self._read_by_units(old))),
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
        """Return whether a map that is not idempotent keeps the outputs of its unchanged items."""
        name = caller.stage
        found = self._bound(caller)
        if found == "unknown" and verdicts.old.done and not verdicts.all_named:
            self._ask(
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
        if self._is_first(old.name) or not (self.job_used_redone or old.lacks_facts):
            return "same"
        if old.lacks_facts:
            return "unknown"
        with self._reading_original(old.name):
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
        with self._reading_original(name):
            first = next(old.units(), None)
            found = fit(first.digest, digest(arguments)) if first else "other"
            is_same = bound == "same" and found in ("same", self.job_used_redone or "unknown")
            is_chosen = any(map(verdicts.is_chosen, old.units()))
            if is_same and verdicts.once and old.state.sealed and not is_chosen:
                self._copy(old)
        return LaterStage(verdicts, is_derived=self.job_used_redone, bound=bound)

    def match_children(
        self, name: str, firsts: dict[int, ev.Created], items: Any, *, once: bool
    ) -> dict[int, OldChild]:
        """Match new children, by their units' numbers, with the original's of equal arguments.

        Returns those whose results are copied, and takes them out of `firsts`. Any other that has a
        match becomes a redo of it. `items` are what the delegation was given.
        """
        if name not in self.redone or self.plan.stage == name or name in self._run.state.restarts:
            return {}
        old = self.old_stage(name)
        once = once or name in self.plan.once
        with self._reading_original(name):
            children = children_of([*ancestry(old.log)], name)
            by_digest: dict[str, deque[OldChild]] = defaultdict(deque)
            for each in children:
                by_digest[each.digest].append(each)
            matches = {
                number: equal.popleft()
                for number, first in firsts.items()
                if (equal := by_digest.get(digest_of_call(first.call)))
            }
        may_repeat = any(by_digest.values()) or old.done > len(children)
        may_repeat = may_repeat or ANY_CHILD in self.plan.unsure.get(name, ())
        if once and may_repeat and len(matches) < len(firsts):
            self._ask(
                name,
                f"Its children are not idempotent. Some have run in job {old.log.state.id} or in "
                "another redo of that, perhaps on other arguments. `retry` runs those that are "
                "new.",
            )
        copies = {}
        # The units whose argument is an output that has run again.
        if (redone := self._redone_items(items)) is not None:
            entries = enumerate(items._unwatched().read(None), 1)
            redone = {number for number, entry in entries if entry.cursor[1] in redone}
        with self._reading_original(name):
            found = Catalog(self._run.log.reader.store).views(each.id for each in matches.values())
            logs = {log.state.id: log for log in found}
            for number, child in matches.items():
                log = logs.get(child.id)
                unit = old.unit(str(child.unit))
                again = not once and (self.job_used_redone if redone is None else number in redone)
                is_chosen = log and name in self.plan.children and has_units_to_redo(log)
                if unit and unit.outcome == "done" and not (again or is_chosen):
                    copies[number] = child.model_copy(update={"output": from_json(unit.output)})
                    del firsts[number]
                elif log:
                    firsts[number] = _as_redo(firsts[number], log, again=again)
        return copies

    def leave(self, name: str, *, is_map: bool) -> None:
        """Note whether a stage that is finished, or has raised, has given the job redone work."""
        run = self._run
        if name not in self.redone:
            return
        old = self.old_stage(name)
        with self._reading_original(name):
            if old.skipped or not (is_map or self.job_used_redone):
                run.checkpoints.save()
            state = run.job_log.state
            known = state.stages.get(name)
            self._job_used_redone |= not run.checkpoints.read_by_units.isdisjoint(self.redone)
            if not (known and known.sealed):
                self._job_used_redone |= bool(known or state.failed_units(name))
                return
            self._note_reads(known.made_from)
            if old.has_raised or not (is_map or self.job_used_redone or self._gives_the_same(old)):
                self._job_used_redone = True
            if old.skipped and not run.state.is_shard:
                self._dismiss_settled(old)

    def _gives_the_same(self, old: OldStage) -> bool:
        """Return whether a stage has given the job what the original's did.

        A chosen stage never does: its output may name a file whose content is new.
        """
        name = old.name
        is_chosen = self._is_first(name) or name in self.plan.children | self.plan.incomplete.keys()
        return not old.state.sealed or not (is_chosen or self._has_changed(name))

    def _outputs_differ(self, name: str) -> bool:
        return _result(self._run.job_log, name) != _result(self.original, name)

    def _dismiss_settled(self, old: OldStage) -> None:
        """Take the original's skipped units out of quarantine, once the redo's stage is finished.

        It is safe to repeat, also after a crash in it.
        """
        run = self._run
        catalog = Catalog(run.log.reader.store)

        def decide(state: JobState) -> ev.Action | None:
            parked = (each.place for each in state.failed_units(old.name) if each.parked_at)
            places = [place for place in parked if self._has_settled(old.name, place.key or "")]
            if not (places and state.phase == "finished"):
                return None
            who = f"job {run.state.id}"
            why = "its redo has dealt with this unit"
            return ev.Action(action="dismiss", who=who, why=why, place=places[0], more=places[1:])

        # A unit that a redo has left skipped is still listed under the job that skipped it.
        stages = (old if log is old.log else OldStage(log, old.name) for log in ancestry(old.log))
        for seen in (log for stage in stages for log in stage.workers if decide(log.state)):
            reminder = catalog.inbox.leave(seen.state.id)
            log = Log(catalog.store, seen.state.id, run.log.by).load()
            log.update(decide)
            catalog.update_markers(log.state)
            if run.hooks.announce(log):
                catalog.inbox.remove(reminder)

    def _has_settled(self, name: str, key: str) -> bool:
        """Return whether the redo has dealt with a unit, and not only left it skipped."""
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


def _as_redo(first: ev.Created, old: Log, *, again: bool) -> ev.Created:
    if not old.state.ending:
        raise RetryLater(f"job {old.state.id}, a child of the original, has not ended yet")
    refusal = None
    # A redo that was cut short has not taken over all of its own original.
    for log in ancestry(old):
        try:
            plan = PlannedRedo(log, None, (), of_child=True).plan
        except Refused as refused:
            refusal = refused
            continue
        log.reader.add_redo(first.id)
        data = plan.model_copy(update={"again": again}).model_dump(exclude_defaults=True)
        redo = ev.Redo(id=log.state.id, plan=ev.Stored(value=data))
        return first.model_copy(update={"redo": redo, "begun_in": log.state.begun_in})
    raise Rejected(str(refusal))
