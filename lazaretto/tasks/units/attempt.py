"""The work behind `save`, `step` and `progress` of `current_unit()`, for one attempt."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

from pydantic_core import to_json

from lazaretto import errors
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.inside import step_name
from lazaretto.model.position import InStep
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import Unit, audit_of, running, usd_in
from lazaretto.tasks.units import awaiting
from lazaretto.tasks.units.inner_log import InnerLog
from lazaretto.tasks.units.inner_step import InnerStep
from lazaretto.tasks.units.pending import Pending
from lazaretto.tasks.units.running_steps import RunningSteps
from lazaretto.values.codec import Codec

Given = Mapping[str, Any]
_ON_OTHER_ITEM = "This step has run for the item that its unit had before, which has changed since."


class Attempts:
    """Gives a unit of one stage its `Attempt`, when it first needs one. Most never do."""

    def __init__(
        self, run: Run, options: StageOptions, named: Callable[[], str], show: Callable[[Any], Any]
    ) -> None:
        """`named` gives the stage's `MadeFrom.named`, and `show` an item as evidence has it."""
        self._run = run
        self._show = show
        self._named = named
        self._options = options
        self._log: InnerLog | None = None
        self._lock = threading.Lock()

    def open(self, unit: Unit) -> "Attempt":
        with self._lock:
            self._log = self._log or InnerLog(self._run, overlapping=self._options.concurrency > 1)
            if not unit._inside:
                unit._inside = Attempt(
                    self._run, self._log, self._options, unit._pending, self._named, self._show
                )
            assert isinstance(unit._inside, Attempt)
            return unit._inside


