"""Keeps in Redis the messages that have not led to a run yet, so that none is lost.

They are those that are on their way to a worker, and those that a worker has received by name and
cannot store.
"""

from lazaretto.model.events import Created
from lazaretto.model.summary import Derived
from lazaretto.storage.cache.client import Cache, Key


class SentMessage(Derived):
    """A message that the broker has confirmed, and no worker has claimed yet."""

    job_id: str
    dispatch: int
    queue: str | None
    at: float
    resends: int = 0
    # A worker that could not start it, or does not know its task, has thrown it away.
    refused: bool = False


class SentMessages:
    """Has the latest message of each queued job, and when a supervisor is to look for it."""

    _sent = Key("sent")
    _sent_due = Key("sent-due")

    def __init__(self, cache: Cache, lease_seconds: float) -> None:
        self._cache = cache
        self._lease = lease_seconds

    def get(self, job_id: str) -> SentMessage | None:
        with self._cache.redis() as client:
            found = client.hget(self._sent, job_id)
        return SentMessage.model_validate_json(found) if found else None

    def watch(self, sent: SentMessage, until: float) -> None:
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.hset(self._sent, sent.job_id, sent.model_dump_json())
            batch.zadd(self._sent_due, {sent.job_id: until})
            batch.delete(self._cache.lock_key("sent-due")).execute()

    def note_refusal(self, job_id: str) -> None:
        """Have a supervisor send it again: soon at first, and at the latest after a lease."""
        if sent := self.get(job_id):
            wait = min(0.25 * 2 ** min(sent.resends, 10), self._lease)
            self.watch(sent.model_copy(update={"refused": True}), self._cache.now() + wait)

    def forget(self, job_id: str) -> None:
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.hdel(self._sent, job_id).zrem(self._sent_due, job_id).execute()

    def take(self, limit: int) -> list[SentMessage]:
        found = self._cache.fields(self._sent, self._cache.take(self._sent_due, limit, self._lease))
        return [SentMessage.model_validate_json(each) for each in found if each]


UNSTORED = "unstored"


class UnstoredJobs:
    """Passes first records from a worker that cannot store them to one that can.

    They are those of jobs that were sent by name, of which the worker keeps its own copy, and those
    of plain tasks whose worker is gone.
    """

    _jobs = Key("unstored")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def add(self, created: Created) -> None:
        with self._cache.redis() as client:
            client.hset(self._jobs, created.id, created.model_dump_json(exclude_defaults=True))
        self._cache.unlock(UNSTORED)

    def all(self) -> list[Created]:
        with self._cache.redis() as client:
            return [*map(Created.model_validate_json, client.hvals(self._jobs))]

    def remove(self, job_id: str) -> None:
        with self._cache.redis() as client:
            client.hdel(self._jobs, job_id)
