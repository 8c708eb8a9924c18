"""What is known of a unit from earlier jobs, on its way from the feed to a checkpoint."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazaretto.model import events as ev
from lazaretto.storage.log.values import Values
from lazaretto.storage.log.writer import Log


class Origin(NamedTuple):
    """The job that paid for an output, and about what it paid."""

    job: str
    usd: float
    ms: float


@dataclass(slots=True)
class ReusedUnits:
    """Units that follow one another in the feed, and have their outputs without being run."""

    numbers: list[int] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    idempotency_keys: dict[str, str] = field(default_factory=dict)
    # See `Checkpoint.ran`.
    ran: list[str] = field(default_factory=list)
    # By their indexes, those that wait for the output of an equal unit which is under way.
    equals: dict[int, "Earlier"] = field(default_factory=dict)
    size: int = 0
    # The source's cursor after the last.
    cursor: Any = None

    @property
    def room(self) -> int:
        """About how many bytes of memory they take."""
        return self.size + 200 * len(self.numbers)

    @property
    def lack_outputs(self) -> bool:
        """Whether one of their equals has been left out. Ask once all before them are settled."""
        return any(equal.output is None for equal in self.equals.values())

    def take_outputs_of_equals(self, log: Log) -> None:
        for index, equal in self.equals.items():
            assert equal.output
            self.outputs[index] = log.reader.values.read(equal.output, log.state.seq)
            self.origins[index] = Origin(log.state.public_id, equal.usd, equal.ms)
            self.size += equal.size


@dataclass(slots=True)
class Earlier:
    """Goes with a `Pending` under `reuse=` or in a redo, or one that a later redo must know of.

    Attributes:
        before: the reused units straight before it. They are passed when it is.
        is_reused: it is no unit of its own, and only carries those.
        input_hash: under which its output is to be shared.
        key: its idempotency key, where that is not the one that its own job gives it.
        stores_key: a later redo could not work that key out.
        objection: why it may not run until a person says so.
        doubt: why it may not ask for its idempotency key until a person says so.
        is_incomplete: see `Checkpoint.incomplete`.
        is_settled: it has an outcome. If that is an `output`, equal items can take it.
        usd, ms: what its call has cost.
    """

    before: ReusedUnits | None = None
    is_reused: bool = False
    input_hash: str | None = None
    key: str | None = None
    stores_key: bool = False
    objection: str = ""
    doubt: str = ""
    is_incomplete: bool = False
    is_settled: bool = False
    output: ev.Stored | None = None
    size: int = 0
    usd: float = 0
    ms: float = 0


class ReuseNotes:
    """What the next checkpoint of a `CheckpointBuffer` is to say about reuse."""

    def __init__(self, name: str | None) -> None:
        """`name` is the stage's `reuse=`."""
        self._name = name
        self._origins = Counter[Origin]()
        self._idempotency_keys: dict[str, str] = {}
        self._ran: list[str] = []
        self._incomplete: list[str] = []
        self._hashes: dict[str, str] = {}
        self._usd = 0.0
        self._ms = 0.0

    def add_reused(self, units: ReusedUnits) -> None:
        self._origins.update(units.origins)
        self._idempotency_keys |= units.idempotency_keys
        self._ran += units.ran

    def add(self, key: str, earlier: Earlier, output: Any, size: int) -> None:
        is_listed = type(output) is ev.Settled
        is_done = not is_listed or output.outcome == "done"
        earlier.is_settled = True
        if earlier.key and is_done:
            self._ran.append(key)
        if earlier.is_incomplete and is_done:
            self._incomplete.append(key)
        if earlier.key and earlier.stores_key:
            self._idempotency_keys[key] = earlier.key
        if earlier.input_hash and is_done:
            earlier.output = output if is_listed else ev.Stored(value=output)
            earlier.size = output.size or size if is_listed else size
            self._hashes[key] = earlier.input_hash
            self._usd += earlier.usd
            self._ms += earlier.ms
            earlier.input_hash = None  # One that is early comes here again.

    def fields(self, values: Values) -> dict[str, Any]:
        """Of the checkpoint."""
        fields: dict[str, Any] = {"incomplete": self._incomplete}
        if origins := self._origins.items():
            jobs = Counter[str]()
            for origin, count in origins:
                jobs[origin.job] += count
            usd = sum(origin.usd * count for origin, count in origins)
            ms = sum(origin.ms * count for origin, count in origins)
            fields["reused"] = ev.Reused(jobs=jobs, usd=usd, ms=round(ms, 3))
        if self._idempotency_keys:
            fields["idempotency_keys"] = values.keep(self._idempotency_keys)
        if self._ran:
            fields["ran"] = values.keep(self._ran)
        if self._hashes and self._name:
            hashes = values.keep(self._hashes)
            ms = round(self._ms, 3)
            fields["inputs"] = ev.Inputs(name=self._name, hashes=hashes, usd=self._usd, ms=ms)
        return fields
