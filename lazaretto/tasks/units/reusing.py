"""`reuse=` for one run of one map: looking its items up, and leaving its outputs for others."""

import time
from typing import Any

from lazaretto.errors import UsageError
from lazaretto.sources.entry import Entry
from lazaretto.sources.input_hash import Opaque, input_hash
from lazaretto.storage.reuse.index import Origin, ReuseIndex
from lazaretto.storage.reuse.shared_outputs import SharedOutputs
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run

_MOST_RECALLED = 1000


class Reusing:
    """Looks up and shares the outputs under one `reuse=` name, for an `EarlierWork`."""

    def __init__(self, run: Run, stage: str, options: StageOptions) -> None:
        assert options.reuse
        self._run = run
        self._stage = stage
        self._by = options.reuse_by
        self._shared = SharedOutputs(run.log.reader.store, options.reuse)
        self._index: ReuseIndex | None = None
        self._has_pointer = False
        self._recalled: dict[str, float] = {}

    def hash_of(self, entry: Entry[Any]) -> str | None:
        """None for an item that cannot be looked up, and is left to fail as a unit."""
        try:
            item = self._by(entry.item) if self._by else entry.item
        except Exception as error:
            entry.fault = f"reuse_by= raised {type(error).__name__}: {error}"
            return None
        try:
            return input_hash(item)
        except OSError:
            return None
        except Opaque as opaque:
            subject = "What reuse_by= returns" if self._by else "An item"
            raise UsageError(
                f'{subject} in stage "{self._stage}" is or holds {opaque}, so reuse= cannot tell '
                "whether it has changed. Give the stage a reuse_by= that returns plain data with "
                "all that the output depends on, as in lambda row: (row.id, row.text)."
            ) from None

    def find(self, hashed: str) -> tuple[Any, int, Origin] | None:
        """The output as JSON data, its size, and where it came from."""
        if not (index := self._index):
            self._index = index = self._shared.index(self._run.state.id, self._stage)
        found = index.find(hashed)
        if found and found[1] and (output := self._shared.output(found[1])):
            return output[0], output[1], index.origin(found[2])
        return None

    def will_run(self) -> None:
        """Before a unit whose output is to be shared."""
        if not self._has_pointer:
            self._shared.point_to(self._run.log, self._stage)
            self._has_pointer = True

    def recall(self, hashed: str, *, now: bool) -> None:
        """An operator has said that this input's output is wrong."""
        self._recalled[hashed] = time.time()
        if now or len(self._recalled) >= _MOST_RECALLED:
            self._write_recalled()

    def _write_recalled(self) -> None:
        self._shared.recall(self._run.state.public_id, self._recalled)
        self._recalled = {}

    def close(self) -> None:
        """The stage is being left, whether or not it is finished."""
        if self._index:
            self._index.close()
        self._write_recalled()
        stage = self._run.state.stages.get(self._stage)
        if stage and stage.sealed:
            self._shared.take_over(self._run.log, self._stage)
