"""Counts for metrics, added up in Redis over all workers. They start again if Redis is emptied."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping

from lazaretto.storage.cache.client import Cache

COUNTERS = "counters"
# The upper bounds, in seconds, of each histogram's buckets but the last.
BUCKETS = {
    "checkpoint": (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
    "resume": (0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 1800),
}


def series(name: str, task: str, label: str | int = "") -> str:
    return json.dumps([name, task, label])


class Tally:
    """One task's counts that Redis has not been told of."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._counts: dict[tuple[str, str | int], float] = defaultdict(float)

    def add(self, name: str, amount: float) -> None:
        self._counts[name, ""] += amount

    def observe(self, name: str, seconds: float) -> None:
        self._counts[name, bisect_left(BUCKETS[name], seconds)] += 1
        self._counts[name, "sum"] += seconds

    def take(self) -> dict[str, float]:
        counts = self._counts
        self._counts = defaultdict(float)
        return {series(name, self._task, label): n for (name, label), n in counts.items()}


def add_counts(cache: Cache, counts: Mapping[str, float]) -> None:
    with cache.redis() as client, client.pipeline(transaction=False) as batch:
        for name, amount in counts.items():
            batch.hincrbyfloat(cache.key(COUNTERS), name, amount)
        batch.execute()


def read_counts(cache: Cache) -> dict[tuple[str, str, str | int], float]:
    with cache.redis() as client:
        found = client.hgetall(cache.key(COUNTERS))
    return {tuple(json.loads(name)): float(amount) for name, amount in found.items()}
