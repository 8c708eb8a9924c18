"""Every exception that Lazaretto raises or reacts to, grouped by who acts on it."""

from datetime import timedelta

# Raised by a job's code, to tell Lazaretto something.


class Poison(Exception):
    """This unit is poisoned at once: another attempt would not help."""


class Fail(Exception):
    """End the job as `failed`, as an exception ends a plain task."""


class RetryLater(Exception):
    """Not this unit's fault: try it again later, using no attempt.

    A long wait frees the worker. A unit that has been put off for longer than `retry_for` is
    poisoned.

    Args:
        why: the reason, for whoever looks at the job.
        after: the wait, in seconds or as a timedelta. Seconds may be text, as in a `Retry-After`
            header. By default it doubles each time. Under a `Limit`, a wait that is given here
            pauses all who use that limit.
        alone: only this unit is to wait, and not the others under its limits.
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
        if isinstance(after, timedelta):
            after = after.total_seconds()
        self.after = None if after is None else float(after)
        self.alone = alone


# Raised by Lazaretto. Each message is one line that names the thing, the fault and the way out.


class LazarettoError(Exception):
    """The base of all errors that Lazaretto raises."""


class ConfigError(LazarettoError):
    """A setting is missing or wrong. Fix it and start again."""


class UsageError(LazarettoError):
    """The code uses Lazaretto wrongly. In a job this parks at once: deploy a fix, then retry."""


class Unavailable(LazarettoError):
    """The store, Redis or the broker cannot be used now. Workers wait; others may try again."""


class Misconfigured(ConfigError, Unavailable):
    """The store answers, but refuses us. Fatal at start-up; a running job waits for the fix."""


class UnknownJob(LazarettoError):
    """No job has this id."""


class Refused(LazarettoError):
    """The job's state does not allow this action. Nothing was changed."""


class UnitFailed(LazarettoError):
    """A unit was poisoned under `on_poison="raise"` or in a job run eagerly, or a child failed."""


class ChildFailed(LazarettoError):
    """A delegated job failed or was cancelled. Its parent's code meets this as `UnitFailed`."""


class Rejected(LazarettoError):
    """A value cannot be stored, or does not fit its type. Its place is parked at once."""


class Unverified(LazarettoError):
    """`verify=` turned an output down. Another attempt may give a better one."""

    def __init__(self, message: str, output: object = None) -> None:
        super().__init__(message)
        self.output = output


class Unreadable(LazarettoError):
    """S3 will not give an input, however often it is asked. Its place is poisoned at once."""


class TimedOut(BaseException):
    """A unit has passed its `unit_timeout`, on a pool that has no process to kill.

    Not an `Exception`, so that neither the unit nor `transient=` can catch it by accident.
    """


class HandedOver(BaseException):
    """Ends a unit just after it has stored its progress, because its run has been asked to stop."""


class OutcomeUnknown(BaseException):
    """Ends a unit that has come to an inner step which must not run twice, and may have run."""


class SourceChanged(LazarettoError):
    """A source no longer matches its checkpoint, so going on could pass over or repeat items."""


class NewerFormat(LazarettoError):
    """A later release wrote to this job's log. Only such a release may work on it."""


class CorruptLog(LazarettoError):
    """A record is missing or damaged, so neither it nor any later one can be trusted."""

    def __init__(self, seq: int, fault: str) -> None:
        super().__init__(seq, fault)
        self.seq = seq
        self.fault = fault

    def __str__(self) -> str:
        return f"Record {self.seq} of the log {self.fault}."