class Attempt:
    """Stores and reads the saves and inner steps of one attempt of one unit.

    Any thread may use it. The `unit` of a method is the unit, or one of its running steps.
    """

    def __init__(
        self,
        run: Run,
        log: InnerLog,
        options: StageOptions,
        pending: Pending,
        named: Callable[[], str],
        show: Callable[[Any], Any],
    ) -> None:
        self._run = run
        self._show = show
        self._named = named
        self._log = log
        self._options = options
        self._pending = pending
        self._place = pending.place
        self._begun_in = run.job_log.state.begun_in
        self.codec = Codec().in_format(self._begun_in)
        self._steps = RunningSteps(run)
        self._names: dict[str, InnerStep] = {}
        self._has_stored = False
        self._told: tuple[float, float] | None = None
        # What ends the attempt even if the unit swallows it, as `return_exceptions=True` does.
        self._ending: BaseException | None = None
        policy = run.tracker.position.policy
        self._one_at_a_time = rules.steps_run_alone(run.state, self._place, policy)
        self._turns: dict[object, Any] = {}
        if inside := run.state.inside_of(self._place):
            run.checkpoints.read_by_units.update(inside.read)

    def is_stopping(self) -> bool:
        return self._run.owned.suspended or self._run.reason_to_stop(self._place) is not None

    def progress(self, done: float, total: float) -> None:
        self._told = (done, total) if total else None
        self._run.hooks.unit_progress(self._pending.number, done, total)

    def saved(self, unit: Unit) -> Any:
        if not (last := self._log.last_save(self._place_of(unit))):
            return None
        try:
            return self.codec.decode(self._run.log.reader.values.read(last[0].data, last[1]))
        except errors.Rejected as error:
            raise errors.Rejected(f"What {self._place} saved cannot be read: {error}.") from None

    def save(self, unit: Unit, state: Any) -> None:
        self._check_usable()
        place = self._place_of(unit)
        try:
            data = self._run.log.reader.values.keep(self.codec.encode_exact(state))
        except errors.Rejected as error:
            raise errors.Rejected(f"Job {unit.job_id}, {place} saved {error}") from None
        self._run.hooks.passed(place, "before a save")
        last = self._log.last_save(place)
        if not last or to_json(last[0].data) != to_json(data):
            self._log.add(ev.Saved(place=place, data=data, **self._declared_by(unit)))
            self._log.write()
            self._has_stored = True
        self._run.hooks.passed(place, "after a save")
        self._hand_over_if_asked(unit)

    def step(self, unit: Unit, name: str, fn: Any, args: tuple[Any, ...], given: Given) -> Any:
        step = self._begin(unit, name, fn, args, given)
        if found := self._recall(step):
            return found[0]
        with self._turn(threading.Lock), self._running(unit, step, None):
            if self._announce(step):
                self._log.write()
            with step.as_current():
                data = step.checked(_awaited(fn(*args), name))
            done = self._finish(step, data)
            self._log.write()
            return step.output(done, data)

    async def astep(
        self, unit: Unit, name: str, fn: Any, args: tuple[Any, ...], given: Given
    ) -> Any:
        step = self._begin(unit, name, fn, args, given)
        if found := self._recall(step):
            return found[0]
        async with self._turn(asyncio.Lock):
            with self._running(unit, step, asyncio.current_task()):
                if self._announce(step):
                    await asyncio.to_thread(self._log.write)
                with step.as_current():
                    value = fn(*args)
                    data = step.checked(await value if inspect.isawaitable(value) else value)
                done = self._finish(step, data)
                await asyncio.to_thread(self._log.write)
                return step.output(done, data)

    def has_step(self, unit: Unit, name: str) -> bool:
        """Whether `step` would return a stored output for this name."""
        inside = self._run.state.inside_of(self._place)
        return inside is not None and step_name(unit._step, name) in inside.steps

    def _begin(
        self, unit: Unit, name: str, fn: Any, args: tuple[Any, ...], given: Given
    ) -> InnerStep:
        self._check_usable()
        step = InnerStep(unit, self._place, name, fn, given, self._begun_in)
        if self._names.setdefault(step.facts.name, step) is not step:
            raise errors.UsageError(
                f'The step name "{name}" is used twice in {self._place}. To repeat a step, give it '
                'names like f"ask:{turn}".'
            )
        if step.facts.once and self._run.hooks.inline:
            raise errors.UsageError(rules.NOT_INLINE)
        if step.facts.once:
            self._run.checkpoints.named = self._named()
        self._run.masker.learn_call(fn, args)
        step.count_attempts(self._run.state.failures_at(self._place))
        return step

    def _recall(self, step: InnerStep) -> tuple[Any] | None:
        """The step's output, if it has one."""
        if not (found := self._log.finished_step(step.place)):
            return None
        event, data = found
        with self._steps.running(step.facts, None):
            if isinstance(event, ev.Action):
                data = step.checked_as_given(data)
                event = self._finish(step, data)
                self._log.write()
            return (step.output(event, data),)

    def _turn(self, kind: Callable[[], Any]) -> Any:
        """Steps that are side by side take turns, where a crash has to be traced to one of them."""
        if not self._one_at_a_time:
            return nullcontext()
        around = running.get(None)
        return self._turns.setdefault((kind, around and around._step), kind())

    @contextmanager
    def _running(self, outer: Unit, step: InnerStep, task: Any) -> Iterator[None]:
        outer._opened()  # It may have ended while this step waited for its turn.
        self._check_usable()
        if self._has_stored:
            self._hand_over_if_asked(outer)
        with self._steps.running(step.facts, task):
            try:
                yield
            except Exception as error:
                asked = (isinstance(each, errors.RetryLater) for each in rules.members_of(error))
                if step.facts.once and all(asked):
                    self._log.add(ev.StepPutOff(place=step.place))
                raise

    def _announce(self, step: InnerStep) -> bool:
        """True if something has to be written before the step may start."""
        run = self._run
        inside = run.state.inside_of(self._place)
        if inside and step.facts.name in inside.started:
            self._end_with(
                errors.OutcomeUnknown("An earlier attempt started this step, and stored no output.")
            )
        if not (step.facts.once or run.state.suspect):
            return False
        shown = self._show(self._pending.entry.item)
        policy = run.tracker.position.policy
        has_run = step.facts.once and run.state.has_had_effect_on_other_item(step.place)
        self._log.add(ev.Intent(place=step.place, policy=policy, input=shown, once=step.facts.once))
        if has_run:  # With that intent and no output, it waits for a person to say what to do.
            self._end_with(errors.OutcomeUnknown(_ON_OTHER_ITEM))
        return True

    def _finish(self, step: InnerStep, data: Any) -> ev.StepDone:
        self._run.hooks.passed(step.place, "after a step")
        stored = self._run.log.reader.values.keep(data)
        done = ev.StepDone(place=step.place, data=stored, **self._declared_by(step.unit))
        self._log.add(done)
        self._has_stored = True
        return done

    def _declared_by(self, unit: Unit) -> dict[str, Any]:
        """What it has said of itself since it last stored anything."""
        declarations = unit._declarations[:]
        usd = usd_in(declarations)
        # A zero stays, so that the stage's `Cost(usd=)` is not counted on top.
        unit._declarations[: len(declarations)] = [] if usd is None else [0.0]
        audit = audit_of(declarations, self._run.options.governance)
        read = sorted(self._run.checkpoints.read_by_units)
        return {"usd": usd or 0, "audit": audit, "told": self._told, "read": read}

    def _place_of(self, unit: Unit) -> ev.Place:
        return self._place.model_copy(update={"step": unit._step})

    def _check_usable(self) -> None:
        if self._ending:
            raise self._ending
        if self._options.batch_size:
            raise errors.UsageError(
                "Under batch_size= a unit cannot save or have steps, since a later attempt may get "
                "another batch. Use concurrency= instead."
            )

    def _hand_over_if_asked(self, unit: Unit) -> None:
        may_run_again = self._options.idempotent and self._steps.may_be_cut_short(unit._step)
        if may_run_again and (why := self._run.reason_to_stop(self._place)):
            self._end_with(errors.HandedOver(f"{why}, and {self._place} will continue from here"))

    def _end_with(self, error: BaseException) -> NoReturn:
        self._ending = error
        raise error

    def step_of(self, error: BaseException) -> InStep | None:
        return self._steps.step_of(error)

    def close(self, wait: Callable[[Awaitable[Any]], Any] | None) -> None:
        """The unit's function has ended. Steps that it leaves running are paid for, so they finish.

        `wait` runs the event loop, if the function was `async`.
        """
        if wait and self._steps.has_tasks:
            wait(self.wait_for_steps(sys.exception()))
        self._steps.wait_for_threads()
        self._run.hooks.entered_step(None)
        self._run.hooks.unit_progress(self._pending.number, 0, 0)
        self._log.write()
        if self._ending:
            raise self._ending

    async def wait_for_steps(self, error: BaseException | None) -> None:
        is_over = self._run.owned.suspended or isinstance(
            error, errors.TimedOut | asyncio.CancelledError
        )
        await self._steps.wait_for_all(cancel=is_over)


def _awaited(value: Any, name: str) -> Any:
    if not inspect.iscoroutine(value):
        return value
    if asyncio._get_running_loop():
        value.close()
        raise errors.UsageError(f'Step "{name}" is async. Use `await unit.astep(...)` for it.')
    return awaiting.wait(value)
