"""Decides for one run which stages may start, which answer from the log, and how each is run.

It refuses an option that would do nothing in its stage.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice, takewhile
from typing import Any, Literal, NoReturn

from lazaretto import django_db
from lazaretto.errors import UnitFailed, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.model import rules
from lazaretto.model.events import Ended, MadeFrom, Place
from lazaretto.model.state import JobState
from lazaretto.sources.base import Entry, Source
from lazaretto.storage.log.rows import latest_output
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.redo import RedoRun
from lazaretto.tasks.earlier_work.taking import Taking
from lazaretto.tasks.options import DelegateOptions, LoopOptions, ReviewOptions, S, StageOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages import delegation, shards, waits
from lazaretto.tasks.stages.changes import check_accepted, check_keys, check_name, check_shard
from lazaretto.tasks.stages.loop import LoopStates, run_turns
from lazaretto.tasks.stages.pilot import limit_to_pilot, pause_after_pilot, pause_before_children
from lazaretto.tasks.transactions.catching_up import catch_up, committing
from lazaretto.tasks.units.calling import Caller, codec_for
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.unit_loop import run_map, run_step
from lazaretto.values.answers import No, reads_as_no

StageKind = Literal["units", "loop", "review", "wait", "inline", "children"]

_OF_RUNNING = (
    *("max_attempts", "on_poison", "max_poisoned", "transient", "retry_for", "unit_timeout"),
    *("unit_memory", "escalate_to", "checkpoint", "checkpoint_after", "cost", "limit"),
)
_REASONS: dict[StageKind, dict[str, str]] = {
    "units": {},
    "inline": {"limit": "the calls are the child's. Give it to the child's @lz.job"},
    "loop": dict.fromkeys(
        ("on_poison", "max_poisoned"),
        "a turn cannot be skipped or deferred: the next one needs its output. Remove it",
    ),
    "review": dict.fromkeys(_OF_RUNNING, "a review runs no function. Remove it"),
    "wait": dict.fromkeys(_OF_RUNNING, "a wait runs no function. Remove it"),
    "children": dict.fromkeys(
        _OF_RUNNING,
        "a child is a job of its own. Give the option to the child's @lz.job or to its stages. A "
        "child that fails raises UnitFailed here, and one that is parked is waited for",
    ),
}
_IS_INLINE = (
    "this job is run inline, as one step of its parent. Delegate it with uses_tools=True, or "
    "without steps="
)
# What a stage of any kind does anyway.
_AS_IT_IS = {"on_poison": "park", "checkpoint": "each", "shards": 1}


def _reasons(kind: StageKind, options: StageOptions, hooks: Hooks) -> dict[str, str]:
    reasons = dict(_REASONS[kind])
    if kind == "loop" and options.on_poison == "raise":
        del reasons["on_poison"]
    if kind == "review" and not (options.cost.usd or options.cost.ms):
        del reasons["cost"]
    if options.on_poison not in ("defer", "skip"):
        reasons.setdefault("max_poisoned", 'no unit is left out. Add on_poison="skip" or "defer"')
    if options.checkpoint != "auto":
        reasons.setdefault("checkpoint_after", 'each unit is saved. Add checkpoint="auto"')
    if not options.reuse:
        reasons |= dict.fromkeys(("reuse_by", "reuse_for"), 'nothing is reused. Add reuse="NAME"')
    if hooks.inline:
        reasons |= dict.fromkeys(
            ("reuse", "shards", "pilot", "unit_timeout", "unit_memory", "escalate_to"), _IS_INLINE
        )
    return reasons


Given = Mapping[str, Any]

_PLAIN_LOOP = 'use a plain loop in the job, with names like f"approve:{turn}"'
_OF_A_MAP = (
    *("key", "batch_size", "concurrency", "shards", "pilot"),
    *("reuse", "reuse_by", "reuse_for"),
)
_ALWAYS_SAVED = {"checkpoint": "each", "on_poison": "park"}


class _Arguments(Source[tuple[Any, ...]]):
    """Gives a step's arguments as the one item of its stage."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self._args = args

    @property
    def reference(self) -> str:
        return "step"

    def total(self) -> int:
        return 1

    def read(self, cursor: Any) -> Iterator[Entry[tuple[Any, ...]]]:
        if cursor is None:
            yield Entry("1", self._args, 1)


