"""Writing records again that the store has lost, as in a failover to a replica that was behind."""

import logging
import time
from collections import deque
from itertools import takewhile
from typing import Literal, NamedTuple

from lazaretto.model import records
from lazaretto.storage.backends.base import Earlier, create_after
from lazaretto.storage.log import segments
from lazaretto.storage.log.reader import GONE, LogReader
from lazaretto.storage.naming import first_markers

_MOST_BYTES = 8 * 2**20
_FEW = 8
_TRIES = 3

logger = logging.getLogger("lazaretto")


class _Write(NamedTuple):
    """A record, the hash of the one before it, and the objects that it needs, by their keys."""

    seq: int
    data: bytes
    prev: str
    objects: dict[str, bytes]

    @property
    def size(self) -> int:
        return len(self.data) + sum(map(len, self.objects.values()))


class OwnWrites:
    """Makes one `Log`'s writes, each only after the record before it, and remembers the latest.

    Attributes:
        has_mended: whether it has ever had to write a record again.
        seen_at: when the log was last read or written, on the monotonic clock.
    """

    def __init__(self, reader: LogReader) -> None:
        self.has_mended = False
        self._reader = reader
        self._writes = deque[_Write]()
        self._bytes = 0
        self.seen_at = time.monotonic()
        # The values that have been stored since the last record. Units add to it from any thread.
        self._values: dict[str, bytes] = {}
        reader.values.written = self._values

    def create(self, seq: int, data: bytes, prev: str) -> Literal["written", "taken", "lost"]:
        """Write a record, unless its slot is taken or the store has lost what it rests on for good.

        With no `prev` it rests on nothing.
        """
        write = _Write(seq, data, prev, self._values.copy())
        for _ in range(_TRIES):
            # The client may have retried a write whose reply was lost, so the occupant can be ours.
            if self._create(write) or (occupant := self._reader.fetch(seq)) == data:
                self._remember(write)
                return "written"
            if occupant is not None or self._reader.is_deleted():
                return "taken"
            # The store may go back once more while we mend it.
            if self.mend():
                self._create_all(write.objects)
        return "lost"

    def remember_first(self, data: bytes) -> None:
        """Take on the job's first record, which another has written, and its markers."""
        self._remember(_Write(1, data, "", first_markers(self._reader.job_id)))

    def _remember(self, write: _Write) -> None:
        for key in write.objects:
            self._values.pop(key, None)
        self.seen_at = time.monotonic()
        self._writes.append(write)
        self._bytes += write.size
        while self._bytes > _MOST_BYTES and len(self._writes) > 1:
            self._bytes -= self._writes.popleft().size

    def forget(self) -> None:
        """Start anew, for a log that is being read again."""
        self._writes.clear()
        self._bytes = 0
        self.seen_at = time.monotonic()

    @property
    def are_few(self) -> bool:
        """Whether they are too few to be worth a listing at the end of a run."""
        return len(self._writes) <= _FEW

    def mend(self) -> bool:
        """Write again what is missing. False if the store cannot have all that we remember."""
        if not self._writes:
            return True
        reader = self._reader
        stored = {*takewhile(lambda seq: seq >= self._writes[0].seq, reader.loose_seqs())}
        missing = [write for write in self._writes if write.seq not in stored]
        # After the listing, since a segment is written before its slots are freed.
        packed = reader.last_block() * segments.RECORDS if missing else 0
        missing = [write for write in missing if write.seq > packed]
        if GONE in stored or not all(map(self._write_again, missing)):
            return False
        if missing:
            self.has_mended = True
            logger.warning(
                "The store had lost %d records of job %s, which have been written again.",
                len(missing),
                reader.job_id,
            )
        return True

    def _write_again(self, write: _Write) -> bool:
        if write.prev and not self._reader.holds(write.seq - 1, write.prev):
            return False
        self._create_all(write.objects)
        return self._create(write) or self._reader.loose(write.seq) == write.data

    def _create_all(self, objects: dict[str, bytes]) -> None:
        for key, data in objects.items():
            self._reader.store.create(key, data)

    def _create(self, write: _Write) -> bool:
        reader = self._reader
        slot = reader.slot(write.seq)
        if not write.prev:
            return reader.store.create(slot, write.data)
        head = records.head(write.prev)
        earlier = Earlier(reader.slot(write.seq - 1), head, [*write.objects], self.seen_at)
        return create_after(reader.store, slot, write.data, earlier)
