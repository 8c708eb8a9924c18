"""Defines the options of jobs and stages: their types for editors, their checks, and `Limit`."""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypedDict, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationError,
)

from lazaretto.errors import UsageError
from lazaretto.model.events import OnPoison, Parent, Policy
from lazaretto.model.limits import checked_concurrent, checked_name, per_second
from lazaretto.settings import seconds_in


@dataclass(frozen=True)
class Limit:
    """A rate or concurrency limit, shared by all jobs and workers that use its name.

    Pass it to a job or a stage as `limit=`. Each call of the stage's function then waits until the
    limit allows it. The wait uses no attempt, and does not count towards `unit_timeout`.
    `lazaretto limits set` changes a limit while jobs are running.

    Attributes:
        name: Identifies the limit. Name what it protects, such as `"openai"`.
        rate: How many calls may start per second, minute or hour: `"40/s"`, `"90000/min"` or
            `"5/h"`.
        concurrent: How many calls may run at once.
        weight: `weight(item)` returns how much a unit counts towards `rate`, such as its number of
            tokens. By default each call counts as 1.

    Raises:
        UsageError: Neither `rate` nor `concurrent` is given, or a value is invalid.

    Example:
        ```python
        API = Limit("geocoder", rate="40/s", concurrent=16)
        job.map("geocode", geocode, addresses, concurrency=16, limit=API)
        ```
    """

    name: str
    rate: str | None = None
    _: KW_ONLY
    concurrent: int | None = None
    weight: Callable[[Any], float] | None = None

    def __post_init__(self) -> None:
        checked_name(self.name)
        subject = f'The limit "{self.name}"'
        if self.rate is None and self.concurrent is None:
            raise UsageError(f'{subject} limits nothing. Give it rate="40/s", or concurrent=8.')
        if self.rate is not None:
            per_second(self.rate)
        if self.concurrent is not None:
            checked_concurrent(self.concurrent)
        if self.weight is not None and not (callable(self.weight) and self.rate):
            raise UsageError(
                f"{subject} has a wrong weight=. It must be a function of the item, and needs a "
                'rate to count towards, as in rate="90000/min", weight=count_tokens.'
            )


ExceptionTypes = type[BaseException] | Sequence[type[BaseException]]


@dataclass(frozen=True, kw_only=True)
class Cost:
    """An amount of work, in time or money, for the options `cost` and `checkpoint_after`.

    As `cost=`, it says what one unit costs, and so what a crash would waste. As
    `checkpoint_after=`, it says how much unsaved work triggers a checkpoint under
    `checkpoint="auto"`.

    Attributes:
        ms: Time in milliseconds. A unit's real time is measured anyway, so `cost=` needs this only
            to count more than that.
        usd: Money in US dollars. As `cost=`, it also counts towards the job's `max_cost_usd`,
            unless the unit reports its real cost with `current_unit().spent()`.
        human: For `cost=` only. The unit takes a person's time, so it always gets its own
            checkpoint.

    Example:
        ```python
        # One checkpoint for every five units, at the default of $0.01.
        job.map("ask", ask, rows, checkpoint="auto", cost=Cost(usd=0.002))
        ```
    """

    ms: float | None = None
    usd: float | None = None
    human: bool = False

    def __post_init__(self) -> None:
        for name, amount in {"ms": self.ms, "usd": self.usd}.items():
            if amount is not None:
                object.__setattr__(self, name, checked_amount(f"Cost({name}=)", amount))


@dataclass(frozen=True)
class Governance:
    """Identifies the agent and the rules that a job runs under, for its audit trail.

    Pass it to `@lz.job` as `governance=`. It is stored with every checkpoint, and `lazaretto audit`
    shows it. `lazaretto gc` keeps such jobs unless it is given `--governed`. Lazaretto only records
    the values, and enforces no policy.

    Attributes:
        agent_id: The name of the agent.
        agent_version: The version of the agent.
        policy_version: The version of the policy that it follows.
        rule_set_version: The version of the rules that it applies.

    Raises:
        UsageError: A field is empty, or is not printable text.

    Example:
        ```python
        @lz.job(governance=Governance("refund-agent", "3", "policy-7", "rules-2"))
        def refund(job: Job, order_id: int) -> None: ...
        ```
    """

    agent_id: str
    agent_version: str
    policy_version: str
    rule_set_version: str

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, str) or not value.strip() or not value.isprintable():
                raise UsageError(f"Governance is incomplete: {name} must be text, not {value!r}.")


