"""Does the work behind `save`, `step` and `progress` of `current_unit()`, for one attempt."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from pydantic_core import to_json

from lazaretto import errors
from lazaretto.errors import Rejected, Unverified, UsageError
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.parts import PlaceFailures, is_within, step_name
from lazaretto.model.position import InStep
from lazaretto.tasks.options import InnerStepOptions, StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.unit import Unit, audit_of, running, running_unit, usd_in
from lazaretto.tasks.units import awaiting
from lazaretto.tasks.units.pending import Pending
from lazaretto.values.codec import Codec, check_with_verify


class InnerLog:
    """Writes saves and inner steps. Those added during one write share the next record."""

    def __init__(self, run: Run, *, overlapping: bool) -> None:
        """Begin with nothing unwritten.

        Unless units are `overlapping`, the job's thread does nothing else while one runs.
        """
        self._run = run
        self._overlapping = overlapping
        self._unwritten: list[ev.InnerEvent] = []
        self._writing = threading.Lock()
        self._record = lru_cache(8)(run.log.reader.read)

    def add(self, event: ev.InnerEvent) -> None:
        self._unwritten.append(event)

    def write(self) -> None:
        """Store all that was added, so that it survives any crash."""
        run = self._run
        with self._writing:
            run.owned.unwind_if_suspended()
            if not (count := len(self._unwritten)):
                return
            if not self._overlapping:  # The unit's input may come from a step that is unsaved.
                run.checkpoints.save()
            run.owned.append(ev.Inner(events=self._unwritten[:count]))
            del self._unwritten[:count]
            run.hooks.unit_wrote(run.state.seq)

    def last_save(self, place: ev.Place) -> tuple[ev.Saved, int] | None:
        """Return the last save of the unit or the step at `place`, with its record's number."""
        saved = self._run.state.saved_progress_of(place)
        if not (seq := saved and saved.saves.get(place.step or "")):
            return None
        return [each for each in self._events(seq, place) if isinstance(each, ev.Saved)][-1], seq

    def finished_step(self, place: ev.Place) -> tuple[ev.StepDone | ev.Action, Any] | None:
        """Return the event with the output of the step at `place`, and that output as JSON data."""
        saved = self._run.state.saved_progress_of(place)
        if not (seq := saved and saved.steps.get(place.step or "")):
            return None
        event = self._record(seq).event
        if not isinstance(event, ev.Action):
            found = (each for each in self._events(seq, place) if isinstance(each, ev.StepDone))
            done = next(found)
            return done, self._run.log.reader.values.read(done.data, seq)
        assert event.data
        return event, self._run.log.reader.values.read(event.data, seq)

    def _events(self, seq: int, place: ev.Place) -> list[ev.InnerEvent]:
        record = self._record(seq).event
        assert isinstance(record, ev.Inner)
        wanted = place.step, place.key
        return [each for each in record.events if (each.place.step, each.place.key) == wanted]


class InnerStep:
    """One inner step of a unit. An `RunningAttempt` makes it, and stores its output.

    Attributes:
        place: that of its unit, with the step's full name.
        facts: what the rules need to know if it fails.
        unit: what `current_unit()` gives inside it.
    """

    def __init__(
        self,
        outer: Unit,
        place: ev.Place,
        name: str,
        fn: object,
        given: Mapping[str, Any],
        begun_in: int,
    ) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 500 or name != storable(name):
            raise UsageError('A step needs a short name first, as in unit.step("fetch", fetch).')
        if not callable(fn):
            raise UsageError(f'Step "{name}" needs the function itself, not what a call returned.')
        options = InnerStepOptions.checked(f'Step "{name}"', given)
        full_name = step_name(outer._step, name)
        self.place = place.model_copy(update={"step": full_name})
        self.facts = InStep(
            name=full_name, max_attempts=options.max_attempts, once=not options.idempotent
        )
        self.unit = replace(outer, _step=full_name, _declarations=[])
        self._outer = outer
        codec = Codec(options.returns) if "returns" in given else Codec.for_output(fn)
        self._codec = codec.in_format(begun_in)
        self._verify: Callable[[Any], object] | None = options.verify

    def count_attempts(self, failed: PlaceFailures) -> None:
        at = failed.place.step
        name = self.facts.name
        is_ours = not at or is_within(at, name) or is_within(name, at)
        self.unit.attempt = failed.attempts + 1 if is_ours else 1

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this step the current unit during its call.

        What one that fails has spent is stored with its unit's outcome.
        """
        token = running.set(self.unit)
        try:
            yield
        except BaseException:
            self._outer._declarations += self.unit._declarations
            raise
        finally:
            running.reset(token)
            self.unit._host = None

    def checked(self, value: Any) -> Any:
        """Return `value` as JSON data, if it fits the step's type and passes its `verify=`."""
        try:
            data = self._codec.encode(value)
        except Rejected as error:
            raise Rejected(f"Job {self.unit.job_id}, {self.place} returned {error}") from None
        if self._verify:
            check_with_verify(self._verify, self._codec, data)
        return data

    def checked_as_given(self, data: Any) -> Any:
        try:
            return self.checked(self._codec.decode_given(data))
        except (Rejected, Unverified) as error:
            raise Rejected(f"The supplied output is refused: {error}") from None

    def output(self, done: ev.StepDone, data: Any) -> Any:
        """Return the stored output as the unit gets it."""
        if done.usd:  # so that the stage's `Cost(usd=)` is not counted on top of it
            self._outer._declarations.append(0.0)
        try:
            return self._codec.decode(data)
        except Rejected as error:
            raise Rejected(
                f"The stored output of {self.place} is of another type: {error}. Put the type "
                "back, or give the step a new name, and retry."
            ) from None


