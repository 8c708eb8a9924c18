"""What a unit can know about itself."""

import json
import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field

from lazaretto.errors import UsageError
from lazaretto.tasks.options import checked_amount

_NAMESPACE = uuid.UUID("0f6f1f0e-5d0c-4b7e-9a55-6c617a617265")


@dataclass(slots=True)
class Unit:
    job_id: str
    stage: str
    number: int
    key: str
    attempt: int
    # The operator's record that made this a different piece of work, if any did.
    _edition: int = field(default=0, repr=False)
    _batch: tuple["Unit", ...] = field(default=(), repr=False)
    # What it has said of itself. The units of a batch have one list between them.
    _notes: list[float] = field(default_factory=list, repr=False)

    def spent(self, *, usd: float) -> None:
        """Add to what this attempt has cost. It counts in place of the stage's `Cost(usd=)`.

        It is stored with the unit's checkpoint or failure, so SIGKILL in mid-unit loses it.
        """
        self._notes.append(checked_amount("spent(usd=)", usd))

    @property
    def batch(self) -> tuple["Unit", ...]:
        """Under `batch_size`, a unit for each item of the list. Use their keys, not the first's."""
        return self._batch or (self,)

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every attempt of this unit, on any worker."""
        name = json.dumps([self.job_id, self.stage, self.key, self._edition])
        return str(uuid.uuid5(_NAMESPACE, name))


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