LARGEST_PILOT = 100_000


def checked_pilot(units: object) -> int | None:
    if units is None or (type(units) is int and 1 <= units <= LARGEST_PILOT):
        return units
    raise UsageError(f"A pilot must have from 1 to {LARGEST_PILOT:,} units, not {units!r}.")


def checked_amount(subject: str, amount: object) -> float:
    if isinstance(amount, int | float | Decimal) and math.isfinite(amount) and amount >= 0:
        return float(amount)
    raise UsageError(f"{subject} must be a number that is not negative, not {amount!r}.")


class SharedOptions(TypedDict, total=False):
    """For editors: what a job and a stage both take. `Lazaretto.job` describes each."""

    max_attempts: int
    on_poison: OnPoison
    max_poisoned: int | str
    transient: ExceptionTypes
    retry_for: float | timedelta
    unit_timeout: float | timedelta | None
    unit_memory: int | str | None
    escalate_to: str | None
    checkpoint: Literal["each", "auto"]
    checkpoint_after: Cost
    cost: Cost
    limit: Limit | Sequence[Limit] | None
    idempotent: bool


class StepOptions(SharedOptions, total=False):
    """For editors: the options of `Job.step`."""

    returns: Any
    verify: Callable[[Any], object]
    migrate: Callable[[Any], object]


class InnerOptions(TypedDict, total=False):
    """For editors: the options of `Unit.step`."""

    idempotent: bool
    max_attempts: int
    returns: Any
    verify: Callable[[Any], object]


class MapOptions(StepOptions, total=False):
    """For editors: the options of `Job.map`."""

    concurrency: int
    shards: int
    pilot: int | None
    reuse: str | None
    reuse_by: Callable[[Any], object] | None
    reuse_for: float | timedelta | str | None


def _seconds(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else value


def _age(value: Any) -> Any:
    return seconds_in(value) if isinstance(value, str) else value


def _several(value: Any) -> Any:
    return (value,) if isinstance(value, type | str | Limit) else value or ()


def _distinct(limits: tuple[Limit, ...]) -> tuple[Limit, ...]:
    if len({limit.name for limit in limits}) < len(limits):
        raise ValueError(
            "two limits have the same name. One Limit can take both rate= and concurrent="
        )
    return limits


def _not_empty(database: Any) -> Any:
    if not (database or database is None or database is False):
        raise ValueError("it is empty")
    return database


def _an_amount(cost: Cost) -> Cost:
    if cost.human:
        raise ValueError("human=True is only for cost=. Give ms= or usd=")
    return cost


Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]
Share = Annotated[str, Field(pattern=r"^\d+(\.\d+)?%$")]


class Options(BaseModel):
    """The base of the option models. `checked` turns a validation error into a `UsageError`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def checked(cls, subject: str, given: Mapping[str, Any]) -> Self:
        try:
            return cls(**given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            if problem["type"] == "extra_forbidden":
                raise UsageError(
                    f"{subject} has no option {name}=. Keywords are options: to pass one to the "
                    f"function, use functools.partial(fn, {name}=...)."
                ) from None
            why = problem["msg"].removeprefix("Value error, ")
            raise UsageError(f"{subject} has a wrong {name}=: {why}.") from None


class Shared(Options):
    """The options that a job sets as defaults, and that a stage can override."""

    max_attempts: int = Field(default=3, ge=1, strict=True)
    on_poison: OnPoison = "park"
    max_poisoned: Annotated[int, Field(ge=0, strict=True)] | Share = 10
    transient: Annotated[tuple[type[BaseException], ...], BeforeValidator(_several)] = ()
    retry_for: Seconds = 3600
    unit_timeout: Seconds | None = None
    unit_memory: Annotated[ByteSize, Field(gt=0)] | None = None
    escalate_to: str | None = Field(default=None, min_length=1)
    checkpoint: Literal["each", "auto"] = "each"
    checkpoint_after: Annotated[InstanceOf[Cost], AfterValidator(_an_amount)] = Cost()
    cost: InstanceOf[Cost] = Cost()
    limit: Annotated[
        tuple[InstanceOf[Limit], ...], BeforeValidator(_several), AfterValidator(_distinct)
    ] = ()
    idempotent: bool = Field(default=True, strict=True)

    @property
    def shares_checkpoints(self) -> bool:
        return self.checkpoint == "auto" and self.idempotent and not self.cost.human

    @property
    def saves_in_bulk(self) -> bool:
        """Return whether a unit's outcome may wait for others, to share a write to the log."""
        return self.shares_checkpoints

    def policy(self, backoff_seconds: float, units: int = 0, used: int = 0) -> Policy:
        """Build the stored policy. A share is of `units`, less what other shards have `used`."""
        given = self.max_poisoned
        most = given if isinstance(given, int) else int(Decimal(given[:-1]) * units / 100)
        return Policy(
            on_poison=self.on_poison,
            max_poisoned=max(0, most - used),
            max_attempts=self.max_attempts,
            backoff_seconds=backoff_seconds,
            retry_for=self.retry_for,
            escalate_to=self.escalate_to,
        )


