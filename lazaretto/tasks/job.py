"""The object that a job function is handed."""

from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

from lazaretto.tasks.options import MapOptions, StepOptions
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.stages import Stages

Item = TypeVar("Item")
Tool = TypeVar("Tool")
Out = TypeVar("Out")
Args = TypeVarTuple("Args")


class _Loop(StepOptions, total=False):
    max_turns: int
    label: Callable[[Any], object]
    setup: Callable[[], Any]


class _Review(StepOptions, total=False):
    timeout: float | timedelta
    default: Any


class _Delegation(StepOptions, total=False):
    steps: int
    uses_tools: bool


class Job:
    """A resume runs the job function again from the top, and finished stages answer from the log.

    So do the work in stages, and keep whatever must not change between runs in a step.
    """

    # For a redo that compares what functions hold: this is the same in any job.
    _holds_no_input = True

    def __init__(self, run: Run, stages: Stages) -> None:
        self._run = run
        self._stages = stages

    @property
    def id(self) -> str:
        """The Celery task id, the same on every run."""
        return self._run.state.public_id

    @property
    def created_at(self) -> datetime:
        """When the job was accepted, in UTC. The same on every run."""
        assert self._run.job_log.state.created_at
        return self._run.job_log.state.created_at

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

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            fn: a plain or `async` function.
            items: any iterable, or one of `lazaretto.sources`, in which a resume can seek.
            key: `key(item)`, unique in the stage. By default the source's key, or else the
                position.
            setup: called once in a process. `fn` gets its value as the last argument.
            batch_size: `fn` takes a list of up to so many items, and returns an output for each.
            concurrency: how many calls are made at once, on threads or on an event loop.
            shards: how many child jobs share the units, on any workers.
            reuse: a name. A unit whose item equals that of one which any job has finished under
                this name takes its output, and is not run. Change the name with the function.
            reuse_by: `reuse_by(item)` is compared in place of the item.
            returns: the type of one output, in place of the function's return annotation.
            verify: `verify(output)`. A false result uses an attempt.
            migrate: turns a stored output of an old shape into the new one.
            **options: those of `Lazaretto.job` from `max_attempts` to `idempotent`, for this stage
                alone.
        """
        return self._stages.map(name, fn, items, options)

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

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            fn: a plain or `async` function.
            *args: for `fn`. Keywords are options, so give `fn` its own with `partial`.
            **options: as for `map`, but for `key`, `batch_size`, `concurrency`, `shards` and
                `reuse`.
        """
        return self._stages.step(name, fn, args, options)

    def loop(
        self,
        name: str,
        fn: Callable[..., Out | Awaitable[Out]],
        state: Out,
        until: Callable[[Out], object],
        **options: Unpack[_Loop],
    ) -> Out:
        """Do `state = fn(state)` until `until(state)` holds, and return the last state.

        Each turn is a unit, saved before the next starts. A resume reads only the last state.

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            fn: makes the next state from the last.
            state: the first one.
            until: says whether a state is the last.
            max_turns: after so many the job is parked. By default 100.
            label: `label(state)` names a turn, in its unit's key.
            **options: as for `step`.
        """
        last: Out = self._stages.loop(name, fn, state, until, options)
        return last

    def review(self, name: str, payload: Any, **options: Unpack[_Review]) -> Any:
        """Free the worker until a person has answered, and return the answer.

        Question and answer are in the store, and outlast workers and Redis.

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            payload: what the person is shown. It is stored as an output is.
            timeout: how long to wait, as seconds or a `timedelta`. By default for ever.
            default: the answer after `timeout`.
            **options: as for `step`. The answer must fit `returns` and `verify`.
        """
        return self._stages.review(name, payload, options)

    def sleep(self, name: str, until: float | timedelta | datetime) -> None:
        """Free the worker until a time, which is stored when the job first comes here.

        The wait outlasts workers and Redis.

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            until: seconds or a `timedelta` from now, or a `datetime` with a zone.
        """
        self._stages.sleep(name, until)

    def wait_for(self, name: str, **options: Unpack[_Review]) -> Any:
        """Free the worker until `lz.jobs.send` has given a value for `name`, and return that.

        A value that was sent before the job came here is taken at once.

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            timeout: how long to wait, as seconds or a `timedelta`. By default for ever.
            default: what is returned after `timeout`.
            **options: `returns` and `verify`. A value that does not fit them parks the job.
        """
        return self._stages.wait_for(name, options)

    def delegate(
        self, name: str, child: Callable[[*Args], Out], *args: *Args, **options: Unpack[_Delegation]
    ) -> Out:
        """Run another job, free the worker meanwhile, and return that job's result.

        The child is started exactly once, whatever is killed. If it fails, this raises
        `UnitFailed`.

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            child: a job of the same app.
            *args: the child's arguments.
            steps: about how many the child takes. Up to 2, it is run inside this job as one step.
            uses_tools: it has effects, so it is a job of its own however few its `steps`.
            **options: as for `step`.
        """
        result: Out = self._stages.delegate(name, child, args, options, single=True)
        return result

    def delegate_map(
        self,
        name: str,
        child: Callable[[Item], Out],
        items: Iterable[Item],
        **options: Unpack[_Delegation],
    ) -> list[Out]:
        """As `delegate`, with one child for each item, side by side. The results are in order.

        Args:
            name: the stage's name: unique in the job, and the same on every run.
            child: a job of the same app, which takes one item.
            items: any iterable.
            **options: as for `delegate`.
        """
        results: list[Out] = self._stages.delegate(name, child, items, options, single=False)
        return results
