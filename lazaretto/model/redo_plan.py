"""What a redo is to run again, and what it must know of the jobs before it."""

from typing import Any

from lazaretto.model.events import Value


class RedoPlan(Value):
    """Stored with a redo's first record. Units are given by their stages and then their keys."""

    # The units that the operator has named, or else the whole stage. With neither, the skipped.
    keys: dict[str, list[str]] = {}
    stage: str | None = None
    # The stages whose children have units to run, if none is named.
    children: list[str] = []
    # See `Checkpoint.incomplete`. They count as skipped, also where a redo has only copied them.
    incomplete: dict[str, list[str]] = {}
    # For a child whose arguments come from redone work: every stage runs again, with its old keys.
    again: bool = False
    # What idempotency keys are made from: the id of the job that was no redo, and its records
    # that restarted a stage or patched a unit.
    first_job: str
    restarts: dict[str, int] = {}
    patches: dict[str, dict[str, int]] = {}
    # Stages in which something was not idempotent, and units that may have had such an effect.
    once: list[str] = []
    unsure: dict[str, list[str]] = {}
    # Where keys are positions, the marks of the items with which units were first poisoned.
    poisoned: dict[str, dict[str, str]] = {}
    # For stages in which units had begun: the digest of `key=`, which a checkpoint may not have.
    keyed: dict[str, str] = {}
    # Stages before the chosen units whose failure the job's code has met, and is to meet again.
    raised: list[str] = []
    # How many units of each stage the original had passed.
    reached: dict[str, int] = {}

    @property
    def is_by_name(self) -> bool:
        return bool(self.keys or self.stage)

    def to_complete(self, stage: str) -> list[str]:
        """Return the keys of the stage's incomplete units, if this redo runs them."""
        return [] if self.is_by_name else self.incomplete.get(stage, [])


class OldChild(Value):
    """A child job that has worked for a unit of a delegation, in the original or before it."""

    unit: int
    id: str
    # That of its arguments.
    digest: str
    # In `Spawned.copies`: its result, as JSON data.
    output: Any = None
