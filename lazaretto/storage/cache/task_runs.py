"""Notes in Redis on the few runs of plain tasks that must leave a trace if their worker is lost."""

from lazaretto.model.events import Created, Failure
from lazaretto.model.rules import REDELIVERY_SECONDS
from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache
from lazaretto.storage.cache.messages import UnstoredJobs

_DROP = """
local text = redis.call('GET', KEYS[1])
return text and cjson.decode(text).run == ARGV[1] and redis.call('DEL', KEYS[1])
"""


class NotedRun(Derived):
    """A run of a message that has been delivered before, or one that is known to have died."""

    log_id: str
    run: str
    lease: str
    worker: str
    # Nothing is known of the delivery before this one.
    follows_unknown: bool = False
    # How it died, if its worker's monitor lived to see that.
    failure: Failure | None = None


class NotedRuns:
    """Keeps each message's latest `NotedRun`, for the worker that it is next delivered to."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def put(self, run: NotedRun) -> None:
        with self._cache.redis() as client:
            client.set(self._key(run.log_id), run.model_dump_json(), ex=REDELIVERY_SECONDS)

    def get(self, log_id: str) -> NotedRun | None:
        [text] = self._cache.values([self._key(log_id)])
        return NotedRun.model_validate_json(text) if text else None

    def drop(self, log_id: str, run: str) -> bool:
        """Delete the note of this run. Of several that try, only one gets True."""
        return bool(self._cache.run(_DROP, [self._key(log_id)], [run]))

    def _key(self, log_id: str) -> str:
        return self._cache.key("task-run", log_id)


class LongRuns:
    """Keeps, under a worker's lease, the long runs whose messages the broker no longer has.

    Each is the first record that the task's log gets if that worker is lost.
    """

    def __init__(self, cache: Cache, lease_id: str) -> None:
        self._cache = cache
        self._lease_id = lease_id

    @property
    def _key(self) -> str:
        return self._cache.key("long-runs", self._lease_id)

    def runs(self) -> set[str]:
        with self._cache.redis() as client:
            return set(client.hkeys(self._key))

    def add(self, run: str, created: Created) -> None:
        with self._cache.redis() as client:
            client.hset(self._key, run, created.model_dump_json(exclude_defaults=True))

    def remove(self, run: str) -> None:
        with self._cache.redis() as client:
            client.hdel(self._key, run)

    def hand_over(self) -> None:
        """Have supervisors store them all, since the worker is lost."""
        for run in self.runs():
            if text := self._cache.fields(self._key, [run])[0]:
                UnstoredJobs(self._cache).add(Created.model_validate_json(text))
            self.remove(run)