class Stages:
    """Does the work behind the methods of one run's `Job`."""

    def __init__(self, run: Run, redo: RedoRun | None = None) -> None:
        self._run = run
        self._redo = redo
        self._names: set[str] = set()
        self._open_stage: str | None = None

    def map(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], given: Given
    ) -> Outputs[Any]:
        run = self._run
        options = self._begin(name, fn, "map", given, StageOptions, refused=())
        self._refuse_idle(name, "units", given, options)
        caller = Caller(run, name, fn, options, is_step=False)
        items = run.hooks.items_for(name, items)
        if isinstance(items, Source) and _was_begun_in_format_1(run.job_log, name):
            items = items._as_begun_in_format_1()
        if self._redo:
            self._redo.note_keys(caller, items, options)

        def work() -> None:
            check_name(run, caller, self._names)
            known = run.state.stages.get(name)
            if known and not known.sharded and (last := latest_output(run.log, name)):
                # If a deploy has changed its type, the job is parked before any more units run.
                unit, data = last
                self._outputs(caller, options)._decode(data, unit)
            begun_here = known or run.state.failed_units(name)
            if (known and known.sharded) or (
                options.shards > 1 and not begun_here and not run.hooks.inline
            ):
                feed = partial(self._feed, caller, items, options)
                shards.run_sharded(run, caller, items, feed, options)
            else:
                checked = check_keys(run, caller, items, options)
                checked = check_accepted(run, caller, checked, options)
                self._run_map(self._feed(caller, checked, options), caller, options)

        if run.state.parent and run.state.is_shard and run.state.parent.stage == name:
            self._be_a_shard(caller, items, options)
        self._finish(name, options, work)
        if isinstance(items, islice | takewhile):
            # These take the first part of an iterator, whose rest a later stage may be given.
            deque(items, maxlen=0)
        self._leave(name, is_map=True)
        return self._outputs(caller, options, partial(run.note_read, name))

    def _run_map(self, feed: Feed, caller: Caller, options: StageOptions) -> None:
        limit_to_pilot(self._run, feed, options)
        with committing(self._run, caller, feed, options):
            run_map(self._run, feed, caller, options)
        if feed.is_cut_short:
            pause_after_pilot(self._run, feed, options)

    def _feed(
        self,
        caller: Caller,
        items: Iterable[Any],
        options: StageOptions,
        mine: Callable[[str], bool] | None = None,
    ) -> Feed:
        redone = self._redo.for_map(caller, items, options) if self._redo else None
        earlier = Taking(self._run, caller, options, redone) if redone or options.reuse else None
        return Feed(self._run, caller, items, options, mine, earlier)

    def _for_call(self, caller: Caller, arguments: object, options: StageOptions) -> Taking | None:
        """Return what a redo has for a step or a loop, before it is known whether that runs."""
        redone = self._redo and self._redo.for_call(caller, arguments, options)
        return Taking(self._run, caller, options, redone) if redone else None

    def step(self, name: str, fn: Callable[..., Any], args: tuple[Any, ...], given: Given) -> Any:
        options = self._begin(name, fn, "step", given, StageOptions)
        self._refuse_idle(name, "units", given, options)
        skips_by_default = options.on_poison == "skip" and "on_poison" not in given
        if skips_by_default and not codec_for(fn, options).takes_none:
            # The job's default is meant for rows. Here its code would get None for a real value.
            options = options.model_copy(update={"on_poison": "park"})
        caller = Caller(self._run, name, fn, options, is_step=True)
        earlier = self._for_call(caller, args, options)

        def work() -> None:
            check_name(self._run, caller, self._names)
            self._call_once(caller, args, options, earlier)

        self._finish(name, options, work)
        return self._read(name, self._outputs(caller, options)._only)

    def loop(self, name: str, fn: Callable[..., Any], state: Any, until: Any, given: Given) -> Any:
        run = self._run
        options = self._begin(name, fn, "loop", given, LoopOptions)
        self._refuse_idle(name, "loop", given, options)
        if not callable(until):
            raise UsageError(f'Loop "{name}" needs until= to be a function of the state.')
        if options.on_poison != "raise":  # a turn cannot be skipped: the next needs its output
            options = options.model_copy(update={"on_poison": "park"})
        caller = Caller(run, name, fn, options, is_step=False)
        earlier = self._for_call(caller, state, options)
        turns = LoopStates(state, until, options, self._outputs(caller, options)._decode)
        run.tracker.move(Place(part="output", stage=name), run.options)
        turns.recall(run, run.job_log, name)
        self._finish(name, options, lambda: run_turns(run, turns, caller, options, earlier))
        return self._read(name, lambda: turns.state)

    def review(self, name: str, payload: Any, given: Given) -> Any:
        run = self._run
        fixed = {"returns": Any, **given, **_ALWAYS_SAVED}
        options = self._begin(name, _by_hand, "step", fixed, ReviewOptions, (*_OF_A_MAP, "setup"))
        self._refuse_idle(name, "review", given, options)
        caller = Caller(run, name, _by_hand, options, is_step=True)

        def work() -> None:
            actions = [each.order.action for each in run.state.failed_units(name) if each.order]
            if {"supply", "skip"} & {*actions}:
                self._call_once(caller, (), options)
            else:
                waits.run_review(run, name, payload, caller, options)

        self._finish(name, options, work)
        answer = self._read(name, self._outputs(caller, options)._only)
        return No(answer) if options.returns is Any and reads_as_no(answer) else answer

    def sleep(self, name: str, until: object) -> None:
        options = self._begin(name, _by_hand, "sleep", _ALWAYS_SAVED, StageOptions)
        self._finish(name, options, lambda: waits.run_sleep(self._run, name, until, options))
        self._leave(name)

    def wait_for(self, name: str, given: Given) -> Any:
        run = self._run
        fixed = {"returns": Any, **given, **_ALWAYS_SAVED, "idempotent": True}
        options = self._begin(name, _by_hand, "wait", fixed, ReviewOptions, (*_OF_A_MAP, "setup"))
        self._refuse_idle(name, "wait", given, options)
        caller = Caller(run, name, _by_hand, options, is_step=True)
        self._finish(name, options, lambda: waits.run_wait(run, name, caller, options))
        return self._read(name, self._outputs(caller, options)._only)

    def delegate(self, name: str, child: Any, calls: Any, given: Given, *, single: bool) -> Any:
        """Run a stage by child jobs. `calls` are the arguments if `single`, and else the items."""
        run = self._run
        if not hasattr(child, "_definition"):
            raise UsageError(
                f'Stage "{name}" can only delegate to a job. Pass a function that is decorated '
                "with @lz.job, without calling it."
            )
        fn = delegation.inline(run, child)
        definition = child._definition
        given = {"returns": definition.codec.annotation, **given}
        options = self._begin(
            name, fn, "step" if single else "map", given, DelegateOptions, (*_OF_A_MAP, "setup")
        )
        known = run.job_log.state.stages.get(name)
        # Inline, a child has no log to keep its units from running twice or to name its authority.
        plain = definition.options.idempotent and options.idempotent
        plain = plain and definition.options.governance in (None, run.options.governance)
        plain = plain and (bool(known) or not definition.options.needs_own_log)
        here = options.route == "inline" and plain and not (known and known.spawned)
        self._refuse_idle(name, "inline" if here else "children", given, options)
        # The calls are the child's, which has limits of its own.
        options = options.model_copy(update={"limit": ()})
        if not here:
            options._once = not options.idempotent
            fixed = {"checkpoint": "each", "on_poison": "park", "idempotent": True}
            options = options.model_copy(update=fixed)
        caller = Caller(run, name, fn, options, is_step=single)
        caller.made_from, caller.named = MadeFrom(), ""  # A child has only its arguments.
        earlier = self._for_call(caller, calls, options) if here and single else None
        if self._redo and here and not single:
            self._redo.note_keys(caller, calls, options)

        def work() -> None:
            if not here:
                given = calls if single else pause_before_children(run, name, calls, options)
                delegation.run_delegation(run, child, given, caller, options, self._redo)
            elif single:
                self._call_once(caller, calls, options, earlier)
            else:
                self._run_map(self._feed(caller, calls, options), caller, options)

        self._finish(name, options, work)
        if isinstance(calls, islice | takewhile):
            deque(calls, maxlen=0)
        outputs = self._outputs(caller, options)
        return self._read(name, outputs._only if single else lambda: [*outputs])

    def _call_once(
        self,
        caller: Caller,
        args: tuple[Any, ...],
        options: StageOptions,
        earlier: Taking | None = None,
    ) -> None:
        feed = Feed(self._run, caller, _Arguments(args), options, earlier=earlier)
        with committing(self._run, caller, feed, options):
            run_step(self._run, feed, caller, options)

    def _be_a_shard(self, caller: Caller, items: Iterable[Any], options: StageOptions) -> NoReturn:
        run = self._run
        name = caller.stage
        known = run.state.stages.get(name)
        # It is for the parent's run of the job's code to meet the exception.
        if why := _raised(run.state, name):
            run.suspend(Ended(outcome="failed", why=why, unit_failed=True))
        if options.on_poison in ("defer", "skip"):
            run.tracker.share_max_poisoned(shards.PoisonedElsewhere(run, name).count, options)

        def work() -> None:
            checked = check_shard(run, caller, items, options)
            feed = self._feed(caller, checked, options, shards.keys_of_shard(run))
            self._run_map(feed, caller, options)

        if not (known and known.sealed):
            self._work_on(name, options, work)
        run.suspend(Ended(outcome="succeeded"))

    def _begin(
        self,
        name: str,
        fn: object,
        kind: str,
        given: Given,
        options: type[S],
        refused: tuple[str, ...] = _OF_A_MAP,
    ) -> S:
        run = self._run
        run.owned.unwind_if_suspended()
        self._check(name, fn, kind)
        for option in given.keys() & refused:
            raise UsageError(
                f'Stage "{name}" has no {option}=: that option is not for this kind of stage. To '
                f"pass a keyword to a function, use functools.partial(fn, {option}=...)."
            )
        checked = run.options.for_stage(name, given, options)
        if run.hooks.inline and not checked.idempotent:
            raise UsageError(rules.NOT_INLINE)
        if not run.hooks.inline:
            django_db.refuse_transaction(name)
        if checked.transaction and (kind not in ("map", "step") or options is not StageOptions):
            raise UsageError(f'Stage "{name}" has no transaction=: that is for a map or a step.')
        if checked.transaction and run.hooks.inline:
            raise UsageError(f'Stage "{name}" cannot take transaction=, because {_IS_INLINE}.')
        self._names.add(name)
        catch_up(run, name, checked)
        if self._redo:
            self._redo.enter(name)
        return checked

    def _refuse_idle(self, name: str, kind: StageKind, given: Given, options: StageOptions) -> None:
        """Raise `UsageError` for an option that would do nothing in its stage.

        `given` are the stage's own. The job's are defaults, which need not suit every stage.
        """
        log = self._run.job_log
        hooks = self._run.hooks
        known = log.state.stages.get(name)
        # Format 1 only warned of these, and a stage that was begun in it ends as it began.
        if known and (known.sealed or _was_begun_in_format_1(log, name)):
            return
        if options.unit_memory and hooks.shares_process and kind in ("units", "loop", "inline"):
            raise UsageError(
                f'Stage "{name}" has unit_memory=, which only the prefork pool can enforce. Run '
                "the job on a worker with --pool=prefork, or remove the option."
            )
        reasons = _reasons(kind, options, hooks) if given else {}
        for option, value in given.items():
            if option in reasons and value is not None and value != _AS_IT_IS.get(option):
                raise UsageError(
                    f'Stage "{name}" cannot take {option}=, which would do nothing, because '
                    f"{reasons[option]}."
                )

    def _check(self, name: str, fn: object, kind: str) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 500 or name != storable(name):
            raise UsageError('A stage needs a short name first, as in job.step("fetch", fetch).')
        if not callable(fn):
            raise UsageError(f'Stage "{name}" needs the function itself, not what a call returned.')
        if self._open_stage:
            raise UsageError(
                f'Stage "{name}" was started inside stage "{self._open_stage}". Stages do not nest '
                f"or overlap: {_PLAIN_LOOP}."
            )
        if name in self._names:
            raise UsageError(f'The stage name "{name}" is used twice. To repeat, {_PLAIN_LOOP}.')
        known = self._run.job_log.state.stages.get(name)
        if known and known.cursor.source and known.kind != kind:
            raise UsageError(
                f'Stage "{name}" was a {known.kind} and is now a {kind}. Give it a new name.'
            )

    def _finish(self, name: str, options: StageOptions, work: Callable[[], object]) -> None:
        """Do `work` unless the stage is finished already."""
        run = self._run
        if why := _raised(run.job_log.state, name):
            self._leave(name)
            raise UnitFailed(why)
        known = run.job_log.state.stages.get(name)
        if known and known.sealed:
            return
        if run.state.is_shard:
            shards.wait_for_parent(run, name)
        self._work_on(name, options, work)

    def _work_on(self, name: str, options: StageOptions, work: Callable[[], object]) -> None:
        run = self._run
        if run.only_catches_up:
            raise UsageError(f'The job has ended, so it does not run stage "{name}".')
        if not options.shares_checkpoints or (run.state.split and run.state.split.stage == name):
            run.checkpoints.save()
        self._open_stage = name
        try:
            with run.hooks.in_stage(name):
                work()
        finally:
            self._open_stage = None

    def _outputs(
        self, caller: Caller, options: StageOptions, on_use: Callable[[], None] | None = None
    ) -> Outputs[Any]:
        run = self._run
        return Outputs(run, run.job_log, caller.stage, caller.codec, options.migrate, on_use)

    def _read(self, name: str, read: Callable[[], Any]) -> Any:
        with self._run.at(Place(part="output", stage=name), self._run.options):
            output = read()
        self._leave(name)
        return output

    def _leave(self, name: str, *, is_map: bool = False) -> None:
        if self._redo:
            self._redo.leave(name, is_map=is_map)
        self._run.checkpoints.leave_stage(name)
        self._run.tracker.refresh_progress()
        self._run.tracker.move(Place(part="code", stage=name), self._run.options)


def _was_begun_in_format_1(log: Log, name: str) -> bool:
    stage = log.state.stages.get(name)
    is_open = log.state.begun_in == 1 and stage is not None and not stage.sealed
    return bool(is_open and stage and log.reader.read(stage.first).format == 1)


def _by_hand() -> None:
    """Stands for the function of a review or a wait."""


def _raised(state: JobState, stage: str) -> str | None:
    failed = (failed for failed in state.failed_units(stage) if failed.fate == "raise")
    return next((f"Job {state.public_id}, {each.place}: {each.detail}" for each in failed), None)