class JobOptions(Shared):
    """The checked options of `@lz.job`."""

    exclusive: bool | Callable[..., object] = False
    on_conflict: Literal["wait", "skip"] = "wait"
    version: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    redact: Callable[[str], str] | Annotated[tuple[str, ...], BeforeValidator(_several)] = ()
    governance: InstanceOf[Governance] | None = None
    max_cost_usd: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    @property
    def needs_own_log(self) -> bool:
        """Return whether the job has an option that would do nothing in an inline child."""
        limits = self.unit_timeout, self.unit_memory, self.escalate_to, self.max_cost_usd
        return any((*limits, self.exclusive, self.redact))

    def for_child(self, parent: Parent) -> Self:
        """Return these options with the overrides from the stage that started the job."""
        caps = filter(None, (self.max_cost_usd, parent.max_cost_usd))
        changes = {
            "checkpoint": "auto" if parent.short else self.checkpoint,
            "idempotent": self.idempotent and not parent.once,
            "max_cost_usd": min(caps, default=None),
        }
        return self.model_copy(update=changes)

    def for_stage(self, name: str, given: Mapping[str, Any], kind: type["S"]) -> "S":
        inherited = {field: getattr(self, field) for field in Shared.model_fields}
        if not given.get("idempotent", True):  # only its own transient= may repeat such a unit
            inherited["transient"] = ()
        options = kind.checked(f'Stage "{name}"', inherited | dict(given))
        if not options.idempotent and (options.batch_size or 1) > 1:
            raise UsageError(
                f'Stage "{name}" is not idempotent, so it cannot have batch_size=: to find a bad '
                "item, the others would have to run again. Use shards= or concurrency= instead."
            )
        if options.transaction and not options.idempotent:
            raise UsageError(
                f'Stage "{name}" cannot have both transaction= and idempotent=False: a unit that '
                "is rolled back has to run again. Its changes to the database happen once anyway, "
                "so give it idempotent=True, and move any other effect to a stage of its own."
            )
        if options.transaction and options.reuse:
            raise UsageError(
                f'Stage "{name}" cannot have both transaction= and reuse=: a unit that is reused '
                "would not change the database. Reuse in one stage, and write in the next."
            )
        return options


class StageOptions(Shared):
    """The checked options of one stage, with the job's filled in."""

    key: Callable[[Any], object] | None = None
    batch_size: int | None = Field(default=None, ge=1, le=100_000, strict=True)
    returns: Any = None
    verify: Callable[[Any], object] | None = None
    migrate: Callable[[Any], object] | None = None
    setup: Callable[[], Any] | None = None
    concurrency: int = Field(default=1, ge=1, le=1000, strict=True)
    shards: int = Field(default=1, ge=1, le=256, strict=True)
    pilot: int | None = Field(default=None, ge=1, le=LARGEST_PILOT, strict=True)
    reuse: str | None = Field(default=None, min_length=1, max_length=500, strict=True)
    reuse_by: Callable[[Any], object] | None = None
    reuse_for: Annotated[Seconds, BeforeValidator(_age)] | None = None
    # It is checked when its database is opened. An empty text must not pass for none.
    transaction: Annotated[Any, AfterValidator(_not_empty)] = None

    @property
    def saves_in_bulk(self) -> bool:
        return self.shares_checkpoints or bool(self.transaction)

    @property
    def runs_once(self) -> bool:
        """Return whether a finished unit must not run again, unless a person asks for that."""
        return bool(self.transaction) or not self.idempotent

    @property
    def most_in_transaction(self) -> int:
        """Return how many calls may share a transaction.

        Each has a savepoint or two, and more than 64 would slow down all of a PostgreSQL server.
        """
        is_shared = self.transaction and self.shares_checkpoints and self.at_once == 1
        return 30 if is_shared else 1

    @property
    def at_once(self) -> int:
        """Return how many units may be under way in one process."""
        return self.concurrency * (self.batch_size or 1)