Given = Mapping[str, Any]
_ON_OTHER_ITEM = "This step has run for the item that its unit had before, which has changed since."


class Attempts:
    """Gives a unit of one stage its `RunningAttempt`, when it first needs one. Most never do."""

    def __init__(
        self, run: Run, options: StageOptions, named: Callable[[], str], show: Callable[[Any], Any]
    ) -> None:
        """Take what a stage's attempts share.

        `named` gives the stage's `MadeFrom.named`, and `show` an item as evidence has it.
        """
        self._run = run
        self._show = show
        self._named = named
        self._options = options
        self._log: InnerLog | None = None
        self._lock = threading.Lock()

    def open(self, unit: Unit) -> "RunningAttempt":
        with self._lock:
            self._log = self._log or InnerLog(self._run, overlapping=self._options.concurrency > 1)
            if not unit._attempt:
                unit._attempt = RunningAttempt(
                    self._run, self._log, self._options, unit._pending, self._named, self._show
                )
            assert isinstance(unit._attempt, RunningAttempt)
            return unit._attempt


class RunningAttempt:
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
        if saved := run.state.saved_progress_of(self._place):
            run.checkpoints.read_by_units.update(saved.read)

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
            if self._add_intent(step):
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
                if self._add_intent(step):
                    await asyncio.to_thread(self._log.write)
                with step.as_current():
                    value = fn(*args)
                    data = step.checked(await value if inspect.isawaitable(value) else value)
                done = self._finish(step, data)
                await asyncio.to_thread(self._log.write)
                return step.output(done, data)

    def has_step(self, unit: Unit, name: str) -> bool:
        """Return whether `step` would return a stored output for this name."""
        saved = self._run.state.saved_progress_of(self._place)
        return saved is not None and step_name(unit._step, name) in saved.steps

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
        """Return the step's stored output in a tuple, or None if it has none."""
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
        around = running_unit()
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

    def _add_intent(self, step: InnerStep) -> bool:
        """Add the step's intent if it needs one, and return whether it must be written."""
        run = self._run
        saved = run.state.saved_progress_of(self._place)
        if saved and step.facts.name in saved.started:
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
        """Take what a unit has said of itself since it last stored anything."""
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
        if self._options.transaction:
            raise errors.WrongForStage(
                "Under transaction= a unit cannot save or have steps: a later attempt would pass "
                "over changes that were rolled back. Do the slow work in a stage before this one."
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
        """End the attempt once its function has.

        Steps that it leaves running are paid for, so they finish.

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


class _Running(NamedTuple):
    step: InStep
    # None for a plain call.
    task: asyncio.Task[Any] | None
    ended: Future[None]


class RunningSteps:
    """Tracks the running inner steps of an `RunningAttempt`. Any thread may use it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._running: dict[str, _Running] = {}
        self._raised: list[tuple[BaseException, InStep]] = []
        self._lock = threading.Lock()

    @contextmanager
    def running(self, step: InStep, task: asyncio.Task[Any] | None) -> Iterator[None]:
        """Count a step as running, from its start until its outcome is stored."""
        ended = Future[None]()
        ended.set_running_or_notify_cancel()
        with self._lock:
            self._running[step.name] = _Running(step, task, ended)
            self._publish()
        try:
            yield
        except BaseException as error:
            self._raised.append((error, step))
            raise
        finally:
            with self._lock:
                del self._running[step.name]
                self._publish()
            ended.set_result(None)

    def _publish(self) -> None:
        """Say which step a crash would belong to.

        It has one only if no other is running but those around it.
        """
        if self._run.tracker.position.counting:
            return
        last = next(reversed(self._running), None)
        is_clear = last and all(is_within(last, name) for name in self._running)
        self._run.hooks.entered_step(self._running[last].step if last and is_clear else None)

    def step_of(self, error: BaseException) -> InStep | None:
        """Return the innermost step that raised `error` or its cause.

        One around it that must run once goes first.
        """
        seen: list[BaseException] = []
        unseen = [error, *rules.members_of(error)]
        while unseen:
            seen.append(each := unseen.pop(0))
            if steps := [step for raised, step in self._raised if raised is each]:
                return next((step for step in steps if step.once), steps[0])
            cause = each.__cause__ or each.__context__
            unseen += [cause] if cause and not any(cause is other for other in seen) else []
        return None

    def may_be_cut_short(self, step: str | None) -> bool:
        """Return whether every running step is idempotent, and is the given one or around it."""
        with self._lock:
            running = self._running.values()
            return all(is_within(step, e.step.name) and not e.step.once for e in running)

    def wait_for_threads(self) -> None:
        while plain := [each for each in self._all() if not each.task]:
            plain[0].ended.result()

    @property
    def has_tasks(self) -> bool:
        return any(each.task for each in self._all())

    async def wait_for_all(self, *, cancel: bool) -> None:
        while running := self._all():
            for task in (each.task for each in running if cancel and each.task):
                task.get_loop().call_soon_threadsafe(task.cancel)
            await asyncio.wrap_future(running[0].ended)

    def _all(self) -> list[_Running]:
        with self._lock:
            return [*self._running.values()]
