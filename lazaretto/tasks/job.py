"""The object that a job function is handed."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice, takewhile
from typing import Any, NoReturn, TypeVar, TypeVarTuple, Unpack, overload

from lazaretto.errors import UnitFailed, UsageError
from lazaretto.model.events import Ended, Place
from lazaretto.model.state import JobState
from lazaretto.tasks import shards
from lazaretto.tasks.calling import Caller
from lazaretto.tasks.feed import Feed
from lazaretto.tasks.loop import run_stage, run_step
from lazaretto.tasks.masking import storable
from lazaretto.tasks.options import MapOptions, StageOptions, StepOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run import Run
from lazaretto.tasks.sources.base import Entry, Source

Item = TypeVar("Item")
Tool = TypeVar("Tool")
Out = TypeVar("Out")
Args = TypeVarTuple("Args")

_PLAIN_LOOP = 'use a plain loop in the job, with names like f"approve:{turn}"'


class _Arguments(Source[tuple[Any, ...]]):
    """A step is a stage with one unit."""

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


def _raised(state: JobState, stage: str) -> str | None:
    failed = (trouble for trouble in state.troubles_in(stage) if trouble.fate == "raise")
    return next((f"Job {state.public_id}, {each.place}: {each.detail}" for each in failed), None)


class Job:
    """A resume runs the job function again from the top, and finished stages answer from the log.

    So do the work in stages, and keep whatever must not change between runs in a step.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._names: set[str] = set()
        self._inside: str | None = None

    @property
    def id(self) -> str:
        """The Celery task id, the same on every run."""
        return self._run.state.public_id

    @property
    def created_at(self) -> datetime:
        """When the job was accepted, in UTC. The same on every run."""
        assert self._run.origin.state.created_at
        return self._run.origin.state.created_at

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item], Awaitable[Out]] | Callable[[Item, Tool], Awaitable[Out]],
        items: Iterable[Item],
        *,
        setup: Callable[[], Tool | Awaitable[Tool]] | None = None,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item], Out],
        items: Iterable[Item],
        *,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item, Tool], Out],
        items: Iterable[Item],
        *,
        setup: Callable[[], Tool],
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[list[Item]], Iterable[Out] | None]
        | Callable[[list[Item], Tool], Iterable[Out] | None],
        items: Iterable[Item],
        *,
        batch_size: int,
        setup: Callable[[], Tool] | None = None,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[MapOptions],
    ) -> Outputs[Out]: ...

    def map(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], **options: Any
    ) -> Outputs[Any]:
        """Call `fn(item)` for each item, now, and return the stored copies of the outputs.

        Each output is in the store before the next unit starts. After SIGKILL, only the calls
        that were running run again, and with `checkpoint="auto"` those since the last checkpoint.
        """
        outputs = self._stage(name, fn, self._run.witness.stand_in(name, items), options)
        self._leave(name)
        return outputs

    @overload
    def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[Out]],
        *args: *Args,
        **options: Unpack[StepOptions],
    ) -> Out: ...

    @overload
    def step(
        self, name: str, fn: Callable[[*Args], Out], *args: *Args, **options: Unpack[StepOptions]
    ) -> Out: ...

    @overload
    def step(
        self,
        name: str,
        fn: Callable[..., Out],
        *args: Any,
        setup: Callable[[], Any],
        **options: Unpack[StepOptions],
    ) -> Out: ...

    def step(  # type: ignore[misc]
        self, name: str, fn: Callable[..., Any], *args: Any, **options: Any
    ) -> Any:
        """Call `fn(*args)` once, and return the stored copy of its output.

        Once this has returned, `fn` is not called again, whatever is killed, unless it is to
        share a checkpoint by `checkpoint="auto"`. A step that was skipped returns None.
        """
        for option in options.keys() & {"key", "batch_size", "concurrency", "shards"}:
            raise UsageError(f'Step "{name}" has no {option}=. To pass one on, use a partial.')
        outputs = self._stage(name, fn, _Arguments(args), options)
        with self._run.at(Place(part="output", stage=name), self._run.options):
            output = outputs._only()
        self._leave(name)
        return output

    def _stage(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], given: dict[str, Any]
    ) -> Outputs[Any]:
        run, single = self._run, isinstance(items, _Arguments)
        options = self._begin(name, fn, "step" if single else "map", given)
        caller = Caller(run, name, fn, options, is_step=single)
        if run.state.parent and run.state.is_shard and run.state.parent.stage == name:
            self._run_shard(
                Feed(run, name, items, options, shards.keys_of_shard(run)), caller, options
            )
        if not self._is_finished(name):
            with self._working_on(name, options):
                known = run.state.stages.get(name)
                if known.sharded if known else options.shards > 1:
                    shards.run_sharded(run, name, items, options)
                else:
                    loop = run_step if single else run_stage
                    loop(run, Feed(run, name, items, options), caller, options)
        elif isinstance(items, islice | takewhile):
            # These take the first part of an iterator, whose rest a later stage may be given.
            deque(items, maxlen=0)
        return Outputs(run, run.origin, name, caller.codec)

    def _run_shard(self, feed: Feed, caller: Caller, options: StageOptions) -> NoReturn:
        run, known = self._run, self._run.state.stages.get(feed.stage)
        # It is for the parent's run of the job's code to meet the exception.
        if why := _raised(run.state, feed.stage):
            run.suspend(Ended(outcome="failed", why=why, unit_failed=True))
        if not (known and known.sealed):
            with self._working_on(feed.stage, options):
                run_stage(run, feed, caller, options)
        run.suspend(Ended(outcome="succeeded"))

    def _begin(self, name: str, fn: object, kind: str, given: dict[str, Any]) -> StageOptions:
        self._run.go_on()
        self._check(name, fn, kind == "step")
        options = self._run.options.for_stage(name, given)
        self._names.add(name)
        return options

    def _is_finished(self, name: str) -> bool:
        """Raises what the stage raised, if that is how it finished."""
        run = self._run
        if why := _raised(run.origin.state, name):
            self._leave(name)
            raise UnitFailed(why)
        known = run.origin.state.stages.get(name)
        if run.state.is_shard and not (known and known.sealed):
            shards.wait_for_parent(run, name)
        return bool(known and known.sealed)

    @contextmanager
    def _working_on(self, name: str, options: StageOptions) -> Iterator[None]:
        run = self._run
        if not options.shares_checkpoints or (run.state.split and run.state.split.stage == name):
            run.save()
        self._inside = name
        try:
            yield
        finally:
            self._inside = None

    def _leave(self, name: str) -> None:
        self._run.show_progress()
        self._run.move(Place(part="code", stage=name), self._run.options)

    def _check(self, name: str, fn: object, single: bool) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 500 or name != storable(name):
            raise UsageError('A stage needs a short name first, as in job.step("fetch", fetch).')
        if not callable(fn):
            raise UsageError(f'Stage "{name}" needs the function itself, not what a call returned.')
        if self._inside:
            raise UsageError(
                f'Stage "{name}" was started inside stage "{self._inside}". Stages do not nest '
                f"or overlap: {_PLAIN_LOOP}."
            )
        if name in self._names:
            raise UsageError(f'The stage name "{name}" is used twice. To repeat, {_PLAIN_LOOP}.')
        known = self._run.origin.state.stages.get(name)
        if known and (known.cursor.source == "step") != single:
            was, now = ("map", "step") if single else ("step", "map")
            raise UsageError(f'Stage "{name}" was a {was} and is now a {now}. Give it a new name.')
