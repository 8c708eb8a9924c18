"""What is known of a unit from earlier jobs, on its way from the feed to a checkpoint."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lazaretto.model import events as ev
from lazaretto.storage.log.values import Values
from lazaretto.storage.reuse.index import Origin


@dataclass(slots=True)
class Inherited:
    """What a redo has decided for one entry of a source.

    Attributes:
        key: its idempotency key, or None for the one that the first job would have given it.
        output: with `origin`, the JSON text of the output that it is to have without running.
        stays_skipped: it is left out, as it was before.
        is_named: the operator has said that its output is wrong.
        objection: why it may not run until a person says so.
    """

    key: str | None = None
    output: str = ""
    origin: Origin | None = None
    stays_skipped: bool = False
    is_named: bool = False
    objection: str = ""


@dataclass(slots=True)
class ReusedUnits:
    """Units that follow one another in the feed, and have their outputs without being run."""

    numbers: list[int] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    idempotency_keys: dict[str, str] = field(default_factory=dict)
    size: int = 0
    # The source's cursor after the last.
    cursor: Any = None

    @property
    def room(self) -> int:
        """About how many bytes of memory they take."""
        return self.size + 200 * len(self.numbers)


@dataclass(slots=True)
class Earlier:
    """Goes with a `Pending` of a stage that has `reuse=` or is part of a redo.

    Attributes:
        before: the reused units straight before it. They are passed when it is.
        is_reused: it is no unit of its own, and only carries those.
        input_hash: under which its output is to be shared.
        key: its idempotency key, where that is not the one that its own job gives it.
        stores_key: a later redo could not work that key out.
        objection: as in `Inherited`.
        usd, ms: what its call has cost.
    """

    before: ReusedUnits | None = None
    is_reused: bool = False
    input_hash: str | None = None
    key: str | None = None
    stores_key: bool = False
    objection: str = ""
    usd: float = 0
    ms: float = 0


class ReuseNotes:
    """What the next checkpoint of a `CheckpointBuffer` is to say about reuse."""

    def __init__(self, name: str | None) -> None:
        """`name` is the stage's `reuse=`."""
        self._name = name
        self._origins = Counter[Origin]()
        self._idempotency_keys: dict[str, str] = {}
        self._hashes: dict[str, str] = {}
        self._usd = 0.0
        self._ms = 0.0

    def add_reused(self, units: ReusedUnits) -> None:
        self._origins.update(units.origins)
        self._idempotency_keys |= units.idempotency_keys

    def add(self, key: str, earlier: Earlier, *, is_done: bool) -> None:
        if earlier.key and earlier.stores_key:
            self._idempotency_keys[key] = earlier.key
        if earlier.input_hash and is_done:
            self._hashes[key] = earlier.input_hash
            self._usd += earlier.usd
            self._ms += earlier.ms
            earlier.input_hash = None  # One that is early comes here again.

    def fields(self, values: Values) -> dict[str, Any]:
        """Of the checkpoint."""
        fields: dict[str, Any] = {}
        if origins := self._origins.items():
            jobs = Counter[str]()
            for origin, count in origins:
                jobs[origin.job] += count
            usd = sum(origin.usd * count for origin, count in origins)
            ms = sum(origin.ms * count for origin, count in origins)
            fields["reused"] = ev.Reused(jobs=jobs, usd=usd, ms=round(ms, 3))
        if self._idempotency_keys:
            fields["idempotency_keys"] = values.keep(self._idempotency_keys)
        if self._hashes and self._name:
            hashes = values.keep(self._hashes)
            ms = round(self._ms, 3)
            fields["inputs"] = ev.Inputs(name=self._name, hashes=hashes, usd=self._usd, ms=ms)
        return fields
