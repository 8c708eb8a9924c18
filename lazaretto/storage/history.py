"""Reading one job's records, snapshots and large values, trusting none of them unchecked."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog
from lazaretto.model import records
from lazaretto.model.events import Checkpoint, Stored
from lazaretto.model.records import Record
from lazaretto.model.state import JobState
from lazaretto.storage.naming import job_key, newest_first, number_of, short_hash
from lazaretto.storage.store import Store, all_names, overlapped

INLINE_BYTES = 32 * 1024
_FETCH_BACK = 64


class History:
    def __init__(self, store: Store, job_id: str) -> None:
        self.store, self.job_id = store, job_id
        self._home = f"logs/{job_key(job_id)}"

    def slot(self, seq: int) -> str:
        return f"{self._home}/records/{newest_first(seq)}"

    def last_seq(self) -> int:
        """The last record's number, or 0 if there is no such job."""
        after = ""
        while names := self.store.names(f"{self._home}/records", after=after, limit=1):
            if seq := number_of(after := names[0]):
                return seq
        return 0

    def fetch(self, seq: int) -> bytes | None:
        return self.store.get(self.slot(seq))

    def read(self, seq: int) -> Record:
        return records.decode(seq, self.fetch(seq))

    def fetch_range(self, first: int, last: int) -> Iterator[tuple[int, bytes | None]]:
        span = range(first, last + 1)
        return zip(span, overlapped(self.store, self.fetch, span), strict=True)

    def scan(self, state: JobState, first: int, last: int) -> Iterator[Record]:
        """The records from `first` to `last` that count in `state`."""
        spans = []
        for low, high in state.voids:
            spans.append((first, min(low, last)))
            first = max(first, high)
        for span in [*spans, (first, last)]:
            for seq, data in self.fetch_range(*span):
                yield records.decode(seq, data)

    def skim(self, first: int, last: int) -> list[int]:
        """The numbers from `first` to `last`, less the insides of runs of plain checkpoints."""
        found = []
        while last >= first:
            found.append(last)
            step = 1
            with suppress(CorruptLog):
                if isinstance(event := self.read(last).event, Checkpoint):
                    step = max(1, min(event.streak, last - first))
            last -= step
        return found[::-1]

    def told_key(self, news: str) -> str:
        """Where it is noted that people were told of `news`, whatever Redis forgets."""
        return f"{self._home}/told/{short_hash(news)}"

    def copy_to(self, other: Store) -> None:
        for folder in (f"{self._home}/{name}" for name in ("records", "snapshots", "values")):
            keys = [f"{folder}/{name}" for name in all_names(self.store, folder)]
            for key, data in zip(keys, overlapped(self.store, self.store.get, keys), strict=True):
                other.create(key, data or b"")

    def state_at(self, seq: int) -> tuple[JobState, int]:
        """The state after record `seq`, and the snapshot that the next record may point to."""
        ends: list[int] = []
        start, state = seq, None
        # A snapshot only saves reads. If one is lost, the one before it serves.
        while state is None:
            ends.append(start)
            start = self.read(start).snapshot if start else 0
            state = self._snapshot(start)
        for end in reversed(ends):
            for record, digest in reversed(list(self._back(end, state.seq))):
                if record.prev != state.hash:
                    raise CorruptLog(record.follows or 1, "is not the one that the next follows")
                state.apply(record, digest)
        return state, start

    def _back(self, seq: int, stop: int) -> Iterator[tuple[Record, str]]:
        """Backwards, because only a later record can say that earlier ones are void."""
        fetched: dict[int, bytes | None] = {}
        while seq > stop:
            if seq not in fetched:
                fetched = dict(self.fetch_range(max(stop + 1, seq - _FETCH_BACK), seq))
            record = records.decode(seq, fetched[seq])
            yield record, records.digest(fetched[seq] or b"")
            seq = record.follows

    def _snapshot(self, seq: int) -> JobState | None:
        if seq == 0:
            return JobState(id=self.job_id)
        fields = records.unseal(self.store.get(f"{self._home}/snapshots/{seq}") or b"")
        try:
            state = JobState.model_validate(fields)
        except ValidationError:
            return None
        return state if (state.id, state.seq) == (self.job_id, seq) else None

    def save_snapshot(self, state: JobState) -> None:
        data = records.seal(state.model_dump(exclude_defaults=True))
        self.store.create(f"{self._home}/snapshots/{state.seq}", data)

    def keep(self, value: Any) -> Stored:
        """Make a JSON value fit for a record. A large one is durable when this returns."""
        data = to_json(value)
        if len(data) <= INLINE_BYTES:
            return Stored(value=value)
        name = hashlib.sha256(data).hexdigest()
        key = f"{self._home}/values/{name}"
        if not self.store.create(key, data) and self.store.get(key) != data:
            # The unit is being run again because this very object was damaged.
            self.store.delete(key)
            self.store.create(key, data)
        return Stored(blob=name)

    def value(self, stored: Stored, seq: int) -> Any:
        """The inverse of `keep`, for a value that record `seq` holds."""
        if stored.blob is None:
            return stored.value
        data = self.store.get(f"{self._home}/values/{stored.blob}")
        if data is None or hashlib.sha256(data).hexdigest() != stored.blob:
            raise CorruptLog(seq, "points to a value that is missing or damaged")
        return from_json(data)
