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

    def __init__(self, run: Run) -> None:
        self._run, self._stages = run, Stages(run)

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

        Each turn is a unit, and a resume reads only the last state. After `max_turns`, by default
        100, the job is parked.
        """
        last: Out = self._stages.loop(name, fn, state, until, options)
        return last

    def review(self, name: str, payload: Any, **options: Unpack[_Review]) -> Any:
        """Free the worker until a person has seen `payload` and answered, and return the answer.

        Question and answer are in the store, and outlast workers and Redis. The answer must fit
        `returns` and `verify`. After `timeout`, it is `default`.
        """
        return self._stages.review(name, payload, options)

    def delegate(
        self, name: str, child: Callable[[*Args], Out], *args: *Args, **options: Unpack[_Delegation]
    ) -> Out:
        """Run the job `child` with `args`, free the worker meanwhile, and return its result.

        The child is started exactly once, whatever is killed. If it fails, this raises
        `UnitFailed`. `steps` and `uses_tools` say how much care the work needs.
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
        """As `delegate`, with one child for each item, side by side. The results are in order."""
        results: list[Out] = self._stages.delegate(name, child, items, options, single=False)
        return results
