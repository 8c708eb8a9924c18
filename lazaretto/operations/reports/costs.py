"""What a task's stages have cost, from its logs, and how often they would best be saved."""

import math
from collections import defaultdict
from typing import Literal

from lazaretto.errors import Refused
from lazaretto.model import events as ev
from lazaretto.model.summary import Derived
from lazaretto.model.totals import StageTotals
from lazaretto.storage.catalog import Catalog, shards_of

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


def costs(catalog: Catalog, task: str, limit: int, worker_usd_per_hour: float) -> TaskCost:
    """Return what each stage has cost in the last `limit` jobs of a task.

    `task` may be the end of a dotted name.
    """
    names = set()
    logs = []
    for log in catalog.views(catalog.job_ids()):
        names.add(log.state.task)
        if f".{log.state.task}".endswith(f".{task}") and log.state.is_listed:
            logs.append(log)
    logs = [log for log in logs if log.state.task == task] or logs
    if len({log.state.task for log in logs}) != 1:
        known = ", ".join(sorted(names - {""})[:20]) or "none"
        raise Refused(
            f"Name one task that has jobs in the store, not {task!r}. There are: {known}."
        )
    logs = sorted(logs, key=lambda log: str(log.state.created_at))[-limit:]
    totals = defaultdict[str, StageTotals](StageTotals)
    reused = defaultdict[str, ev.Reused](ev.Reused)
    for log in (each for job in logs for each in (job, *shards_of(job))):
        for name, found in log.reader.totals(log.state).stages.items():
            totals[_family(name)].add(found)
        for name, stage in log.state.stages.items():
            if not stage.sharded:
                reused[_family(name)] = reused[_family(name)].plus(stage.reused)
    put = _S3_PUT_USD if catalog.store.url.startswith("s3:") else 0
    stages = [
        _priced(name, found, reused[name], worker_usd_per_hour / 3600, put)
        for name, found in totals.items()
    ]
    return TaskCost(task=logs[0].state.task, jobs=len(logs), stages=stages)


def _family(stage: str) -> str:
    """Return the name that a stage counts under: `approve:*` for `approve:1` and `approve:2`."""
    name, colon, _ = (stage or "(outside any stage)").partition(":")
    return f"{name}:*" if colon else name


def _priced(
    name: str, totals: StageTotals, reused: ev.Reused, worker_usd: float, put_usd: float
) -> StageCost:
    """Return a stage's figures, given the price of a worker's second and of one write."""
    seconds = totals.ms / 1000
    write = totals.write_ms / 1000
    saving = write * totals.checkpoints
    interval = None
    if seconds and totals.units and not totals.once:
        # Young's interval: a crash loses half of one, and each costs a write. One more crash than
        # was seen is assumed, or a short clean history would say never to save.
        between_crashes = seconds / (totals.crashes + 1)
        per_second = worker_usd + totals.usd / seconds
        best = math.sqrt(2 * (write * worker_usd + put_usd) * between_crashes / per_second)
        interval = float(f"{best * 1000:.2g}") if best > 2 * seconds / totals.units else None
    return StageCost(
        stage=name,
        units=totals.units,
        seconds=round(seconds, 6),
        usd=round(totals.usd, 8),
        checkpoints=round(totals.checkpoints),
        checkpoint_ms=write * 1000,
        checkpoint_share=saving / (saving + seconds) if saving else 0,
        bytes=totals.bytes,
        failures=totals.failures,
        crashes=totals.crashes,
        failure_rate=totals.failures / max(1, totals.units + totals.failures),
        best_checkpoint="auto" if interval else "each",
        best_interval_ms=interval,
        reused=reused.units,
        usd_saved=round(reused.usd, 8),
        seconds_saved=round(reused.ms / 1000, 6),
    )
