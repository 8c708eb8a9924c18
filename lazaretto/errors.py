"""The exceptions that Lazaretto raises, and those that a job raises to control it.

A job raises `Poison`, `RetryLater` or `Fail`. The errors that Lazaretto raises are subclasses of
`LazarettoError`.
"""

from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

# Raised by a job's code, to tell Lazaretto something.


class Poison(Exception):
    """Raise this in a unit that can never succeed, to make it a poison unit with no more attempts.

    The stage's `on_poison` option decides what happens next. By default the job is parked.

    Example:
        ```python
        if not row["email"]:
            raise Poison("the row has no email address")
        ```
    """


class Fail(Exception):
    """Raise this in a job or a unit to end the whole job as `failed`.

    The job is neither retried nor parked, and `.get()` on its result raises `Fail`.

    Example:
        ```python
        if account.is_closed:
            raise Fail("the account was closed")
        ```
    """


class RetryLater(Exception):
    """Raise this in a unit to run it again later, without using an attempt.

    Use it when the fault is not the unit's own, as with a rate limit or an outage. A long wait
    frees the worker. A unit whose waits would add up to more than `retry_for` becomes a poison
    unit. A single wait that is longer than that parks the job at once.

    Args:
        why: The reason, which operators see. A number or a `timedelta` here is taken as `after`.
        after: How long to wait: seconds, a `timedelta`, or the text of a `Retry-After` header. By
            default the wait doubles each time. If the stage has a `Limit`, giving `after` pauses
            every job that uses that limit.
        alone: Postpone only this unit, and do not pause its limits.

    Example:
        ```python
        if reply.status_code == 429:
            raise RetryLater("rate limited", after=reply.headers["Retry-After"])
        ```
    """

    def __init__(
        self,
        why: str | float | timedelta = "",
        *,
        after: float | str | timedelta | None = None,
        alone: bool = False,
    ) -> None:
        if isinstance(why, int | float | timedelta):  # RetryLater(60) can only mean one thing
            after = why
            why = ""
        super().__init__(why)
        self.after = None if after is None else _seconds(after)
        self.alone = alone


def _seconds(wait: float | str | timedelta) -> float:
    if isinstance(wait, str) and "," in wait:  # a header may name a date: "Wed, 21 Oct 2026 ..."
        wait = max(timedelta(0), parsedate_to_datetime(wait).astimezone(UTC) - datetime.now(UTC))
    return wait.total_seconds() if isinstance(wait, timedelta) else float(wait)


# Raised by Lazaretto. Each message is one line that names the thing, the fault and the way out.


class LazarettoError(Exception):
    """The base class of the errors that Lazaretto raises."""


class ConfigError(LazarettoError):
    """A setting is missing or invalid, or an extra is not installed."""


class UsageError(LazarettoError):
    """The code uses Lazaretto wrongly, for example by giving two stages the same name.

    It is not retried. In the job function it parks the job, and in a unit it makes a poison unit.
    Deploy a fix, then retry the job.
    """


class WrongForStage(UsageError):
    """Internal: a unit has done what none in its stage may. That parks the job at once."""


class NoKeyForBatch(WrongForStage):
    """Internal: a batch has asked for one idempotency key."""


class LookBeforeRetry(RetryLater):
    """Internal: the run has to end, since only the user's database knows what it has committed."""


class UnknownEncoding(UsageError):
    """Internal: a text file is not Unicode. The message shows `line`, which may hold a secret."""

    def __init__(self, message: str, line: str = "") -> None:
        super().__init__(message)
        self.line = line


class Unavailable(LazarettoError):
    """The store, Redis or the broker cannot be reached right now.

    Workers wait until it is back. Other callers can try again.
    """


class Misconfigured(ConfigError, Unavailable):
    """The store cannot be used as it is set up, for example because it rejects the credentials.

    A worker does not start with this error. A job that is already running waits for the fix.
    """


class UnknownJob(LazarettoError):
    """No job has this id, the job has been deleted, or an id prefix matches several jobs."""


class Refused(LazarettoError):
    """The action is not allowed in the job's current state. Nothing was changed."""


class UnitFailed(LazarettoError):
    """A stage could not finish, because of a poison unit or a failed child job.

    A stage raises it in the job function when it has `on_poison="raise"`, or when a child job has
    failed or was cancelled. It is raised again on every resume. If the job does not catch it, the
    job ends as `failed`.

    A job that runs without a worker, by a plain call or `.apply()`, raises it to the caller where a
    worker would park the job.

    Example:
        ```python
        try:
            job.step("charge", charge, order, on_poison="raise")
        except UnitFailed:
            job.step("release", release_stock, order)
        ```
    """


class ChildFailed(LazarettoError):
    """Internal: a child job failed or was cancelled. The parent job sees `UnitFailed`."""


class Rejected(LazarettoError):
    """A value cannot be stored, or does not fit its type. It is not retried."""


class Unverified(LazarettoError):
    """An output did not pass `verify=`. This uses an attempt, as the next output may be better.

    Attributes:
        output: The output that did not pass, as JSON data.
    """

    def __init__(self, message: str, output: object = None) -> None:
        super().__init__(message)
        self.output = output


class Unreadable(LazarettoError):
    """An input in S3 cannot be read, for example because it is archived. It is not retried."""


class TimedOut(BaseException):
    """Raised in a unit that exceeds its `unit_timeout`, on a pool that has no process to kill.

    It is not an `Exception`, so that neither the unit nor `transient=` catches it by accident.
    """


class HandedOver(BaseException):
    """Stops a unit that has just stored its progress, because its job or worker is stopping.

    The unit continues in a later run, and uses no attempt. Do not catch it.
    """


class OutcomeUnknown(BaseException):
    """Stops a unit at an inner step with `idempotent=False` that may already have run.

    An operator then decides whether to run the step again. Do not catch it.
    """


class SourceChanged(LazarettoError):
    """The input has changed since the last checkpoint, so resuming could miss or repeat items.

    The job is parked with the cause `source_changed`. Raise it from your own `Source.read` when the
    cursor no longer fits the input.
    """


class NewerFormat(LazarettoError):
    """A newer release of Lazaretto wrote to this job's log. Upgrade to work on the job."""


class CorruptLog(LazarettoError):
    """A record in a job's log is missing or damaged, so no record from there on can be trusted.

    Attributes:
        seq: The number of the record.
        fault: What is wrong with it.
    """

    def __init__(self, seq: int, fault: str) -> None:
        super().__init__(seq, fault)
        self.seq = seq
        self.fault = fault

    def __str__(self) -> str:
        return f"Record {self.seq} of the log {self.fault}."
