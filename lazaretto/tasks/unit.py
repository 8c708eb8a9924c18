"""What a unit can know about itself."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from lazaretto.errors import Rejected, UsageError
from lazaretto.evidence.masking import Masker, storable
from lazaretto.model.events import Access, Audit, Decision
from lazaretto.tasks.options import Governance, checked_amount
from lazaretto.values.codec import Codec

# What a unit has said of itself: dollars spent, a decision or an access.
Declaration = float | Decision | Access

_NAMESPACE = uuid.UUID("0f6f1f0e-5d0c-4b7e-9a55-6c617a617265")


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
    _batch: tuple["Unit", ...] = field(default=(), repr=False)
    # What it has said of itself. The units of a batch have one list between them.
    _declarations: list[Declaration] = field(default_factory=list, repr=False)

    @property
    def batch(self) -> tuple["Unit", ...]:
        """Under `batch_size`, a unit for each item of the list. Use their keys, not the first's."""
        return self._batch or (self,)

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same on every attempt of this unit, on any worker."""
        name = json.dumps([self.job_id, self.stage, self.key, self._edition])
        return str(uuid.uuid5(_NAMESPACE, name))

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
