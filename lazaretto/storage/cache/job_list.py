"""A row in Redis for every job, finished ones too, so that a list or a search reads no log.

Each job has a small number, which is its bit in a bitmap for each state, and in a bitmap for each
fragment of its text. So a search reads a few bitmaps, and then only the rows that they point to.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import compress
from operator import and_, or_
from typing import Any, NamedTuple, get_args

from redis.client import NEVER_DECODE

from lazaretto.model.search import ListedCall, ListedStatus, Search
from lazaretto.model.state import State
from lazaretto.model.summary import ENDINGS
from lazaretto.storage.cache.client import Cache, Key, in_batches

# Beyond this, the oldest jobs that have ended leave the list: the broker may share its memory.
MOST_JOBS = 50_000
_DROPPED_AT_ONCE = 100
# Fragments share so many bitmaps, by their checksums.
_BITMAPS = 2048
_STATES = get_args(State)
# The bitmap of the jobs whose state is that of their children.
_PARENTS = "parents"
_DIGITS = bytes.maketrans(b"01", b"\0\1")

# Both scripts have the keys of `_keys`. The bitmaps of the text begin at the 16th.
_PUT = """
local id, seq, status, state, parent, call, by_code, created = unpack(ARGV)
local number = redis.call('HGET', KEYS[1], id)
local size = 0
if not number then
  if call == '' then return -1 end
  size = redis.call('HLEN', KEYS[1]) + 1
  number = redis.call('SPOP', KEYS[5]) or size - 1
  redis.call('HSET', KEYS[1], id, number)
  redis.call('SETRANGE', KEYS[4], 8 * number, created)
end
if redis.call('GETBIT', KEYS[6], number) == 0 then
  if call ~= '' then
    redis.call('HSET', KEYS[2], number, call)
    redis.call('SETBIT', KEYS[6], number, by_code)
    for n = 16, #KEYS do redis.call('SETBIT', KEYS[n], number, 1) end
  elseif by_code == '1' then return -1 end
end
local old = redis.call('HGET', KEYS[3], number)
if not old or tonumber(string.match(old, '%d+')) <= tonumber(seq) then
  redis.call('HSET', KEYS[3], number, status)
  redis.call('SETBIT', KEYS[7], number, parent)
  for n = 8, 15 do redis.call('SETBIT', KEYS[n], number, n == 8 + state and 1 or 0) end
end
return size
"""
_REMOVE = """
local number = redis.call('HGET', KEYS[1], ARGV[1])
if not number then return end
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], number)
redis.call('HDEL', KEYS[3], number)
redis.call('SADD', KEYS[5], number)
for n = 6, #KEYS do redis.call('SETBIT', KEYS[n], number, 0) end
"""


class Listed(NamedTuple):
    """One job's row."""

    call: ListedCall
    status: ListedStatus


