"""Streams a stage's outputs from its checkpoints.

It refuses a `zip` that would pair them with the wrong items because some units were skipped.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from copy import copy, deepcopy
from itertools import count, repeat, zip_longest
from operator import length_hint
from types import FrameType
from typing import Any, Generic, TypeVar

from lazaretto.errors import CorruptLog, Rejected, UsageError
from lazaretto.model.events import Place
from lazaretto.model.records import untagged
from lazaretto.sources.base import Entry, Source
from lazaretto.storage.log.rows import rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.run import Run
from lazaretto.values.annotations import shape_of
from lazaretto.values.codec import Codec
from lazaretto.values.digest import digest

T = TypeVar("T")


class Outputs(Source[T]):
    """The outputs of a `job.map` stage, in the order of its items.

    You can iterate over it any number of times, take its `len`, or pass it as the items of another
    `job.map`, whose units then keep the same keys. Outputs are streamed from the store, so they
    need not fit in memory. There is no indexing: use `list(outputs)` for that.

    Skipped units are left out, and `items()` gives each output with its key. A `zip` that they
    would put out of step is refused.

    Example:
        ```python
        sizes = job.map("measure", measure, sources.files(folder), on_poison="skip")
        return {"sizes": dict(sizes.items()), "total": sum(sizes), "bad": sizes.skipped}
        ```
    """

    _makes_rows = True

    def __init__(
        self,
        run: Run,
        log: Log,
        stage: str,
        codec: Codec,
        migrate: Callable[[Any], object] | None,
        on_use: Callable[[], None] | None = None,
    ) -> None:
        # It is called at every use other than as the items of a map.
        self._on_use = on_use or _nothing
        self._run = run
        self._log = log
        self._stage = stage
        self._codec = codec
        self._migrate = migrate
        self._gaps_are_known = False

    def _unwatched(self) -> "Outputs[T]":
        unwatched = copy(self)
        unwatched._on_use = _nothing
        return unwatched

    def _content(self) -> list[str]:
        return [*map(digest, self.items())]

    def __len__(self) -> int:
        """The number of outputs. Skipped units do not count."""
        self._on_use()
        return self._log.state.stages[self._stage].done

    def __iter__(self) -> Iterator[T]:
        """Iterate over the outputs, in order."""
        outputs = super().__iter__()
        if may_zip(sys._getframe(1)):
            stage = self._log.state.stages[self._stage]
            skipped = set() if self._gaps_are_known else {*stage.skipped}
            return ZipCheck(outputs, self._stage, stage.done, skipped)
        return outputs

    def items(self) -> Iterator[tuple[str, T]]:
        """Iterate over `(key, output)` pairs, in order. A key is always a string."""
        return ((entry.key, entry.item) for entry in self.read(None))

    @property
    def skipped(self) -> list[str]:
        """The keys of the units that were skipped and so have no output, in order."""
        self._on_use()
        self._gaps_are_known = True
        skipped = self._log.state.stages[self._stage].skipped
        return sorted(skipped, key=skipped.__getitem__)

    @property
    def reference(self) -> str:
        """Names these outputs in the checkpoints of a stage that takes them as its items."""
        return f"outputs of {self._stage}"

    def total(self) -> int:
        """Return the number of outputs, as `len` does."""
        return len(self)

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        """Yield an `Entry` for each output after `cursor`. A later stage resumes with this."""
        self._on_use()
        try:
            for unit, key, data, outcome, at, _ in rows(self._log, self._stage, cursor or (0, 0)):
                if outcome == "done":
                    yield Entry(key, self._decode(data, unit), [at, unit])
        except CorruptLog as damage:
            # As an exception, the job's code might catch it and go on with half the outputs.
            self._run.found_damage(self._log, damage)

    def _only(self) -> T | None:
        """Return a step's output.

        If the step has just run, it is in memory and may not be stored yet.
        """
        fresh = self._run.checkpoints.latest
        if not (fresh and fresh.stage == self._stage and fresh.units and not fresh.units[0].blob):
            return next(iter(self), None)
        unit = fresh.units[0]
        return self._decode(unit.value, 1) if unit.outcome == "done" else None

    def _decode(self, data: Any, unit: int) -> Any:
        try:
            return self._codec.decode(data)
        except Rejected as error:
            misfit = (
                f'The stored output of stage "{self._stage}", unit {unit} is of another type. '
                f"It has the shape {shape_of(untagged(data))}, and the code now asks for "
                f"{self._codec.shape}: {error}."
            )
        try:
            if not self._migrate:
                raise Rejected(
                    f"{misfit} Give the stage migrate=, or put the type back, and retry."
                )
            try:
                return self._codec.decode(
                    self._codec.encode(self._migrate(deepcopy(untagged(data))))
                )
            except Rejected as error:
                raise Rejected(f"migrate= returned {error} {misfit}") from None
        except Exception as error:
            self._run.fail_at(Place(part="output", stage=self._stage), error)


def _nothing() -> None:
    return


def may_zip(caller: FrameType) -> bool:
    """Return whether the calling code names a zip.

    The search for one takes a pass over the heap, so only such code pays for it.
    """
    return not {"zip", "zip_longest"}.isdisjoint(caller.f_code.co_names)


class ZipCheck(Generic[T]):
    """Iterates over a stage's outputs, having looked at what it is being zipped with."""

    def __init__(self, outputs: Iterator[T], stage: str, size: int, skipped: set[str]) -> None:
        self._outputs = outputs
        self._stage = stage
        self._size = size
        self._skipped = skipped
        self._has_looked = not skipped

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if not self._has_looked:
            self._has_looked = True
            # Python tells an iterator nothing of its consumer. A zip holds its own in a tuple.
            for partners in (each for each in gc.get_referrers(self) if type(each) is tuple):
                is_zip = any(type(by) in (zip, zip_longest) for by in gc.get_referrers(partners))
                if is_zip and not self._keeps_step(partners):
                    raise UsageError(
                        f'Stage "{self._stage}" has skipped units, so zip would pair its outputs '
                        "with the wrong items. Its .items() gives each output with its unit's key."
                    )
        return next(self._outputs)

    def _keeps_step(self, partners: tuple[Any, ...]) -> bool:
        for place, each in enumerate(partners):
            if isinstance(each, ZipCheck):
                fits = each._size == self._size and each._skipped in (set(), self._skipped)
            else:
                # Those that come before this one have given their first item already.
                size = length_hint(each, -2) + (place < partners.index(self))
                fits = size == self._size or isinstance(each, count | repeat)
            if not fits:
                return False
        return True