class LoopOptions(StageOptions):
    """The checked options of `Job.loop`."""

    max_turns: int = Field(default=100, ge=1, strict=True)
    label: Callable[[Any], object] | None = None


class ReviewOptions(StageOptions):
    """The checked options of `Job.review` and `Job.wait_for`."""

    timeout: Seconds | None = None
    default: Any = None


class DelegateOptions(StageOptions):
    """The checked options of `Job.delegate` and `Job.delegate_map`."""

    steps: int | None = Field(default=None, ge=1, strict=True)
    uses_tools: bool = Field(default=False, strict=True)
    # `idempotent=False` is for the child's units to keep to. The hand-off itself is safe to repeat.
    _once: bool = False

    @property
    def route(self) -> Literal["inline", "short", "long"]:
        if self.steps is not None and self.steps <= (5 if self.uses_tools else 2):
            return "short" if self.uses_tools else "inline"
        return "long"


class InnerStepOptions(Options):
    """The checked options of `Unit.step`."""

    idempotent: bool = Field(default=True, strict=True)
    max_attempts: int | None = Field(default=None, ge=1, strict=True)
    returns: Any = None
    verify: Callable[[Any], object] | None = None


S = TypeVar("S", bound=StageOptions)

_NO_EQUIVALENT = {
    "bind": "the function gets the Job, and job.id is the task id",
    "pydantic": "a job always converts its arguments and result by their annotations",
    "autoretry_for": "every exception is retried up to max_attempts=, and transient= names "
    "those that use no attempt",
    "dont_autoretry_for": "raise Poison or Fail",
    "max_retries": "use max_attempts=, or idempotent=False for work that must not run twice",
    "retry_kwargs": "use max_attempts= and the retry_backoff_seconds setting",
    "default_retry_delay": "use the retry_backoff_seconds setting",
    "retry_backoff": "waits always double; the retry_backoff_seconds setting gives the first",
    "retry_backoff_max": "waits double up to 5 minutes; raise RetryLater(after=) for longer ones",
    "retry_jitter": "waits always have jitter",
}


def split_job_options(name: str, given: Mapping[str, Any]) -> tuple[JobOptions, dict[str, Any]]:
    """Split the options of `@lz.job` into Lazaretto's, checked, and those for `app.task`."""
    subject = f"Job {name}"
    for option, value in given.items():
        # With max_retries=0 a task runs once, and a job would not.
        if option in _NO_EQUIVALENT and (value or option == "max_retries"):
            raise UsageError(f"{subject} cannot take {option}=: {_NO_EQUIVALENT[option]}.")
        if option in StageOptions.model_fields.keys() - Shared.model_fields.keys():
            raise UsageError(f"{subject} cannot take {option}=: give it to a stage.")
        # Celery takes any keyword as an attribute, so a typo would be silently ignored.
        for meant in difflib.get_close_matches(option, JobOptions.model_fields, 1, 0.85):
            if meant != option:
                raise UsageError(f"{subject} has no option {option}=. Did you mean {meant}=?")
    if given.get("on_conflict") == "skip" and not given.get("exclusive"):
        raise UsageError(f"{subject} has on_conflict=, which needs exclusive=True.")
    ours = {option: given[option] for option in given.keys() & JobOptions.model_fields.keys()}
    rest = {option: value for option, value in given.items() if option not in ours}
    return JobOptions.checked(subject, ours), rest
