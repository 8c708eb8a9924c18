"""Writes a job's log. Creating the next record is the checkpoint, the lock and the fence.

`OwnWrites` writes records again that the store has lost, as in a failover to a replica that was
behind. `Packer` keeps a long log small and quick to read, with snapshots and segments. Nothing
waits for either of those, and a death at any point of them loses nothing.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import count, takewhile
from typing import Literal, NamedTuple, Self

from lazaretto import shared_clock
from lazaretto.errors import CorruptLog
from lazaretto.model import events as ev
from lazaretto.model import records
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.storage.backends.base import Preceding, Store, at_once, create_after, is_in_doubt
from lazaretto.storage.log import segments
from lazaretto.storage.log.reader import GONE, LogReader, snapshot_of
from lazaretto.storage.naming import first_markers

logger = logging.getLogger("lazaretto")

SNAPSHOT_EVERY = 64
_CATCH_UP = 16

Calls = Sequence[Callable[[], object]]


class Log:
    """One view of a job's log, for one thread at a time. Any process may have one.

    Attributes:
        state: the job as of the last record that this view has seen.
        reader: reads records and stored values.
        by: who is named as the writer of new records.
        version: that of the job's code, which new records carry.
        packer: packs the records that this view has written.
        write_seconds: how long the last write took.
        own_writes: the latest records of this view, which it writes again if the store loses them.
        has_new_id: whether the job's id has only just been made up.
        lost_up_to: the last record that this view had seen, if `state` has had to go back from it.
    """

    def __init__(self, store: Store, job_id: str, by: str, version: str | None = None) -> None:
        self.reader = LogReader(store, job_id)
        self.state = JobState(id=job_id)
        self.by = by
        self.version = version
        self._snapshot = 0
        self._claimed = 0
        self.packer = Packer(self.reader, in_background=False)
        self.write_seconds = 0.0
        self.own_writes = OwnWrites(self.reader)
        self.has_new_id = False
        self.lost_up_to = 0

    def load(self, *, is_new: bool = False) -> Self:
        """Read the log in order to write to it. If it is damaged, this parks the job.

        With `is_new` it probably has only its first record, and no other is looked for. If there
        is one, the next write finds its slot taken.
        """
        reader = self.reader
        while True:
            reader.forget()
            self.own_writes.forget()
            if is_new and (first := reader.loose(1)) and records.checked_fields(first):
                reader.keep(last := 1, first)
            else:
                last = reader.last_seq()
            is_new = False
            try:
                self.state, self._snapshot = reader.state_at(last, urgent=True)
            except CorruptLog as damage:
                # The store may have gone back in time while we were reading.
                if reader.last_seq() < last or not self._write(self._damaged(damage, last)):
                    continue
            # A shard means nothing without its parent's record, which would be lost too.
            if self.state.seq == 1 and not self.state.is_shard and (first := reader.fetch(1)):
                self.own_writes.remember_first(first)
            return self

    def view(self) -> Self:
        """Read the log and write nothing. Damage shows as it will once a worker has met it."""
        self.reader.forget()
        last = self.reader.last_seq()
        try:
            self.state, self._snapshot = self.reader.state_at(last)
        except CorruptLog as damage:
            record = self._damaged(damage, last)
            # Not now, or two looks at the same log would differ.
            at = self.state.updated_at or datetime.fromtimestamp(0, UTC)
            self.state.apply(record.model_copy(update={"at": at}), "")
        return self

    def catch_up(self, reload: Callable[[], object] | None = None) -> bool:
        """Read what others have added since. True if there was anything."""
        if (start := self.state.seq) == GONE:
            return False
        for _ in range(_CATCH_UP):
            # Only a record that follows one of another's run can have lost its slot to packing.
            is_anothers = self.state.phase == "running" and self.state.since != self._claimed
            fetch = self.reader.fetch if is_anothers else self.reader.loose
            data = fetch(self.state.seq + 1)
            if data is None:
                return self.state.seq != start
            try:
                record = records.decode(self.state.seq + 1, data)
            except CorruptLog:
                break
            if record.prev != self.state.hash or isinstance(record.event, ev.Damaged):
                break
            self._accept(record, data)
        (reload or self.load)()
        return True

    def append(self, event: ev.Event, *, at: datetime | None = None, then: Calls = ()) -> bool:
        """Add `event` straight after the state that we know. False if another was first.

        Once this returns True, the event survives any crash. The calls in `then` are made once it
        is written, in the round trip that checks the write. That may yet find the job deleted.
        """
        if self.state.deleted:
            return False
        # Spaced by the state's size, or a job of n stages would store n squared of them.
        stage = self.state.stages.get(self.state.stage or "")
        size = len(self.state.stages) + len(self.state.failed_places)
        size += (len(stage.early) + len(stage.children)) // 8 if stage else 0
        size += sum(len(saved.steps) for saved in self.state.inside.values()) // 8
        record = self._record((seq := self.state.seq) + 1, event, at)
        if seq - self._snapshot < max(SNAPSHOT_EVERY, size // 4):
            return self._write(record, then)
        snapshot = snapshot_of(self.state)
        # Stored afterwards, since only the write shows that the store still has this history.
        if is_written := self._write(record.model_copy(update={"snapshot": seq}), then):
            self.packer.snapshot(seq, snapshot)
        return is_written

    def recover_if_lost(self) -> bool:
        """After a pause, ask if the store has lost the last record. If so, mend it or go back."""
        state = self.state
        is_held = partial(self.reader.holds, state.seq, state.hash)
        if not (state.hash and is_in_doubt(self.own_writes.seen_at)) or is_held():
            return False
        if not (self.own_writes.mend() and is_held()):
            self.go_back()
        return True

    def go_back(self) -> None:
        """Read the log again, of which the store has lost records that this view had seen."""
        self.lost_up_to = self.state.seq
        self._claimed = 0
        self.load()

    def update(self, decide: Callable[[JobState], ev.Event | None]) -> ev.Event | None:
        """Append what `decide` returns, asking it again whenever another writer was first."""
        while not self.state.deleted:
            if not (event := decide(self.state)) or self.append(event):
                return event
            self.catch_up()
        return None

    def park_damaged(self, damage: CorruptLog) -> None:
        """Park the job for damage that lies behind its snapshot, where `load` does not look."""
        while (last := self.reader.last_seq()) != GONE:
            if self._write(self._damaged(damage, last)):
                return
        self.load()

    def created(self) -> ev.Created:
        event = self.reader.read(1).event
        assert isinstance(event, ev.Created)
        return event

    def spawned(self, stage: str) -> ev.Spawned:
        """Return the record that has started a stage's shards or children."""
        event = self.reader.read(self.state.stages[stage].spawned).event
        assert isinstance(event, ev.Spawned)
        return event

    def children(self, stage: str) -> list[str]:
        """Return the ids of a stage's shards or children, which the state may have dropped."""
        return self.spawned(stage).children if self.state.stages[stage].spawned else []

    def _damaged(self, damage: CorruptLog, last: int) -> Record:
        """Go back to the last intact state, and make the record that says so."""
        self.reader.forget()
        while True:
            try:
                self.state, self._snapshot = self.reader.state_at(damage.seq - 1)
            except CorruptLog as earlier:
                damage = earlier
            else:
                return self._record(last + 1, ev.Damaged(sound=self.state.seq, detail=str(damage)))

    def _record(self, seq: int, event: ev.Event, at: datetime | None = None) -> Record:
        return Record(
            seq=seq,
            at=at or shared_clock.now(),
            by=self.by,
            version=self.version,
            writer=os.urandom(6).hex(),
            prev=self.state.hash,
            snapshot=self._snapshot,
            event=event,
        )

    def _write(self, record: Record, then: Calls = ()) -> bool:
        data = records.encode(record)
        store = self.reader.store
        slot = self.reader.slot(record.seq)
        began = time.monotonic()
        is_damage = isinstance(record.event, ev.Damaged)
        outcome = self.own_writes.create(record.seq, data, "" if is_damage else record.prev)
        self.write_seconds = time.monotonic() - began
        ours = outcome == "written"
        running = self.state.phase == "running"
        owner = running and self.state.since == self._claimed
        # The slot may have been free only because the owner's checkpoint in it has been packed.
        exposed = ours and (is_damage or (running and not owner))
        if ours and record.seq == 1 and self.has_new_id and not is_in_doubt(began):
            at_once(store, *then)
        elif exposed or not (ours and owner):
            # Deleting a job frees all its slots but those that fence an owner.
            packed: Calls = [partial(self.reader.packed, record.seq)] if exposed else []
            also = then if ours else ()
            is_deleted, *found = at_once(store, self.reader.is_deleted, *packed, *also)
            is_stray = exposed and found[0] not in (None, data)
            if ours and (is_deleted or is_stray):
                store.delete(slot)
            if is_deleted:
                self.state = JobState.tombstone(self.state.id, GONE)
            elif outcome == "lost":
                self.go_back()
            if is_deleted or is_stray or not ours:
                return False
        self._accept(record, data)
        self.reader.keep(record.seq, data)
        if isinstance(record.event, ev.Claimed):
            self._claimed = record.seq
            self.lost_up_to = 0
        if self._claimed and not exposed:
            self.packer.remember(record.seq, data)
        return True

    def _accept(self, record: Record, data: bytes) -> None:
        self.state.apply(record, records.digest(data), len(data))
        self._snapshot = record.snapshot


_MOST_BYTES = 8 * 2**20
_FEW = 8
_TRIES = 3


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
        """Return whether the writes are too few to be worth a listing at the end of a run."""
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
        earlier = Preceding(reader.slot(write.seq - 1), head, [*write.objects], self.seen_at)
        return create_after(reader.store, slot, write.data, earlier)


_FRESH = 8


class Packer:
    """Writes a log's snapshots and segments.

    The log's owner hands it each record, so that it need not read them back.
    """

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
