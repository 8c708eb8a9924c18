"""The time, the money and the writes that each stage of a job has taken.

`JobState.apply` adds each record to these totals, so they are in its snapshots, and no report has
to read a whole log for them.
"""

import statistics
from collections import Counter
from datetime import datetime, timedelta

from lazaretto.model import events as ev
from lazaretto.model.parts import Folded
from lazaretto.model.records import Record

# The name under which work is counted that belongs to no stage.
NO_STAGE = ""
_SUMMED = ("units", "ms", "usd", "usd_lost", "checkpoints", "bytes", "failures", "crashes")
_NO_CRASH = ("exception", "rejected", "source_changed")


class StageTotals(Folded):
    """What one stage has taken in one log. A restart of the stage takes nothing back.

    Attributes:
        seconds: the time from the end of the stage before it to its own end, with all waits and
            crashes. It is None until the stage has ended.
        units: how many units ran and were saved. Those that were copied or reused do not count.
        ms: the sum of their running times.
        usd: what its attempts have spent, failed ones included.
        usd_lost: the part of `usd` that went into calls which had no result.
        sharded: whether shards ran its units, which then count in the shards' own logs.
        usd_of_shards: what its shards had spent when it ended. It is not part of `usd`.
        checkpoints: how many records hold its checkpoints. One that is shared counts in part.
        bytes: the size of those, of its units' saves and of its large values.
        writes: how many checkpoints followed a write of so many milliseconds.
        failures: how many failures used an attempt.
        crashes: how often a process died in it, whether or not that used an attempt.
        once: whether it has started a unit that is not idempotent, or has had `transaction=`.
    """

    seconds: float | None = None
    units: int = 0
    ms: float = 0
    usd: float = 0
    usd_lost: float = 0
    sharded: bool = False
    usd_of_shards: float = 0
    checkpoints: float = 0
    bytes: int = 0
    writes: dict[float, int] = {}
    failures: int = 0
    crashes: int = 0
    once: bool = False

    @property
    def write_ms(self) -> float:
        """The median time of one write."""
        return statistics.median([*Counter(self.writes).elements()] or [0])

    def lose(self, usd: float) -> None:
        """Count what a call has spent that had no result."""
        self.usd += usd
        self.usd_lost += usd

    def add(self, other: "StageTotals") -> None:
        """Add the work of a shard, or of the same stage in another job."""
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.writes = dict(Counter(self.writes) + Counter(other.writes))
        self.once |= other.once


class Totals(Folded):
    """The totals of all stages of one log.

    Attributes:
        is_whole: false if they lack the first records, because a snapshot of format 1 has no
            totals. `LogReader.totals` then counts again.
        stages: the totals of each stage that has a checkpoint or has had a failure, by its name.
        stage_began_at: when the last stage ended or, before that, when the job first started.
        unplaced: what interrupted runs lost in no known stage. The next checkpoint's stage gets it.
    """

    is_whole: bool = False
    stages: dict[str, StageTotals] = {}
    stage_began_at: datetime | None = None
    unplaced: StageTotals | None = None

    def of(self, name: str | None) -> StageTotals:
        """Return the totals of a stage, to which the caller may add."""
        name = name or NO_STAGE
        return self.stages.get(name) or self.stages.setdefault(name, StageTotals())

    def apply(self, record: Record, size: int) -> None:
        """Count one more record, which is stored in `size` bytes."""
        match event := record.event:
            case ev.Checkpoint():
                self._count_record_of_checkpoints(event, record.at, size)
            case ev.Created():
                self.is_whole = True
            case ev.Claimed():
                self.stage_began_at = self.stage_began_at or record.at
            case ev.Spawned():
                self.of(event.stage).sharded = event.sharded
            case _:
                held = ev.within(event)
                for each in held:
                    self._count_event(each, size // len(held))

    def _count_record_of_checkpoints(self, event: ev.Checkpoint, at: datetime, size: int) -> None:
        parts = event.parts
        # Steps that share a record ended one after another, before it was written.
        later_ms = sum(part.ms for part in parts)
        settles = not all(part.is_only_mid_run for part in parts)
        for part in parts:
            stage = self.of(part.stage)
            for each in part.in_place:
                self._count_event(each, 0)
            if part.copied and stage.sharded:
                stage.usd_of_shards += part.usd
            else:
                stage.usd += part.usd
            if settles:
                stage.checkpoints += 1 / len(parts)
                stage.bytes += size // len(parts)
                stage.writes[event.write_ms] = stage.writes.get(event.write_ms, 0) + 1
                self._count_units(stage, part)
            later_ms -= part.ms
            if part.sealed:
                self._end_stage(stage, at - timedelta(milliseconds=later_ms))

    def _count_units(self, stage: StageTotals, part: ev.Checkpoint) -> None:
        done = 0
        for unit in part.units:
            done += unit.outcome == "done"
            stage.bytes += unit.size
        for unit in part.early:
            stage.bytes += unit.size
        if part.span:
            done += part.span.count
            stage.bytes += part.span.size
        if not part.copied:
            stage.units += done - part.reused.units
            stage.ms += part.ms
        if self.unplaced:
            stage.add(self.unplaced)
            self.unplaced = None

    def _end_stage(self, stage: StageTotals, at: datetime) -> None:
        began = self.stage_began_at or at
        self.stage_began_at = max(began, at)
        stage.seconds = (stage.seconds or 0) + (self.stage_began_at - began).total_seconds()

    def _count_event(self, event: object, size: int) -> None:
        match event:
            case ev.Intent(once=True):
                self.of(event.place.stage).once = True
            case ev.Commits():
                self.of(event.stage).once = True
            case ev.InnerProgress():
                stage = self.of(event.place.stage)
                stage.usd += event.usd
                stage.bytes += size + event.data.size
            case ev.Failure(verdict="raise") if self.of(event.place.stage).sharded:
                # It is a copy of a shard's failure, with what all the shards have spent.
                self.of(event.place.stage).usd_of_shards += event.usd
            case ev.Failure():
                stage = self.of(event.place.stage)
                stage.lose(event.usd)
                stage.failures += 1
                stage.crashes += event.cause not in _NO_CRASH
            case ev.Requeued() if event.died or event.usd:
                name = ev.stage_of(event)
                stage = self.of(name) if name else self._unplaced()
                stage.lose(event.usd)
                stage.crashes += event.died
            case ev.Spending() if event.usd:
                self.of(ev.stage_of(event)).lose(event.usd)

    def _unplaced(self) -> StageTotals:
        self.unplaced = self.unplaced or StageTotals()
        return self.unplaced
