"""How far the list of jobs has been compared with the store."""

from collections.abc import Iterable, Sequence

from lazaretto.storage.cache.client import Cache, Key, in_batches
from lazaretto.storage.cache.rebuild import server_id

# For what leaves no other sign, such as a `gc` that was killed before it could leave one.
_HOLDS_SECONDS = 86400


class JobListCheck:
    """Any reader of the list may begin a comparison, and any may go on with it."""

    _checked = Key("list:checked")
    _unread = Key("list:unread")
    # They have markers, and no rows.
    _shards = Key("list:shards")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def holds(self) -> bool:
        """Whether one has been begun lately, on this very server."""
        with self._cache.redis() as client:
            return bool(client.get(self._checked) == server_id(self._cache))

    def begin(self, job_ids: Iterable[str]) -> None:
        """Say that the list is right, but for these jobs, whose logs have to be read."""
        with self._cache.redis() as client, client.pipeline() as batch:
            for some in in_batches(job_ids):
                batch.sadd(self._unread, *some)
            batch.set(self._checked, server_id(self._cache), ex=_HOLDS_SECONDS).execute()

    def withdraw(self) -> None:
        with self._cache.redis() as client:
            client.delete(self._checked)

    def unread(self, limit: int) -> list[str]:
        with self._cache.redis() as client:
            return list(client.srandmember(self._unread, limit))

    def count_unread(self) -> int:
        with self._cache.redis() as client:
            return int(client.scard(self._unread))

    def done(self, job_ids: Sequence[str], shards: Sequence[str]) -> None:
        with self._cache.redis() as client:
            if shards:
                client.sadd(self._shards, *shards)
            client.srem(self._unread, *job_ids)

    def shards_among(self, job_ids: set[str]) -> set[str]:
        """Those that are known to be shards. Other shards have been deleted, and are forgotten."""
        with self._cache.redis() as client:
            known = set(client.smembers(self._shards))
            for gone in in_batches(known - job_ids):
                client.srem(self._shards, *gone)
        return known & job_ids
