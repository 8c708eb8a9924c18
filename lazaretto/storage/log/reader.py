"""Reading one job's records and snapshots, trusting none of them unchecked."""

import uuid
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from lazaretto.errors import CorruptLog
from lazaretto.model import records
from lazaretto.model.events import Checkpoint, spendings
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.model.totals import Totals
from lazaretto.storage.backends.base import Store, all_names, at_once, overlapped
from lazaretto.storage.log import segments
from lazaretto.storage.log.values import Values
from lazaretto.storage.naming import job_key, newest_first, number_of

_FETCH_BACK = 64
_MOST_KEPT = 80
# In counting a log's totals again: the records in which its first start is looked for, and the
# longest stretch that is read when a snapshot can stand in for it.
_FIRST_RECORDS = 8
_LONGEST_COUNTED = 128
_LARGEST_KEPT = 64 * 2**10
# The slot of a deleted job's tombstone. It is the highest, so the listing for the last finds it.
GONE = 10**12 - 1
Block = Sequence[bytes | None]


class LogReader:
    """A record is loose, in a slot of its own, or packed in a segment, or for a while both.

    Packing frees slots, into which a writer that is behind the times may then stray. So a segment
    outranks a slot, and since it was written before the slot was freed, it is looked for last.
    """

    def __init__(self, store: Store, job_id: str) -> None:
        self.store = store
        self.job_id = job_id
        self._home = f"logs/{job_key(job_id)}"
        self.values = Values(store, f"{self._home}/values")
        self._unpacked: tuple[int, Block] = 0, ()
        # The first record and the last few small ones, which a run would otherwise read again.
        self._kept: dict[int, bytes] = {}
        # Totals that took a reading of the whole log, by the hash of its last record.
        self._counted: dict[str, Totals] = {}

    def slot(self, seq: int) -> str:
        return f"{self._home}/records/{newest_first(seq)}"

    def last_seq(self) -> int:
        """The last record's number, or 0 if there is no such job."""
        return self._highest("records")

    def is_deleted(self) -> bool:
        return self.loose(GONE) is not None

    def last_block(self) -> int:
        return self._highest("segments")

    def _highest(self, folder: str) -> int:
        after = ""
        while names := self.store.names(f"{self._home}/{folder}", after=after, limit=1):
            if number := number_of(after := names[0]):
                return number
        return 0

    def loose(self, seq: int) -> bytes | None:
        return self.store.get(self.slot(seq))

    def loose_seqs(self) -> Iterator[int]:
        """List the numbers of the slots that are in use, highest first."""
        return filter(None, map(number_of, all_names(self.store, f"{self._home}/records")))

    def holds(self, seq: int, digest: str) -> bool:
        """Ask the store whether it has that very record, or the tombstone that has replaced it."""
        head = records.head(digest)
        found = (read(seq) or b"" for read in (self.loose, self.packed))
        return any(data.startswith(head) for data in found) or self.is_deleted()

    def loose_records(self) -> Iterator[tuple[int, bytes | None]]:
        """These include every one that changed the job's owner."""
        seqs = [*self.loose_seqs()]
        return zip(seqs, overlapped(self.store, self.loose, seqs), strict=True)

    def packed(self, seq: int) -> bytes | None:
        number = segments.block_of(seq)
        block = self._in_hand(number) or self._unpack(number, self._segment(number))
        return block[(seq - 1) % segments.RECORDS] if block else None

    def keep(self, seq: int, data: bytes | None) -> None:
        """For a record that is known to be in the log."""
        if data and (seq == 1 or len(data) <= _LARGEST_KEPT):
            self._kept[seq] = data
        if seq - _MOST_KEPT > 1:
            self._kept.pop(seq - _MOST_KEPT, None)

    def forget(self) -> None:
        """Have every record read from the store again."""
        self._kept = {}
        self._unpacked = 0, ()

    def fetch(self, seq: int) -> bytes | None:
        if seq in self._kept:
            return self._kept[seq]
        if self._in_hand(segments.block_of(seq)):
            return self.packed(seq)
        data = self.loose(seq)
        # Nobody strays with a checkpoint, and the first slot is never freed.
        return data if data and (seq == 1 or records.is_mid_run(data)) else self.packed(seq) or data

    def read(self, seq: int) -> Record:
        return records.decode(seq, self.fetch(seq))

    def fetch_range(
        self, first: int, last: int, *, urgent: bool = False
    ) -> Iterator[tuple[int, bytes | None]]:
        if first >= last or all(map(self._kept.__contains__, range(first, last + 1))):
            yield from ((seq, self.fetch(seq)) for seq in range(first, last + 1))
            return
        numbers = range(segments.block_of(first), segments.block_of(last) + 1)
        # A short stretch is most often the end of the log, which no segment holds.
        wanted = self._segment if last - first > _FETCH_BACK else lambda _: None
        for number, segment in zip(numbers, overlapped(self.store, wanted, numbers), strict=True):
            whole = segments.seqs_of(number)
            seqs = range(max(first, whole[0]), min(last, whole[-1]) + 1)
            if not (block := self._in_hand(number) or self._unpack(number, segment)):
                found = [*overlapped(self.store, self._kept_or_loose, seqs, urgent=urgent)]
                if not all(data and records.is_mid_run(data) for data in found):
                    block = self._unpack(number, self._segment(number))
            yield from zip(seqs, block[seqs[0] - whole[0] :] if block else found, strict=False)

    def _kept_or_loose(self, seq: int) -> bytes | None:
        return self._kept.get(seq) or self.loose(seq)

    def _segment_key(self, number: int) -> str:
        return f"{self._home}/segments/{newest_first(number)}"

    def _segment(self, number: int) -> bytes | None:
        return self.store.get(self._segment_key(number))

    def _in_hand(self, number: int) -> Block:
        held, block = self._unpacked
        return block if held == number else ()

    def _unpack(self, number: int, segment: bytes | None) -> Block:
        if block := segment and segments.unpack(segment):
            self._unpacked = number, block
        return block or ()

    def put_segment(self, number: int, block: Block) -> bool:
        """Whether the store now has an intact segment with just these records."""
        if self.store.create(self._segment_key(number), segments.pack(block)):
            return True
        return self._unpack(number, self._segment(number)) == block

    def scan(
        self, state: JobState, first: int, last: int, *, holding: Sequence[bytes] = ()
    ) -> Iterator[Record]:
        """The records from `first` to `last` that count in `state`.

        With `holding`, those whose JSON has none of these bytes are checked, but not parsed.
        """
        spans = []
        for low, high in state.voids:
            spans.append((first, min(low, last)))
            first = max(first, high)
        for span in [*spans, (first, last)]:
            for seq, data in self.fetch_range(*span):
                lacks = holding and data and not any(each in data for each in holding)
                if not (lacks and data and data == records.wrap(records.body_of(data))):
                    yield records.decode(seq, data)

    def totals(self, state: JobState, *, only_time_and_usd: bool = False) -> Totals:
        """Return what each stage has taken, up to `state`.

        As a rule the state has that. If it came from a snapshot of format 1, the log is read
        again: all of it or, with `only_time_and_usd`, little but the ends of its stages.
        """
        if state.totals.is_whole:
            return state.totals
        if known := self._counted.get(state.hash):
            return known
        totals = Totals()
        ends = {stage.last: name for name, stage in state.stages.items() if stage.sealed}
        first = 1
        spent = 0.0
        for last in sorted({min(_FIRST_RECORDS, state.seq), *ends, state.seq}):
            if only_time_and_usd and last - first > _LONGEST_COUNTED:
                unfinished = state.ending.stage if state.ending else state.current_stage
                by_then = self.state_at(last - 1)[0].usd if state.usd else 0
                totals.of(ends.get(last, unfinished)).usd += by_then - spent
                first, spent = last, by_then
            for record in self.scan(state, first, last):
                totals.apply(record, len(records.encode(record)))
                spent += sum(each.usd for each in spendings(record.event))
            first = last + 1
        if not only_time_and_usd:
            self._counted = {state.hash: totals}
        return totals

    def flat_records(
        self, after: int = 0, *, last: int | None = None, skim: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The records after one, for people. One that is damaged has the kind `unreadable`."""
        last = self.last_seq() if last is None else last
        if skim:
            found: Iterator[tuple[int, bytes | None]]
            found = ((seq, self.fetch(seq)) for seq in self.skim(after + 1, last))
        else:
            found = self.fetch_range(after + 1, last)
        for seq, data in found:
            try:
                yield from records.decode(seq, data).lines()
            except CorruptLog as damage:
                yield {"seq": seq, "kind": "unreadable", "at": None, "detail": str(damage)}

    def skim(self, first: int, last: int, most: int | None = None) -> list[int]:
        """The numbers from `first` to `last`, less the insides of runs of plain checkpoints.

        With `most`, only so many of the last.
        """
        found: list[int] = []
        while last >= first and len(found) != most:
            found.append(last)
            step = 1
            with suppress(CorruptLog):
                if isinstance(event := self.read(last).event, Checkpoint):
                    step = max(1, min(event.streak, last - first))
            last -= step
        return found[::-1]

    @property
    def told_folder(self) -> str:
        """Where it is noted which parkings people were told of, whatever Redis forgets."""
        return f"{self._home}/told"

    @property
    def sent_folder(self) -> str:
        return f"{self._home}/sent"

    def add_fork(self, fork_id: str) -> None:
        self.store.create(f"{self._home}/forks/{fork_id}", b"")

    def forks(self) -> list[str]:
        return [*all_names(self.store, f"{self._home}/forks")]

    def add_redo(self, redo_id: str) -> None:
        self.store.create(f"{self._home}/redos/{redo_id}", b"")

    def remove_redo(self, redo_id: str) -> None:
        self.store.delete(f"{self._home}/redos/{redo_id}")

    def redos(self) -> list[str]:
        return [*all_names(self.store, f"{self._home}/redos")]

    def add_deletion_notice(self, at: datetime) -> str:
        """Say that the job is about to be deleted. Returns the notice's key."""
        key = f"{self._home}/deleting/{at.timestamp():.0f}-{uuid.uuid4().hex}"
        self.store.create(key, b"")
        return key

    def deletion_notices(self) -> list[datetime]:
        names = all_names(self.store, f"{self._home}/deleting")
        return [datetime.fromtimestamp(int(name.partition("-")[0]), UTC) for name in names]

    def erase(self, keep: Container[str] = ()) -> None:
        """Delete every object of the job but for the keys in `keep`."""
        for name in (
            "values",
            "snapshots",
            "told",
            "sent",
            "forks",
            "redos",
            "deleting",
            "segments",
            "records",
        ):
            folder = f"{self._home}/{name}"
            keys = (f"{folder}/{each}" for each in all_names(self.store, folder))
            self.store.delete(*(key for key in keys if key not in keep))

    def copy_to(self, other: Store) -> None:
        for name in ("records", "segments", "snapshots", "values", "sent"):
            folder = f"{self._home}/{name}"
            keys = [f"{folder}/{name}" for name in all_names(self.store, folder)]
            for key, data in zip(keys, overlapped(self.store, self.store.get, keys), strict=True):
                if data is not None:
                    other.create(key, data)

    def state_at(self, seq: int, *, urgent: bool = False) -> tuple[JobState, int]:
        """The state after record `seq`, and the snapshot that the next record may point to.

        With `urgent` a job is waiting for it, so all that will be needed is asked for at once.
        """
        if seq == GONE:
            return JobState.tombstone(self.job_id, GONE), 0
        snapshots = self._read_ahead(seq) if urgent and seq > 1 else {}
        ends: list[int] = []
        start = seq
        state = None
        # A snapshot only saves reads. If one is lost, the one before it serves.
        while state is None:
            ends.append(start)
            start = self.read(start).snapshot if start > _FETCH_BACK else 0
            state = snapshots.get(start) or self._snapshot(start)
        for end in reversed(ends):
            for record, data in reversed(list(self._back(end, state.seq))):
                if record.prev != state.hash:
                    raise CorruptLog(
                        record.follows or 1, "does not match the next record's hash of it"
                    )
                state.apply(record, records.digest(data), len(data))
        return state, start

    def _read_ahead(self, last: int) -> dict[int, JobState | None]:
        """Keep the first record and those after the snapshot that `last` seems to point to."""
        start = 0
        if last > _FETCH_BACK:
            with suppress(CorruptLog):
                start = records.decode(last, self.loose(last)).snapshot
        first = max(start + 1, last - _FETCH_BACK)
        recent, snapshot, created = at_once(
            self.store,
            lambda: [*self.fetch_range(first, last, urgent=True)],
            lambda: self._snapshot(start),
            lambda: self._kept_or_loose(1) if first > 1 else None,
        )
        for seq, data in (*recent, (1, created)):
            self.keep(seq, data)
        return {start: snapshot}

    def _back(self, seq: int, stop: int) -> Iterator[tuple[Record, bytes]]:
        """Backwards, because only a later record can say that earlier ones are void."""
        fetched: dict[int, bytes | None] = {}
        while seq > stop:
            if seq not in fetched:
                fetched = dict(self.fetch_range(max(stop + 1, seq - _FETCH_BACK), seq))
            record = records.decode(seq, fetched[seq])
            if seq == 1:
                self.keep(1, fetched[1])
            yield record, fetched[seq] or b""
            seq = record.follows

    def _snapshot(self, seq: int) -> JobState | None:
        if seq == 0:
            return JobState(id=self.job_id)
        fields = records.checked_fields(self.store.get(f"{self._home}/snapshots/{seq}") or b"")
        try:
            state = JobState.model_validate(fields)
        except ValidationError:
            return None
        return state if (state.id, state.seq) == (self.job_id, seq) else None

    def put_snapshot(self, seq: int, data: bytes) -> None:
        self.store.create(f"{self._home}/snapshots/{seq}", data)


def snapshot_of(state: JobState) -> bytes:
    return records.with_checksum(state.model_dump(exclude_defaults=True))
