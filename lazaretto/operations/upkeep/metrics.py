"""Prometheus metrics for all the jobs of a store. No label holds an id or a stage's name."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import LazarettoError
from lazaretto.model.summary import QuarantineEntry, Summary
from lazaretto.storage.cache.counters import BUCKETS, read_counts
from lazaretto.storage.cache.workers import Leases

_UNFINISHED = ("queued", "running", "waiting", "paused", "quarantined")
_COUNTERS = {
    "units": ("units_done", "Units whose outputs were saved.", ["task"]),
    "failures": ("failures", "Failures that used an attempt.", ["task", "cause"]),
    "ended": ("jobs_ended", "Jobs that have ended.", ["task", "outcome"]),
}
_HISTOGRAMS = {
    "checkpoint": "The time that the write of one checkpoint takes.",
    "resume": "From the record of a failure or a hand-over until a worker has the job again.",
}
_FRESH_SECONDS = 2

logger = logging.getLogger("lazaretto")


class Metrics(Collector):
    """A store's metrics. `collect` returns what `refresh` has read, so never waits or raises."""

    def __init__(self) -> None:
        self._families: list[Metric] = []
        self._lock = threading.Lock()
        self._next = 0.0
        self._read_at = 0.0

    def collect(self) -> Iterator[Metric]:
        yield from self._families
        about = "When these were last read from Redis and the store."
        yield GaugeMetricFamily("lazaretto_metrics_read_timestamp_seconds", about, self._read_at)

    def refresh(self, channel: Channel) -> None:
        if time.monotonic() < self._next or not self._lock.acquire(blocking=False):
            return
        began = time.monotonic()
        try:
            self._families = [*_read(channel)]
            self._read_at = time.time()
        except LazarettoError as error:
            logger.warning("The metrics are stale. %s", error)
        finally:
            # However many jobs there are, and however often it is asked, it mostly rests.
            self._next = time.monotonic() + max(_FRESH_SECONDS, 5 * (time.monotonic() - began))
            self._lock.release()


def _read(channel: Channel) -> Iterator[Metric]:
    reader = channel.reader()
    yield from _of_jobs(reader.unfinished())
    yield from _of_quarantine(reader.quarantine().entries(None, 0, None))
    if cache := channel.cache():
        living = Leases(cache).living()
        about = "Supervisors with a live lease. Every worker has one."
        yield GaugeMetricFamily("lazaretto_supervisors", about, len(living))
        workers = sum(lease.pool is not None for lease in living)
        yield GaugeMetricFamily("lazaretto_workers", "Workers with a live lease.", workers)
        yield from _of_counts(read_counts(cache))


def _of_jobs(live: list[Summary]) -> Iterator[Metric]:
    counted = Counter[str](job.state for job in live if job.is_listed)
    jobs = GaugeMetricFamily("lazaretto_jobs", "Unfinished jobs.", labels=["state"])
    for state in _UNFINISHED:
        jobs.add_metric([state], counted[state])
    yield jobs
    yield GaugeMetricFamily(
        "lazaretto_reviews", "Open reviews.", sum(job.in_review for job in live)
    )
    waiting = [job.waits_for_person for job in live if job.waits_for_person]
    about = "How long the oldest open review has waited for an answer."
    asked = [job.updated_at for job in live if job.in_review and job.updated_at]
    yield GaugeMetricFamily("lazaretto_reviews_oldest_age_seconds", about, _age(asked))
    about = "Jobs that are paused because they have spent their budget."
    paused = {each.job_id for each in waiting if each.status == "over_budget"}
    yield GaugeMetricFamily("lazaretto_jobs_over_budget", about, len(paused))
    queued = [job.updated_at for job in live if job.phase == "queued" and job.updated_at]
    about = "How long the job that has been queued longest has waited for a worker."
    yield GaugeMetricFamily("lazaretto_queued_oldest_age_seconds", about, _age(queued))


def _of_quarantine(entries: list[QuarantineEntry]) -> Iterator[Metric]:
    about = "Entries in quarantine, skipped units included."
    yield GaugeMetricFamily("lazaretto_quarantine_depth", about, len(entries))
    about = "The age of the oldest entry that holds a job up."
    holding = [entry.at for entry in entries if entry.status != "skipped"]
    yield GaugeMetricFamily("lazaretto_quarantine_oldest_age_seconds", about, _age(holding))


def _age(moments: list[datetime]) -> float:
    return max(0, (datetime.now(UTC) - min(moments)).total_seconds()) if moments else 0


def _of_counts(counts: dict[tuple[str, str, str | int], float]) -> Iterator[Metric]:
    for name, (shown, about, labels) in _COUNTERS.items():
        counter = CounterMetricFamily(f"lazaretto_{shown}", about, labels=labels)
        for (kind, task, label), amount in sorted(counts.items(), key=str):
            if kind == name:
                counter.add_metric([task, str(label)][: len(labels)], amount)
        yield counter
    for name, about in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"lazaretto_{name}_seconds", about, labels=["task"])
        bounds = [*(str(float(bound)) for bound in BUCKETS[name]), "+Inf"]
        for task in sorted({task for kind, task, _ in counts if kind == name}):
            within = accumulate(
                counts.get((name, task, number), 0) for number in range(len(bounds))
            )
            histogram.add_metric(
                [task], [*zip(bounds, within, strict=True)], counts.get((name, task, "sum"), 0)
            )
        yield histogram
