"""Jobs that a worker has received by name and cannot store, for one that can."""

from lazaretto.model.events import Created
from lazaretto.storage.cache.client import Cache, Key

UNSTORED = "unstored"


class UnstoredJobs:
    """Only a short cut: the worker keeps its own copy until the store has the job."""

    _jobs = Key("unstored")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def add(self, created: Created) -> None:
        with self._cache.redis() as client:
            client.hset(self._jobs, created.id, created.model_dump_json(exclude_defaults=True))
        self._cache.end_turn(UNSTORED)

    def all(self) -> list[Created]:
        with self._cache.redis() as client:
            return [*map(Created.model_validate_json, client.hvals(self._jobs))]

    def remove(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.hdel(self._jobs, job_id)
