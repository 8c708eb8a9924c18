"""The object that a job function is handed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice, takewhile
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

from lazaretto.errors import UnitFailed, UsageError
from lazaretto.model.events import Place
from lazaretto.tasks.calling import Caller
from lazaretto.tasks.feed import Feed
from lazaretto.tasks.loop import run_stage
from lazaretto.tasks.masking import storable
from lazaretto.tasks.options import StepOptions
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
        return self._run.state.id

    @property
    def created_at(self) -> datetime:
        """When the job was accepted, in UTC. The same on every run."""
        assert self._run.state.created_at
        return self._run.state.created_at

    @overload
    def map(
        self,
        name: str,
        fn: Callable[[Item], Out],
        items: Iterable[Item],
        *,
        key: Callable[[Item], str | int] | None = None,
        **options: Unpack[StepOptions],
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
        **options: Unpack[StepOptions],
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
        **options: Unpack[StepOptions],
    ) -> Outputs[Out]: ...

    def map(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], **options: Any
    ) -> Outputs[Any]:
        """Call `fn(item)` for each item, now, and return the stored copies of the outputs.

        Each output is in the store before the next unit starts. After SIGKILL, only the unit
        or the batch that was running runs again.
        """
        outputs = self._stage(name, fn, self._run.witness.stand_in(name, items), options)
        self._leave(name)
        return outputs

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

        Once this has returned, `fn` is not called again, whatever is killed. A step that was
        skipped returns None.
        """
        for option in options.keys() & {"key", "batch_size"}:
            raise UsageError(f'Step "{name}" has no {option}=. To pass one on, use a partial.')
        outputs = self._stage(name, fn, _Arguments(args), options)
        with self._run.at(Place(part="output", stage=name), self._run.options):
            output = next(iter(outputs), None)
        self._leave(name)
        return output

    def _stage(
        self, name: str, fn: Callable[..., Any], items: Iterable[Any], given: dict[str, Any]
    ) -> Outputs[Any]:
        run, single = self._run, isinstance(items, _Arguments)
        run.go_on()
        self._check(name, fn, single)
        options = run.options.for_stage(name, given)
        caller = Caller(run, fn, options, is_step=single)
        self._names.add(name)
        for trouble in run.state.troubles_in(name):
            if trouble.fate == "raise":
                self._leave(name)
                raise UnitFailed(f"Job {self.id}, {trouble.place}: {trouble.detail}")
        if not (name in run.state.stages and run.state.stages[name].sealed):
            self._inside = name
            try:
                run_stage(run, name, Feed(run, name, items, options), caller, options)
            finally:
                self._inside = None
        elif isinstance(items, islice | takewhile):
            # These take the first part of an iterator, whose rest a later stage may be given.
            deque(items, maxlen=0)
        return Outputs(run, name, caller.codec)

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
        known = self._run.state.stages.get(name)
        if known and (known.cursor.source == "step") != single:
            was, now = ("map", "step") if single else ("step", "map")
            raise UsageError(f'Stage "{name}" was a {was} and is now a {now}. Give it a new name.')