class JobList:
    """Written after a change of a log. `operations/job_list_repair.py` fixes what it has missed."""

    _numbers = Key("list:numbers")
    _calls = Key("list:calls")
    _statuses = Key("list:statuses")
    # When each job was created, as eight bytes; and the numbers that deleted jobs have left.
    _times = Key("list:times")
    _free = Key("list:free")
    # The jobs whose arguments were masked by a process that knew their `redact=`.
    _by_code = Key("list:by-code")
    _partial = Key("list:partial")

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def update(self, job_id: str, status: ListedStatus, *, has_code: bool) -> bool:
        """Keep the later status. False if the job has to be added, or masked again, instead."""
        return self._put(job_id, status, None, has_code) >= 0

    def add(self, call: ListedCall, status: ListedStatus, *, has_code: bool) -> bool:
        """Safe to repeat. True if the list was empty."""
        size = self._put(call.id, status, call, has_code)
        if size > MOST_JOBS:
            self._drop_oldest()
        return size == 1

    def _put(
        self, job_id: str, status: ListedStatus, call: ListedCall | None, has_code: bool
    ) -> int:
        keys = self._keys(call)
        values = (
            job_id,
            status.seq,
            status.model_dump_json(exclude_defaults=True),
            _STATES.index(status.state),
            int(status.has_children),
            call.model_dump_json(exclude_defaults=True) if call else "",
            int(has_code),
            struct.pack("<d", status.created_at.timestamp() if status.created_at else 0),
        )
        with self._cache.redis() as client:
            return int(client.eval(_PUT, len(keys), *keys, *values))

    def remove(self, job_id: str) -> None:
        found = self.get([job_id]).get(job_id)
        keys = self._keys(found.call if found else None)
        with self._cache.redis() as client:
            client.eval(_REMOVE, len(keys), *keys, job_id)

    def _drop_oldest(self) -> None:
        self.set_partial(True)
        for row in self.rows(self._newest_first(ENDINGS, ())[-_DROPPED_AT_ONCE:]):
            self.remove(row.call.id)

    def _keys(self, call: ListedCall | None) -> list[str]:
        own = [self._numbers, self._calls, self._statuses, self._times, self._free, self._by_code]
        fragments = _bitmaps_of(call.fragments) if call else ()
        return own + self._bitmap_keys([_PARENTS, *_STATES, *fragments])

    def _bitmap_keys(self, names: Iterable[object]) -> list[str]:
        prefix = self._cache.key("list:bits:")
        return [f"{prefix}{name}" for name in names]

    def candidates(self, search: Search) -> list[int]:
        """The numbers of all jobs that may match, newest first. Only their rows can tell."""
        states: Sequence[str] = _STATES
        if search.state:
            states = [search.state] if search.state in ENDINGS else [search.state, _PARENTS]
        return self._newest_first(states, _bitmaps_of(search.fragments))

    def _newest_first(self, states: Sequence[str], fragments: Iterable[int]) -> list[int]:
        keys = self._bitmap_keys([*states, *fragments])
        as_bytes: dict[str, Any] = {NEVER_DECODE: True}
        with self._cache.redis() as client:
            times, *found = client.execute_command("MGET", self._times, *keys, **as_bytes)
        count = len(times or b"") // 8
        width = count // 8 + 1
        bitmaps = [int.from_bytes((each or b"").ljust(width, b"\0")) for each in found]
        bits = reduce(and_, bitmaps[len(states) :], reduce(or_, bitmaps[: len(states)]))
        if not bits:
            return []
        numbers = compress(range(count), f"{bits:0{8 * width}b}".encode().translate(_DIGITS))
        return sorted(numbers, key=struct.unpack(f"<{count}d", times).__getitem__)[::-1]

    def rows(self, numbers: Sequence[int]) -> list[Listed]:
        """Without those that have been removed meanwhile."""
        with self._cache.redis() as client, client.pipeline() as batch:
            for some in in_batches(numbers):
                batch.hmget(self._calls, some).hmget(self._statuses, some)
            found = batch.execute()
        return [
            Listed(ListedCall.model_validate_json(call), ListedStatus.model_validate_json(status))
            for calls, statuses in zip(found[::2], found[1::2], strict=True)
            for call, status in zip(calls, statuses, strict=True)
            if call and status
        ]

    def get(self, job_ids: Sequence[str]) -> dict[str, Listed]:
        numbers = filter(None, self._cache.fields(self._numbers, job_ids))
        return {row.call.id: row for row in self.rows([*map(int, numbers)])}

    def __iter__(self) -> Iterator[Listed]:
        for batch in in_batches(self.candidates(Search())):
            yield from self.rows(batch)

    def size(self) -> int:
        with self._cache.redis() as client:
            return int(client.hlen(self._numbers))

    def is_partial(self) -> bool:
        """Whether the store has more jobs than the list may hold."""
        with self._cache.redis() as client:
            return bool(client.exists(self._partial))

    def set_partial(self, is_partial: bool) -> None:
        with self._cache.redis() as client:
            if is_partial:
                client.set(self._partial, 1)
            else:
                client.delete(self._partial)


def _bitmaps_of(fragments: Iterable[bytes]) -> set[int]:
    return {zlib.crc32(fragment) % _BITMAPS for fragment in fragments}
