"""Telling a running job's worker, sooner than the store would, that it is to stop."""

from typing import Literal, get_args

from lazaretto.storage.cache.client import Cache

# To give the job up after the current unit, or to kill that unit.
Stop = Literal["yield", "kill"]


class StopRequests:
    """Supervisors ask, and the monitor of the job's worker looks. The inbox has the request."""

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._lease = lease_seconds

    def ask(self, job_id: str, action: Stop) -> None:
        with self._cache.redis() as client:
            client.set(self._cache.key("ask", action, job_id), 1, px=int(self._lease * 2000))

    def take(self, job_ids: list[str]) -> list[tuple[str, Stop]]:
        """What these jobs have been asked, by one request while that is nothing."""
        possible = [(job_id, action) for job_id in job_ids for action in get_args(Stop)]
        keys = [self._cache.key("ask", action, job_id) for job_id, action in possible]
        found = zip(possible, keys, self._cache.values(keys), strict=True)
        with self._cache.redis() as client:
            return [each for each, key, is_there in found if is_there and client.delete(key)]
