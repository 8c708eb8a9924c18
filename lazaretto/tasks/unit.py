"""`current_unit()` and the `Unit` that it returns."""

import hashlib
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, Protocol, TypeVar, Unpack, overload

from lazaretto.errors import NoKeyForBatch, Rejected, SourceChanged, UsageError
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model.events import Access, Audit, Decision
from lazaretto.model.position import InStep
from lazaretto.tasks.options import Governance, InnerOptions, checked_amount
from lazaretto.values.codec import AS_JSON, Codec

# What a unit has said of itself: dollars spent, a decision or an access.
Declaration = float | Decision | Access

Out = TypeVar("Out")

_NAMESPACE = uuid.UUID("0f6f1f0e-5d0c-4b7e-9a55-6c617a617265")


class UnitAttempt(Protocol):
    """What a `Unit` and its caller need of `tasks.units.attempt.RunningAttempt`."""

    codec: Codec

    def is_stopping(self) -> bool: ...

    def progress(self, done: float, total: float) -> None: ...

    def saved(self, unit: "Unit") -> Any: ...

    def save(self, unit: "Unit", state: Any) -> None: ...

    def step(
        self, unit: "Unit", name: str, fn: Any, args: tuple[Any, ...], given: Mapping[str, Any]
    ) -> Any: ...

    async def astep(
        self, unit: "Unit", name: str, fn: Any, args: tuple[Any, ...], given: Mapping[str, Any]
    ) -> Any: ...

    def has_step(self, unit: "Unit", name: str) -> bool: ...

    def step_of(self, error: BaseException) -> InStep | None: ...

    async def wait_for_steps(self, error: BaseException | None) -> None: ...

    def close(self, wait: Callable[[Awaitable[Any]], Any] | None) -> None: ...


def key_for(job_id: str, stage: str, key: str, edition: int) -> str:
    """The idempotency key of a unit."""
    return str(uuid.uuid5(_NAMESPACE, json.dumps([job_id, stage, key, edition])))


