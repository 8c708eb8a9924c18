"""What a unit can know about itself."""

import hashlib
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, Protocol, TypeVar, Unpack, overload

from lazaretto.errors import Rejected, UsageError
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model.events import Access, Audit, Decision
from lazaretto.model.position import InStep
from lazaretto.tasks.options import Governance, InnerOptions, checked_amount
from lazaretto.values.codec import Codec

# What a unit has said of itself: dollars spent, a decision or an access.
Declaration = float | Decision | Access

Out = TypeVar("Out")

_NAMESPACE = uuid.UUID("0f6f1f0e-5d0c-4b7e-9a55-6c617a617265")


class Inside(Protocol):
    """What a `Unit` and its caller need of `tasks.units.attempt.Attempt`."""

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
    """What `current_unit()` returns.

    Attributes:
        job_id: the job's Celery task id.
        stage: the stage's name.
        number: the unit's place in its stage, from 1.
        key: the text that tells it from the stage's other units.
        attempt: 1, and one more for each failure that was charged to it.
    """

    job_id: str
    stage: str
    number: int
    key: str
    attempt: int
    # The operator's record that made this a different piece of work, if any did.
    _edition: int = field(default=0, repr=False)
    # While it runs: gives it an `_inside` at the first need. And what the unit loop knows of it.
    _host: Callable[["Unit"], Inside] | None = field(default=None, repr=False, compare=False)
    _pending: Any = field(default=None, repr=False, compare=False)
    _batch: tuple["Unit", ...] = field(default=(), repr=False)
    # What it has said of itself. The units of a batch have one list between them.
    _declarations: list[Declaration] = field(default_factory=list, repr=False)
    _inside: Inside | None = field(default=None, repr=False, compare=False)
    # Inside an inner step, that step's full name.
    _step: str | None = field(default=None, repr=False)

    @property
    def batch(self) -> tuple["Unit", ...]:
        """Under `batch_size`, a unit for each item of the list. Use their keys, not the first's."""
        return self._batch or (self,)

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every attempt, on any worker. An inner step has its own."""
        earlier = self._pending and not self._edition and self._pending.earlier
        own = (earlier and earlier.key) or key_for(self.job_id, self.stage, self.key, self._edition)
        return str(uuid.uuid5(uuid.UUID(own), self._step)) if self._step else own

    def _opened(self) -> Inside:
        if not self._host:
            raise UsageError(
                "A unit can save, have steps and tell of its progress only while it runs. Under "
                "batch_size=, only current_unit() itself can tell of progress."
            )
        return self._inside or self._host(self)

    def save(self, state: Any) -> None:
        """Store how far this unit has come. Once this returns, `state` survives any crash.

        If the worker is shutting down or the job is being paused, the unit ends here, and goes on
        from `saved` in a later run.

        Args:
            state: anything that an output may be. It comes back with its types.
        """
        self._opened().save(self, state)

    @property
    def saved(self) -> Any:
        """A copy of what this unit saved last, in any attempt. None at first."""
        return self._opened().saved(self)

    @property
    def stopping(self) -> bool:
        """Whether a deploy, a pause or a cancel is waiting for this unit. It should save soon."""
        return self._opened().is_stopping()

    def progress(self, done: float, total: float) -> None:
        """Tell progress bars how far this unit has come. It is cheap, and writes nothing itself.

        Args:
            done: in any measure, such as frames.
            total: in the same measure.
        """
        total = checked_amount("progress(total=)", total)
        self._opened().progress(min(checked_amount("progress(done=)", done), total), total)

    def step(
        self, name: str, fn: Callable[..., Out], *args: Any, **options: Unpack[InnerOptions]
    ) -> Out:
        """Call `fn(*args)`, store its output, and return the stored copy.

        A later attempt of this unit gets that copy, and does not call `fn`. An exception reaches
        the unit as it is. Inside the call, `current_unit()` has the step's own `idempotency_key`.

        Args:
            name: unique in this unit, and the same on every attempt.
            fn: a plain function.
            *args: for `fn`. Keywords are options, so give `fn` its own with `partial`.
            **options: `idempotent`, `max_attempts`, `returns` and `verify`, as for a stage.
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
        """As `step`, in an `async def` unit. Several may run at once, as under `asyncio.gather`.

        Args:
            name: unique in this unit, and the same on every attempt.
            fn: an `async` function. A plain one is called on the event loop.
            *args: for `fn`.
            **options: as for `step`.
        """
        return await self._opened().astep(self, name, fn, args, options)

    def spent(self, *, usd: float) -> None:
        """Add to what this attempt has cost. It counts in place of the stage's `Cost(usd=)`.

        It is stored with the unit's checkpoint or failure, so SIGKILL in mid-unit loses it.

        Args:
            usd: dollars, not negative.
        """
        self._declarations.append(checked_amount("spent(usd=)", usd))

    def decided(self, decision: str, *, inputs: Any, step: str | None = None) -> None:
        """Put a decision into the audit trail. It is stored as `spent` is.

        Args:
            decision: what was decided.
            inputs: what it rests on. Only the SHA-256 of their JSON is kept, with keys sorted and
                no spaces.
            step: a name for this point in the work. By default the stage's.
        """
        step = self.stage if step is None else step
        _require_text("A decision", decision=decision, step=step)
        try:
            data = Codec().encode(inputs)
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
        """Put the use of a data source's records into the audit trail. Stored as `spent` is.

        Args:
            source: its name or URL. Credentials are masked.
            mode: "read" or "write".
            ids: those of the records, or [] for none.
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


running: ContextVar[Unit] = ContextVar("lazaretto_unit")


def current_unit() -> Unit:
    """The unit whose function is running."""
    try:
        return running.get()
    except LookupError:
        raise UsageError(
            "current_unit() works only inside a function given to job.map or job.step. To use "
            "it on a thread of your own, call it first and pass the unit along."
        ) from None
