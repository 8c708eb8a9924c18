"""Whose turn it is among the exclusive jobs of one name.

A name's folder has numbered turns, of which the highest counts until its job's log says that it has
ended. Numbers alone are safe only while the highest is never deleted, since a slow writer could
then create the next number above a newcomer's first. So a job first leaves a bid under a key of its
own, and takes a number only if it then sees no other unended job's bid.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from lazaretto.storage.backends.base import PAGE, Store, all_names
from lazaretto.storage.naming import newest_first, number_of, short_hash

# It sorts after every number, so the first page of a listing has the highest.
_BID = "bid-"
# A store cannot list folders, so each name that has one has a marker here.
_NAMES = "turns/names"


class _Seen(NamedTuple):
    # The keys of the numbered turns, highest first.
    numbered: list[str]
    bids: list[str]
    # The job that has the turn, and those that bid for it. None of them has ended.
    holder: str | None
    bidders: list[str]


class Turns:
    """It keeps no state, so any thread may use it."""

    def __init__(self, store: Store, has_ended: Callable[[str], bool]) -> None:
        self._store = store
        self._has_ended = has_ended

    def take(self, name: str, job_id: str) -> str | None:
        """Make `job_id` the one unended job under `name`, or return the job to wait for."""
        folder = f"turns/{short_hash(name)}"
        bid = f"{folder}/{_BID}{short_hash(job_id)}"
        has_ended = cache(lambda other: other != job_id and self._has_ended(other))
        while True:
            seen = self._look(folder, has_ended)
            if seen.holder == job_id:
                self._store.delete(*self._outdated(seen, bid))
                return None
            rival = seen.holder or next((each for each in seen.bidders if each != job_id), None)
            if rival and bid not in seen.bids:
                return rival
            if rival:  # Each of two looks again after it has withdrawn, so they never both wait.
                self._store.delete(bid)
            elif bid not in seen.bids:
                self._store.create(bid, job_id.encode())
            else:
                self._store.create(f"{_NAMES}/{short_hash(name)}", b"")
                number = _number(seen.numbered[0]) if seen.numbered else 0
                self._store.create(f"{folder}/{newest_first(number + 1)}", job_id.encode())

    def holder(self, name: str) -> str | None:
        """Return the unended job under `name`, if there is one."""
        return self._look(f"turns/{short_hash(name)}", cache(self._has_ended)).holder

    def names(self, after: str, limit: int) -> list[str]:
        """Return the hashes of the names that have something in the store."""
        return self._store.names(_NAMES, after=after, limit=limit)

    def clear(self, hashed: str) -> bool:
        """Delete all that a name has, unless it is in use."""
        folder = f"turns/{hashed}"
        seen = self._look(folder, cache(self._has_ended))
        if seen.holder or seen.bidders:
            return False
        # The highest goes last, or a stray number below it would come to count.
        self._store.delete(*seen.numbered[1:], *seen.bids)
        if len(seen.numbered) < PAGE:
            self._store.delete(*seen.numbered[:1])
        if not self._store.names(folder, limit=1):
            if remove_folder := getattr(self._store, "remove_folder", None):
                remove_folder(folder)
            self._store.delete(f"{_NAMES}/{hashed}")
            # A job that has come meanwhile may have found the marker still there.
            if self._store.names(folder, limit=1):
                self._store.create(f"{_NAMES}/{hashed}", b"")
        return True

    def _look(self, folder: str, has_ended: Callable[[str], bool]) -> _Seen:
        names = self._store.names(folder)
        numbered = [f"{folder}/{name}" for name in names if number_of(name)]
        if len(names) == PAGE:  # Release 0.1 deleted no numbers, so a store may have many.
            names = [*all_names(self._store, folder, after=_BID)]
        bids = [f"{folder}/{name}" for name in names if name.startswith(_BID)]
        bidders = [job for job in map(self._job_in, bids) if job and not has_ended(job)]
        last = self._job_in(numbered[0]) if numbered else ""
        holder = last if last and not has_ended(last) else None
        return _Seen(numbered, bids, holder, bidders)

    def _job_in(self, key: str) -> str:
        return (self._store.get(key) or b"").decode()

    def _outdated(self, seen: _Seen, bid: str) -> list[str]:
        """Return the numbers below the holder's, and the bids of jobs that have ended."""
        unended = {f"{_BID}{short_hash(job)}" for job in seen.bidders}
        bids = [key for key in seen.bids if key != bid and key.rpartition("/")[2] not in unended]
        return [*seen.numbered[1:], *bids]


def _number(key: str) -> int:
    return number_of(key.rpartition("/")[2]) or 0
