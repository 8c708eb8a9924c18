"""What keeps a long log small and quick to read: snapshots, and packing into segments.

Nothing waits for either, and a death at any point of either loses nothing.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile

from lazaretto.model import records
from lazaretto.storage.log import segments
from lazaretto.storage.log.reader import LogReader

_FRESH = 8

logger = logging.getLogger("lazaretto")


class Packer:
    """Works for a log's owner, who hands it each record, so that it need not read them back."""

    def __init__(self, reader: LogReader, *, in_background: bool) -> None:
        self._history = reader
        self._in_background = in_background
        self._written: dict[int, bytes] = {}
        self._packed: int | None = None
        self._seen = -1
        self._last_full = 0
        self._busy: dict[str, threading.Thread] = {}

    def snapshot(self, seq: int, data: bytes) -> None:
        self._start(f"snapshot {seq}", partial(self._history.put_snapshot, seq, data))

    def remember(self, seq: int, data: bytes) -> None:
        self._written[seq] = data
        # Only blocks below this record: a listing must always find the last one. A block may
        # have ended between two runs, so a run that begins early in the next one looks too.
        below = segments.block_of(seq) - 1
        if below > self._seen and (self._seen >= 0 or seq % segments.RECORDS < _FRESH):
            written = self._written
            self._written = {seq: data}
            if below and self._history.store.packs:
                self._last_full = below
                self._start("packing", partial(self._pack, written))
        self._seen = below

    def _start(self, name: str, work: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                work()
            except Exception as error:
                logger.warning(
                    "Upkeep of the log of job %s (%s) is postponed. No progress is lost. %s",
                    self._history.job_id,
                    name,
                    error,
                )

        self._busy = {each: thread for each, thread in self._busy.items() if thread.is_alive()}
        if not self._in_background:
            work()
        elif name not in self._busy:  # or else the one under way sees to this work too
            self._busy[name] = threading.Thread(target=attempt, daemon=True)
            self._busy[name].start()

    def _pack(self, written: dict[int, bytes]) -> None:
        reader = self._history
        # The newest segment is gone over again, since its packer may have died while deleting.
        first = max(1, reader.last_block()) if self._packed is None else self._packed + 1
        # More blocks may be filled meanwhile.
        for number in takewhile(lambda each: each <= self._last_full, count(first)):
            seqs = segments.seqs_of(number)
            unknown = max((seq for seq in seqs if seq not in written), default=0)
            known = written | dict(reader.fetch_range(seqs[0], unknown))
            block = [known[seq] for seq in seqs]
            if reader.put_segment(number, block):
                # A stale owner's next slot holds the record that replaced it. Those all stay.
                freed = (s for s, d in zip(seqs, block, strict=True) if d and records.is_mid_run(d))
                reader.store.delete(*map(reader.slot, freed))
            self._packed = number
