"""Which of a job's children have yet to end, so that no ending makes anyone read all their logs."""

from lazaretto.storage.cache.client import Cache, in_batches

_KEPT_SECONDS = 7 * 86400

_NOTE_READ = """
if (redis.call('GET', KEYS[1]) or '') == ARGV[1] then
    redis.call('ZREM', KEYS[2], unpack(ARGV, 2))
end
"""


class ChildSets:
    """Those of one parent. A child leaves `unended` only once its own log has shown its ending.

    `unread` has the children whose logs are still to be read once. The stamp says what the two
    sets were filled for, and they mean nothing without it.
    """

    def __init__(self, cache: Cache, parent_id: str) -> None:
        self._cache = cache
        self._stamp = cache.key("children-for", parent_id)
        self._unended = cache.key("children-unended", parent_id)
        self._unread = cache.key("children-unread", parent_id)

    def fill(self, stamp: str, children: list[str]) -> None:
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.delete(self._unended, self._unread).set(self._stamp, stamp)
            for some in in_batches(enumerate(children)):
                ranks = {child: number for number, child in some}
                batch.sadd(self._unended, *ranks).zadd(self._unread, ranks)
            batch.execute()

    def standing(self) -> tuple[str, int, int]:
        """The stamp, and how many are unended and unread."""
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.get(self._stamp).scard(self._unended).zcard(self._unread)
            stamp, unended, unread = batch.execute()
        return stamp or "", unended, unread

    def note_ending(self, child: str) -> None:
        with self._cache.redis() as client:
            client.srem(self._unended, child)

    def some_unended(self, count: int) -> list[str]:
        with self._cache.redis() as client:
            return list(client.srandmember(self._unended, count))

    def first_unread(self, count: int) -> list[str]:
        with self._cache.redis() as client:
            return list(client.zrange(self._unread, 0, count - 1))

    def note_read(self, stamp: str, children: list[str]) -> None:
        """Unless the sets have been filled for something else meanwhile."""
        with self._cache.redis() as client:
            client.eval(_NOTE_READ, 2, self._stamp, self._unread, stamp, *children)

    def read_unended_again(self) -> None:
        with self._cache.redis() as client:
            client.zunionstore(self._unread, [self._unended])

    def retire(self) -> None:
        """The stamp stays for a while, for the children that are still ending."""
        with self._cache.redis() as client, client.pipeline() as batch:
            batch.delete(self._unended, self._unread).expire(self._stamp, _KEPT_SECONDS).execute()
