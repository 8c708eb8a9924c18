"""A failure as other tools are told of it."""

from typing import Any, Self

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import plain
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.model.summary import STATUS_OF_VERDICT, Derived, QuarantineEntry


class Crash(Exception):
    """Stands in for an exception where there was none, as when a process has died."""


class Incident(Derived):
    """All its text is masked. It is plain data, so that another process can report it."""

    job_id: str
    task: str
    stage: str | None
    unit: int | None
    cause: ev.Cause
    attempt: int
    fingerprint: str
    # What has happened to the job, such as 'is parked at stage "a", unit 2'; and why.
    what: str
    detail: str
    stack: str = ""
    seconds: float = 0
    # It needs a person. Other failures are attempts that may yet go well.
    is_error: bool
    # The headers that place the job in a trace.
    carrier: dict[str, str] = {}

    @classmethod
    def of(cls, state: JobState, failure: ev.Failure) -> Self:
        """`state` is the job's once the failure is in its log."""
        place = Masker().text(str(failure.place))
        attempt = state.failures_at(failure.place).attempts
        what = f"failed at {place}"
        if status := STATUS_OF_VERDICT.get(failure.verdict):
            attempts = "1 attempt" if attempt == 1 else f"{attempt} attempts"
            what = "is parked at" if status == "parked" else f"has {status}"
            what += f" {place}, after {attempts}"
        return cls(
            job_id=state.public_id,
            task=state.task,
            stage=failure.place.stage,
            unit=failure.place.unit,
            cause=failure.cause,
            attempt=attempt,
            fingerprint=failure.fingerprint,
            what=what,
            detail=failure.evidence.detail,
            stack=failure.evidence.stack,
            seconds=failure.evidence.seconds or 0,
            is_error=bool(status),
        )

    @classmethod
    def of_damage(cls, entry: QuarantineEntry) -> Self:
        """For a job that is parked because its log is damaged."""
        facts = entry.model_dump(include={*cls.model_fields})
        return cls(**facts, attempt=1, what=f"is parked at {entry.place}", is_error=True)

    @property
    def sentence(self) -> str:
        about = f"{self.cause}, fingerprint {self.fingerprint}"
        return plain(f"Job {self.job_id} {self.what} ({about}): {self.detail}")

    @property
    def fields(self) -> dict[str, Any]:
        """What to search by."""
        return self.model_dump(
            include={"job_id", "task", "stage", "unit", "cause", "attempt", "fingerprint"}
        )

    @property
    def tags(self) -> dict[str, Any]:
        """The fields that have a value, under names that are ours in another tool."""
        return {f"lazaretto.{n}": value for n, value in self.fields.items() if value is not None}

    def stand_in(self) -> Crash:
        return Crash(plain(self.detail))
