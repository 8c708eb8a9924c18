"""What a task's stages have cost, from its logs, and how often they would best be saved."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal

from lazaretto.errors import Refused
from lazaretto.model import events as ev
from lazaretto.model import records
from lazaretto.model.summary import Derived
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

WORKER_USD_PER_HOUR = 0.05
_S3_PUT_USD = 0.005 / 1000


class StageCost(Derived):
    """What one stage has cost, over all the jobs that were read.

    Attributes:
        stage: its name. Names such as `approve:1` and `approve:2` count together, as `approve:*`.
        units: how many units ran and were checkpointed.
        seconds: the sum of their running times.
        usd: what its attempts have spent, in US dollars.
        checkpoints: how many checkpoints it wrote.
        checkpoint_ms: the median time of one write.
        checkpoint_share: the share of the stage's time that went into those writes, from 0 to 1.
        bytes: how much it wrote, before packing and compression.
        failures: how many failures used an attempt.
        crashes: how often a process died in it, whether or not that used an attempt.
        failure_rate: the share of attempts that failed, from 0 to 1.
        best_checkpoint: the cheapest value for its `checkpoint=`.
        best_interval_ms: with `"auto"`, the cheapest time between two checkpoints.
        reused: how many units took their output from another job. They are not in `units`.
        usd_saved: what those had cost there.
        seconds_saved: how long they had taken there.
    """

    stage: str
    units: int
    seconds: float
    usd: float
    checkpoints: int
    checkpoint_ms: float
    checkpoint_share: float
    bytes: int
    failures: int
    crashes: int
    failure_rate: float
    best_checkpoint: Literal["each", "auto"]
    best_interval_ms: float | None
    reused: int = 0
    usd_saved: float = 0
    seconds_saved: float = 0


class TaskCost(Derived):
    """What a task's jobs have cost, as `lazaretto costs --json` prints it.

    Attributes:
        task: the task's full name.
        jobs: how many jobs were read.
        stages: the figures of each stage.
    """

    task: str
    jobs: int
    stages: list[StageCost]


@dataclass
class _Tally:
    """The running totals of one stage."""

    units: int = 0
    ms: float = 0
    usd: float = 0
    checkpoints: float = 0
    bytes: float = 0
    failures: int = 0
    crashes: int = 0
    once: bool = False
    reused: ev.Reused = field(default_factory=ev.Reused)
    writes: deque[float] = field(default_factory=lambda: deque(maxlen=10_000))


def costs(catalog: Catalog, task: str, limit: int, worker_usd_per_hour: float) -> TaskCost:
    """Of the last `limit` jobs. `task` may be the end of a dotted name."""
    names = set()
    logs = []
    for log in catalog.views(catalog.ids("jobs")):
        names.add(log.state.task)
        if f".{log.state.task}".endswith(f".{task}") and not log.state.is_shard:
            logs.append(log)
    logs = [log for log in logs if log.state.task == task] or logs
    if len({log.state.task for log in logs}) != 1:
        known = ", ".join(sorted(names - {""})[:20]) or "none"
        raise Refused(
            f"Name one task that has jobs in the store, not {task!r}. There are: {known}."
        )
    logs = sorted(logs, key=lambda log: str(log.state.created_at))[-limit:]
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for log in logs:
        shards = (i for stage in log.state.stages.values() if stage.sharded for i in stage.children)
        for each in (log, *catalog.views(shards)):
            _count(each, tallies)
    put = _S3_PUT_USD if catalog.store.url.startswith("s3:") else 0
    stages = [
        _priced(name, tally, worker_usd_per_hour / 3600, put) for name, tally in tallies.items()
    ]
    return TaskCost(task=logs[0].state.task, jobs=len(logs), stages=stages)


def _family(stage: str | None) -> str:
    """`approve:1` and `approve:2` are one stage of a plain loop."""
    name, colon, _ = (stage or "(outside any stage)").partition(":")
    return f"{name}:*" if colon else name


def _count(log: Log, tallies: dict[str, _Tally]) -> None:
    unplaced = 0
    sharded = {name for name, stage in log.state.stages.items() if stage.sharded}
    found = log.reader.scan(log.state, 1, log.state.seq)
    for record, event in ((each, event) for each in found for event in ev.within(each.event)):
        match event:
            case ev.Checkpoint():
                share = 1 / len(event.parts)
                size = len(records.encode(record))
                for part in event.parts:
                    tally = tallies[_family(part.stage)]
                    stored = [*part.units, *part.early, *filter(None, [part.span])]
                    tally.bytes += size * share + sum(each.size for each in stored)
                    tally.checkpoints += share
                    tally.crashes += unplaced
                    tally.writes.append(event.write_ms)
                    unplaced = 0
                    if not part.copied:
                        tally.units += sum(unit.outcome == "done" for unit in part.units)
                        tally.units += part.span.count if part.span else 0
                        tally.units -= part.reused.units
                        tally.ms += part.ms
                        tally.usd += part.usd
                    if part.reused.jobs and part.stage not in sharded:
                        tally.reused = tally.reused.plus(part.reused)
            case ev.Failure() if event.verdict == "raise" and event.place.stage in sharded:
                continue  # a copy of a shard's
            case ev.Failure():
                tally = tallies[_family(event.place.stage)]
                tally.failures += 1
                tally.usd += event.usd
                tally.crashes += event.cause not in ("exception", "rejected", "source_changed")
            case ev.Waiting(place=ev.Place(stage=stage)) | ev.Halved(place=ev.Place(stage=stage)):
                tallies[_family(stage)].usd += event.usd
            case ev.InnerProgress():
                tally = tallies[_family(event.place.stage)]
                tally.usd += event.usd
                tally.bytes += len(event.model_dump_json()) + event.data.size
            case ev.Ended() if event.usd:
                tallies[_family(event.stage)].usd += event.usd
            case ev.Requeued():
                unplaced += event.died
                if event.split:
                    tallies[_family(event.split.stage)].usd += event.usd
            case ev.Intent(once=True):
                tallies[_family(event.place.stage)].once = True


def _priced(name: str, tally: _Tally, worker_usd: float, put_usd: float) -> StageCost:
    seconds = tally.ms / 1000
    write = statistics.median(tally.writes or [0]) / 1000
    saving = write * tally.checkpoints
    interval = None
    if seconds and tally.units and not tally.once:
        # Young's interval: a crash loses half of one, and each costs a write. One more crash than
        # was seen is assumed, or a short clean history would say never to save.
        between_crashes = seconds / (tally.crashes + 1)
        per_second = worker_usd + tally.usd / seconds
        best = math.sqrt(2 * (write * worker_usd + put_usd) * between_crashes / per_second)
        interval = float(f"{best * 1000:.2g}") if best > 2 * seconds / tally.units else None
    return StageCost(
        stage=name,
        units=tally.units,
        seconds=round(seconds, 6),
        usd=round(tally.usd, 8),
        checkpoints=round(tally.checkpoints),
        checkpoint_ms=write * 1000,
        checkpoint_share=saving / (saving + seconds) if saving else 0,
        bytes=round(tally.bytes),
        failures=tally.failures,
        crashes=tally.crashes,
        failure_rate=tally.failures / max(1, tally.units + tally.failures),
        best_checkpoint="auto" if interval else "each",
        best_interval_ms=interval,
        reused=tally.reused.units,
        usd_saved=round(tally.reused.usd, 8),
        seconds_saved=round(tally.reused.ms / 1000, 6),
    )