@dataclass(slots=True)
class Unit:
    """The unit that is running, as `current_unit()` returns it.

    It identifies the unit, and lets a long unit store its own progress with `save` or `step`. Those
    two cannot be used in a stage with `batch_size`.

    Attributes:
        job_id: The job's id, which is its Celery task id.
        stage: The name of the unit's stage.
        number: The unit's position in its stage, from 1.
        key: The string that identifies the unit in its stage.
        attempt: The number of this attempt, from 1. A failure that uses no attempt, such as
            `RetryLater`, does not raise it.
    """

    job_id: str
    stage: str
    number: int
    key: str
    attempt: int
    # The operator's record that made this a different piece of work, if any did.
    _edition: int = field(default=0, repr=False)
    # While it runs: gives it an `_attempt` at the first need. And what the unit loop knows of it.
    _host: Callable[["Unit"], UnitAttempt] | None = field(default=None, repr=False, compare=False)
    _pending: Any = field(default=None, repr=False, compare=False)
    _batch: Callable[[], tuple["Unit", ...]] | None = field(default=None, repr=False, compare=False)
    # What it has said of itself. The units of a batch have one list between them.
    _declarations: list[Declaration] = field(default_factory=list, repr=False)
    _attempt: UnitAttempt | None = field(default=None, repr=False, compare=False)
    # Inside an inner step, that step's full name.
    _step: str | None = field(default=None, repr=False)
    # It stands for a call with a list of items, even if that list has only one.
    _is_batch: bool = field(default=False, repr=False)

    @property
    def batch(self) -> tuple["Unit", ...]:
        """The units of this call: one for each item under `batch_size`, and else only this one.

        Each has its own `key` and `idempotency_key`. The `key` and `number` of `current_unit()` are
        those of the first.
        """
        if self._batch:
            return self._batch()
        return (replace(self, _is_batch=False) if self._is_batch else self,)

    @property
    def idempotency_key(self) -> str:
        """A UUID string that is the same for every attempt of this unit, on any worker.

        A crash can make a unit run twice. To keep its side effect from happening twice, send this
        key to the API that it calls, or store it in the same transaction as the effect.

        The key changes only when an operator asks for different work: with `patch`, `restart` or
        `fork`, for some units of a `redo`, and by correcting or replacing a poison unit's item
        where keys are positions. Each inner step has its own key.

        Raises:
            UsageError: The stage has `batch_size`. A batch may run again in other groups, so it has
                no key of its own. Use those of the units in `batch`.
        """
        if self._is_batch:
            raise NoKeyForBatch(
                "A batch has no idempotency_key, since its items may run again in other groups. "
                "Use each item's own: for item, unit in zip(items, current_unit().batch), and "
                "then unit.idempotency_key."
            )
        earlier = self._pending and self._pending.earlier
        if earlier and earlier.doubt:
            raise SourceChanged(earlier.doubt)
        own = (earlier and earlier.key) or key_for(self.job_id, self.stage, self.key, self._edition)
        return str(uuid.uuid5(uuid.UUID(own), self._step)) if self._step else own

    def _opened(self) -> UnitAttempt:
        if not self._host:
            raise UsageError(
                "A unit can save, run steps and report progress only while it runs. Under "
                "batch_size=, report progress on current_unit(), not on a unit of its .batch."
            )
        return self._attempt or self._host(self)

    def save(self, state: Any) -> None:
        """Store how far this unit has got, so that a later attempt can continue from `saved`.

        The state is in the store when this returns. If the unit is `stopping`, it ends here and
        continues in a later run, using no attempt. That does not happen in a stage with
        `idempotent=False`, or while another inner step is running.

        Every save stays in the log until the job is deleted, so keep large data elsewhere.

        Args:
            state: Any value that could be an output. It comes back with the same types.

        Example:
            ```python
            unit = current_unit()
            for chunk in range(unit.saved or 0, CHUNKS):
                encode(path, chunk)
                unit.save(chunk + 1)
            ```
        """
        self._opened().save(self, state)

    @property
    def saved(self) -> Any:
        """A copy of the state that this unit last saved, in any attempt, or else `None`."""
        return self._opened().saved(self)

    @property
    def stopping(self) -> bool:
        """Whether the unit should `save` soon, because its run has been asked to stop.

        That happens when the worker shuts down, or the job is paused, cancelled or over budget.
        """
        return self._opened().is_stopping()

    def progress(self, done: float, total: float) -> None:
        """Report how far this unit has got, for `lazaretto show`, `lazaretto watch` and Flower.

        It is cheap to call, and stores nothing that a resume could continue from.

        Args:
            done: How much is done, in any measure, such as frames or bytes.
            total: How much there is in all, in the same measure.
        """
        total = checked_amount("progress(total=)", total)
        self._opened().progress(min(checked_amount("progress(done=)", done), total), total)

    def step(
        self, name: str, fn: Callable[..., Out], *args: Any, **options: Unpack[InnerOptions]
    ) -> Out:
        """Call `fn(*args)` as an inner step of this unit, and store its output before returning it.

        A later attempt runs the unit from the top, and a finished step then returns its stored
        output without calling `fn`. An exception from `fn` is raised to the unit as usual. Inside
        `fn`, `current_unit()` has the step's own `idempotency_key` and `attempt`.

        Args:
            name: The step's name. It must be unique in this unit, and the same on every attempt.
            fn: The function to call. In an `async` unit, use `astep` instead.
            *args: The arguments for `fn`. To pass it keywords, use `functools.partial`.
            **options: `idempotent`, `max_attempts`, `returns` and `verify`, as for a stage.

        Returns:
            The stored copy of the output.

        Example:
            ```python
            def ingest(path: Path) -> str:
                unit = current_unit()
                text = unit.step("extract", extract, path)
                return unit.step("summarize", summarize, text)
            ```
        """
        output: Out = self._opened().step(self, name, fn, args, options)
        return output

    @overload
    async def astep(
        self,
        name: str,
        fn: Callable[..., Awaitable[Out]],
        *args: Any,
        **options: Unpack[InnerOptions],
    ) -> Out: ...

    @overload
    async def astep(
        self, name: str, fn: Callable[..., Out], *args: Any, **options: Unpack[InnerOptions]
    ) -> Out: ...

    async def astep(self, name: str, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Run an inner step in an `async` unit. It works like `step`, and several can run at once.

        Args:
            name: The step's name. It must be unique in this unit, and the same on every attempt.
            fn: An `async` function. A plain function works too, but blocks the event loop.
            *args: The arguments for `fn`.
            **options: The same options as for `step`.

        Returns:
            The stored copy of the output.

        Example:
            ```python
            unit = current_unit()
            vector, tags = await asyncio.gather(
                unit.astep("embed", embed, text), unit.astep("tag", tag, text)
            )
            ```
        """
        return await self._opened().astep(self, name, fn, args, options)

    def spent(self, *, usd: float) -> None:
        """Record money that this attempt has spent. Several calls add up.

        The amount counts towards `max_cost_usd`, and replaces the stage's `Cost(usd=...)` for this
        unit. It is stored with the unit's next save, checkpoint or failure, and is lost if the
        process is killed before then.

        Args:
            usd: The amount in US dollars. It cannot be negative.
        """
        self._declarations.append(checked_amount("spent(usd=)", usd))

    def decided(self, decision: str, *, inputs: Any, step: str | None = None) -> None:
        """Record a decision in the job's audit trail.

        It is stored with the unit's next save, checkpoint or failure, and is lost if the process is
        killed before then.

        Args:
            decision: What was decided, such as `"refund"`.
            inputs: The data that the decision was based on. Only a hash is stored: the SHA-256 of
                its JSON, with sorted keys and no spaces.
            step: A name for this point in the work. Defaults to the stage's name.

        Raises:
            Rejected: `decision` or `step` is empty, or `inputs` cannot be converted to JSON.
        """
        step = self.stage if step is None else step
        _require_text("A decision", decision=decision, step=step)
        try:
            data = AS_JSON.encode(inputs)
        except Rejected as error:
            raise Rejected(f"The inputs of the decision {decision!r} are {error}") from None
        text = json.dumps(data, sort_keys=True, separators=(",", ":"))
        self._declarations.append(
            Decision(
                unit=self.number,
                step=storable(step),
                decision=storable(decision),
                inputs_sha256=hashlib.sha256(text.encode()).hexdigest(),
                at=datetime.now(UTC),
            )
        )

    def accessed(self, source: str, mode: Literal["read", "write"], ids: Iterable[object]) -> None:
        """Record in the job's audit trail that this unit read or wrote some data.

        It is stored with the unit's next save, checkpoint or failure, and is lost if the process is
        killed before then.

        Args:
            source: The name or URL of the data source. Credentials in it are masked.
            mode: `"read"` or `"write"`.
            ids: The ids of the rows or documents, or `[]` for none.

        Raises:
            Rejected: `source` is empty, `mode` is invalid, or `ids` is `None`.
        """
        _require_text("An access", source=source)
        if mode not in ("read", "write"):
            raise Rejected(f'An access is incomplete: its mode is "read" or "write", not {mode!r}.')
        if ids is None:
            raise Rejected("An access is incomplete: it needs the records' ids, or [] for none.")
        several = ids if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
        self._declarations.append(
            Access(
                unit=self.number,
                source=Masker().text(source),
                mode=mode,
                ids=[storable(str(each)) for each in several],
                at=datetime.now(UTC),
            )
        )


def _require_text(subject: str, **fields: object) -> None:
    for name, value in fields.items():
        if not isinstance(value, str) or not value.strip():
            raise Rejected(f"{subject} is incomplete: its {name} must be text, not {value!r}.")


def usd_in(declarations: Iterable[Declaration]) -> float | None:
    amounts = [each for each in declarations if isinstance(each, float)]
    return sum(amounts) if amounts else None


def audit_of(declarations: Sequence[Declaration], governance: Governance | None) -> Audit | None:
    decisions = [each for each in declarations if isinstance(each, Decision)]
    accesses = [each for each in declarations if isinstance(each, Access)]
    if not (governance or decisions or accesses):
        return None
    return Audit(
        governance=vars(governance) if governance else {}, decisions=decisions, accesses=accesses
    )


# The running unit, or a function and the argument from which it makes that. Most units never ask.
running: ContextVar[Unit | tuple[Callable[[Any], Unit], Any]] = ContextVar("lazaretto_unit")


def running_unit() -> Unit | None:
    found = running.get(None)
    return found[0](found[1]) if isinstance(found, tuple) else found


def current_unit() -> Unit:
    """Return the unit that is running. Call it inside a function that a stage runs.

    A thread that you start yourself does not inherit the unit, so pass it to the thread.

    Raises:
        UsageError: No unit is running.

    Example:
        ```python
        def charge(order: Order) -> str:
            key = current_unit().idempotency_key
            return payments.charge(order.total, idempotency_key=key)
        ```
    """
    if not (unit := running_unit()):
        raise UsageError(
            "current_unit() works only inside a function given to job.map or job.step. To use "
            "it on a thread of your own, call it first and pass the unit along."
        )
    return unit
