"""The time and the money that each stage of one job has taken, without reading its whole log."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta

from lazaretto.model import events as ev
from lazaretto.model.records import Record
from lazaretto.storage.log.writer import Log

# A longer stretch of records is passed by a snapshot.
_LONGEST_READ = 128
# The job's first start is looked for in this many records.
_FIRST_RECORDS = 8


def stage_seconds(log: Log, now: datetime) -> dict[str | None, float]:
    """From the end of the stage before to a stage's own, so waits and crashes are in it.

    Under None is the time since the last finished stage.
    """
    state = log.state
    ends = {name: stage.last for name, stage in state.stages.items() if stage.sealed}
    ended_at = {}
    for record in _records(log, sorted({*ends.values()})):
        at = record.at
        # Steps that share a record ended one after another, before it was written.
        for part in reversed(record.event.parts if isinstance(record.event, ev.Checkpoint) else []):
            if part.sealed and ends.get(part.stage) == record.seq:
                ended_at[part.stage] = at
            at -= timedelta(milliseconds=part.ms)
    began = _started_at(log)
    seconds: dict[str | None, float] = {}
    for name in sorted(ended_at.keys(), key=lambda name: (ends[name], ended_at[name])):
        seconds[name] = max(0, (ended_at[name] - began).total_seconds())
        began = ended_at[name]
    return seconds | {None: max(0, (now - began).total_seconds())}


def _started_at(log: Log) -> datetime:
    """When a worker first took the job. A fork has checkpoints before that."""
    for seq in range(1, min(log.state.seq, _FIRST_RECORDS) + 1):
        if isinstance((record := log.reader.read(seq)).event, ev.Claimed | ev.Checkpoint):
            break
    return record.at


def stage_usd(log: Log) -> dict[str | None, float]:
    """Failed attempts count too. Under None is what no stage with a checkpoint has spent."""
    state = log.state
    usd = defaultdict[str | None, float](float)
    if not state.usd:
        return usd
    ends = {stage.last: name for name, stage in state.stages.items() if stage.sealed}
    start = 1
    before = 0.0
    for end in sorted({*ends, state.seq}):
        stage = ends.get(end) or (state.ending.stage if state.ending else state.current_stage)
        if end - start > _LONGEST_READ:
            start = end
            usd[stage] += (by_then := log.reader.state_at(end - 1)[0].usd) - before
            before = by_then
        for record in log.reader.scan(state, start, end):
            for name, amount in _spendings(record.event):
                usd[name or stage] += amount
                before += amount
        start = end + 1
    return usd


def _spendings(event: ev.Event) -> Iterator[tuple[str | None, float]]:
    for each in ev.spendings(event):
        yield getattr(getattr(each, "place", None) or each, "stage", None), each.usd


def _records(log: Log, seqs: list[int]) -> Iterator[Record]:
    """Those that lie close together are fetched together."""
    first = 0
    for index, seq in enumerate(seqs):
        if index + 1 == len(seqs) or seqs[index + 1] > seq + 2:
            yield from log.reader.scan(log.state, seqs[first], seq)
            first = index + 1
