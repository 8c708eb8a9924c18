"""One run of a redo: which stages are copied, and how each of the others is run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import Any

from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog, Rejected, SourceChanged
from lazaretto.model import events as ev
from lazaretto.model.redo_plan import RedoPlan
from lazaretto.sources.base import Source
from lazaretto.sources.entry import Entry
from lazaretto.sources.keys import with_key
from lazaretto.storage.log.rows import latest, rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.redo.copying import copy_stage
from lazaretto.tasks.redo.first_stage import FirstStage
from lazaretto.tasks.redo.inputs import InputTable, StageInputs, hash_of
from lazaretto.tasks.redo.later_stage import (
    Judge,
    LaterStage,
    by_hash,
    by_key,
    by_mark,
    with_nothing_to_copy,
)
from lazaretto.tasks.redo.original import OldStage
from lazaretto.tasks.redo.reach import reaches
from lazaretto.tasks.redo.settling import dismiss_settled
from lazaretto.tasks.redo.verdicts import Verdicts
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.reused import Inherited
from lazaretto.values.codec import Codec


class Redo:
    """Owned by the `Stages` of a job that is a redo, or is a shard of one.

    Stages before the first chosen unit are copied. From there on they are redone. Once the job's
    code has seen a redone output other than as the item of a map, any later unit may depend on it,
    and so later maps run whole.

    Attributes:
        original: the log of the job that this is a redo of.
        old_inputs, old_items: what stages were given in that job, where a survey has found out.
    """

    def __init__(self, run: Run) -> None:
        job = run.job_log
        assert job.state.redo
        self._run = run
        self.plan = RedoPlan.model_validate(job.reader.values.read(job.state.redo.plan, 1))
        self._original_id = job.state.redo.id
        self.old_inputs: dict[str, StageInputs] = {}
        self.old_items: dict[str, InputTable] = {}
        self.old_stage = cache(lambda name: OldStage(self.original, name))
        # The stages that this run has come to and are redone; those of them whose keys may shift.
        self._redone: dict[str, None] = {}
        self._shifting: set[str] = set()
        self._entered: set[str] = set()
        run.checkpoints.runs_whole = job.state.runs_whole or run.state.runs_whole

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

    def begins_at(self, name: str) -> bool:
        """Whether the stage has units to run: chosen ones, or ones that were never finished."""
        plan = self.plan
        old = self.old_stage(name)
        if name in plan.raised:
            return False
        if name == plan.stage or name in plan.keys or old.has_raised:
            return True
        if old.is_known:
            return not old.state.sealed or bool(old.skipped and not plan.is_by_name)
        # The original has stopped in its first unit, or else a deploy has added it.
        state = self.original.state
        is_next = state.name != "succeeded" and state.stages.keys() <= self._entered
        return is_next or name in plan.unsure

    def run_whole(self) -> None:
        """The job has seen something that may differ from what the original saw."""
        self._run.checkpoints.runs_whole = True

    @property
    def _runs_whole(self) -> bool:
        return self._run.checkpoints.runs_whole

    def watcher_of(self, name: str) -> Callable[[], None] | None:
        """What the stage's `Outputs` are to call when they are used."""
        return self.run_whole if name in self._redone else None

    def enter(self, name: str) -> None:
        """Before each stage that the job's code comes to."""
        with self.reading_original(name):
            old = self.old_stage(name)
            if self._redone or self.begins_at(name):
                is_first = not self._redone
                self._redone[name] = None
                is_in_order = old.state.kind == "loop" or old.state.cursor.source == "children"
                if is_first and is_in_order and old.passed and not old.state.sealed:
                    self._copy_start(old)
            elif old.state.sealed:
                self._copy(old)
        self._entered.add(name)

    def _copy_start(self, old: OldStage) -> None:
        own = self._run.job_log.state
        known = own.stages.get(old.name)
        is_named = self.plan.stage == old.name or old.name in own.restarts
        if not is_named and not (known and known.cursor.unit >= old.passed):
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

    def note_keys(self, name: str, items: object, options: StageOptions) -> None:
        """For each map that the job's code comes to."""
        upstream = items._stage if isinstance(items, Outputs) else None
        is_by_position = upstream in self._shifting or not isinstance(items, Source)
        if is_by_position and not options.key and name in [*self._redone][1:]:
            self._shifting.add(name)

    def for_map(
        self, name: str, fn: object, items: Iterable[Any], options: StageOptions
    ) -> FirstStage | LaterStage | None:
        """For one that is not finished."""
        if name not in self._redone:
            return None
        run = self._run
        old = self.old_stage(name)
        verdicts = Verdicts(run, self.plan, old, options)
        with self.reading_original(name):
            old.load()
            if isinstance(items, Outputs) and self._is_watched(items):
                self.old_stage(items._stage).load()
        is_first = name == next(iter(self._redone))
        if verdicts.all_named or not old.is_known:
            return with_nothing_to_copy(verdicts, has_same_items=is_first)
        if is_first:
            failed = run.state.failures_at(ev.Place(part="source", stage=name))
            is_trusted = name in run.job_log.state.stages or failed.cause == "source_changed"
            return FirstStage(verdicts, has_key=bool(options.key), is_trusted=is_trusted)
        is_direct = self._is_watched(items)
        self._look_for_outputs([fn, options, None if is_direct else items])
        was_whole = self._runs_whole
        holds_the_same = (
            was_whole and verdicts.once and self._is_same(name, StageInputs(hash_of(fn)))
        )

        def may_copy() -> bool:
            return holds_the_same or ((is_direct or verdicts.once) and not self._runs_whole)

        def check() -> None:
            known = run.state.stages.get(name)
            has_copied = known and known.reused.jobs.get(self._original_id) and not options.reuse
            if self._runs_whole and not holds_the_same and (has_copied or not was_whole):
                raise SourceChanged(
                    "A unit has used the outputs of a stage that was redone, so the outputs that "
                    "were copied for the other units may be stale. `restart` runs the whole stage."
                )

        judge_for = partial(self._judge, verdicts, items, options, may_copy)
        reads_twice = not isinstance(items, Source)
        return LaterStage(verdicts, judge_for, reads_twice, check if is_direct else lambda: None)

    def _judge(
        self,
        verdicts: Verdicts,
        items: Iterable[Any],
        options: StageOptions,
        may_copy: Callable[[], bool],
        source: Source[Any],
    ) -> Judge:
        name = verdicts.old.name
        keys_shift = name in self._shifting
        known = self.old_items.get(name)
        if isinstance(items, Outputs) and self._is_watched(items):
            known = known or InputTable(self._old_outputs(verdicts.old, items, options))
        elif isinstance(items, Source) or not self._runs_whole:
            return by_key(verdicts, source, may_copy, has_key=bool(options.key))
        elif not known and keys_shift:
            return by_mark(verdicts, source, may_copy)
        return by_hash(verdicts, source, known or InputTable(()), may_copy, keys_shift=keys_shift)

    def _old_outputs(
        self, old: OldStage, items: Outputs[Any], options: StageOptions
    ) -> Iterator[tuple[str, str | None]]:
        """The items that a map had in the original, if they were the same stage's outputs."""
        if old.cursor.source != items.reference:
            return
        for unit in self.old_stage(items._stage).units():
            with suppress(Rejected):
                if unit.outcome == "done":
                    entry = Entry(unit.key, items._converted(from_json(unit.output)), 0)
                    entry = with_key(entry, options.key) if options.key else entry
                    yield entry.key, hash_of(entry.item)

    def for_call(
        self, name: str, fn: object, arguments: object, codec: Codec, options: StageOptions
    ) -> LaterStage | None:
        """For a step or a loop. One that is not idempotent and is unchanged is copied here."""
        known = self._run.job_log.state.stages.get(name)
        if name not in self._redone or (known and known.sealed):
            return None
        old = self.old_stage(name)
        verdicts = Verdicts(self._run, self.plan, old, options)
        self._look_for_outputs([fn, options, arguments])
        with self.reading_original(name):
            is_same = self._is_same(name, StageInputs(hash_of(fn), hash_of([arguments])))
            is_chosen = any(map(verdicts.is_chosen, old.units()))
            if is_same and verdicts.once and old.state.sealed and not is_chosen:
                self._copy(old)

        def judge(entry: Entry[Any]) -> Inherited:
            turn = entry.cursor
            before = next(old.units(turn - 2, turn - 1), None) if turn > 1 else None
            is_on_course = turn == 1
            with suppress(Rejected):
                if before and (was := hash_of(codec.decode(from_json(before.output)))):
                    is_on_course = was == hash_of(entry.item)
            if is_same and is_on_course:
                return verdicts.same(entry.key, entry.key, may_copy=False)
            return verdicts.other(entry.key, may_replace_one=any(old.units(turn - 1, turn)))

        return LaterStage(verdicts, lambda _: judge)

    def before_children(self, name: str, calls: object, *, once: bool) -> None:
        """For a delegation to other jobs, whose units all have new idempotency keys."""
        state = self._run.job_log.state
        old = self.old_stage(name)
        is_named = self.plan.stage == name or name in state.restarts
        if name not in self._redone or name in state.stages or is_named:
            return
        self._look_for_outputs(calls)
        if not ((once or name in self.plan.once) and old.is_known):
            return
        place = ev.Place(part="source", stage=name, unit=1)
        if old.state.sealed and not (self._runs_whole or self.begins_at(name)):
            with self.reading_original(name):
                self._copy(old)
        elif self._run.state.failures_at(place).cause != "source_changed":
            why = (
                f"Its children are not idempotent, and have run in job {self._original_id}. "
                "`retry` runs them all again."
            )
            self._run.fail_at(place, SourceChanged(why))

    def _is_same(self, name: str, now: StageInputs) -> bool:
        """Until a redone output has been seen, what cannot be compared has no reason to differ."""
        was = self.old_inputs.get(name)
        if self._runs_whole:
            has_arguments = self.old_stage(name).state.kind != "map"
            return was == now and bool(now.function and (now.arguments or not has_arguments))
        return not (was and was.arguments and now.arguments) or was.arguments == now.arguments

    def _is_watched(self, value: object) -> bool:
        return type(value) is Outputs and value._run is self._run and value._stage in self._redone

    def _look_for_outputs(self, roots: object) -> None:
        """A unit that is copied does not run, so its use of outputs has to be foreseen."""
        if not self._runs_whole and reaches(roots, self._is_watched, (Run, Redo)):
            self.run_whole()

    def leave(self, name: str, *, is_map: bool) -> None:
        """After each stage that is finished, or has raised."""
        run = self._run
        if name not in self._redone or run.state.is_shard:
            return
        old = self.old_stage(name)
        with self.reading_original(name):
            if old.skipped or not (is_map or self._runs_whole):
                run.checkpoints.save()
            known = run.state.stages.get(name)
            if not (known and known.sealed):
                if known or run.state.failed_units(name):
                    self.run_whole()
                return
            if old.has_raised or not (is_map or self._runs_whole or self._gives_the_same(old)):
                self.run_whole()
            if old.skipped:
                dismiss_settled(run, old, partial(self._has_settled, name))

    def _gives_the_same(self, old: OldStage) -> bool:
        if not old.state.sealed:
            return True
        return to_json(_result(self._run.log, old.name)) == to_json(_result(old.log, old.name))

    def _has_settled(self, name: str, key: str) -> bool:
        """Not if it has only been left skipped, as it was."""
        plan = self.plan
        is_chosen = not plan.is_by_name or plan.stage == name or key in plan.keys.get(name, ())
        state = self._run.state
        has_entry = state.failures_at(ev.Place(part="unit", stage=name, key=key)).parked_at
        return is_chosen or bool(has_entry) or key not in state.stages[name].skipped


def _result(log: Log, name: str) -> Any:
    """What a stage that is no map has given the job's code."""
    if log.state.stages[name].kind != "loop":
        return [row.output for row in rows(log, name)]
    last = latest(log, name)
    return last and log.reader.values.read(last, 0)
