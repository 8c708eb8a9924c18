"""The entries in quarantine: from Redis while its index is whole, and else from the store."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from lazaretto.dispatch.channel import Channel
from lazaretto.model.summary import QuarantineEntry, entries
from lazaretto.quarantine.advice import verbs
from lazaretto.quarantine.reports import ErrorCount, Group, GroupReport
from lazaretto.storage.catalog import Catalog

# How many entries are read for the errors of several groups, and at least for those of each.
SAMPLE = 1000
_LEAST_SAMPLE = 20


@dataclass(frozen=True)
class Filter:
    """Which entries are wanted. Parts of names and of ids match without regard to case."""

    task: str | None = None
    stage: str | None = None
    cause: str | None = None
    # The start of one.
    fingerprint: str | None = None
    # A part of the job's id.
    job: str | None = None
    # Words, each of which is a part of the task's name, the stage's name or the job's id.
    search: str | None = None
    # Whether `task` and `stage` may be parts of names. Never for choosing what to act on.
    loose: bool = False

    @property
    def splits_groups(self) -> bool:
        """All else that is asked for is part of a fingerprint, so a group matches whole."""
        return bool(self.job or self.search)

    def admits_group(self, entry: QuarantineEntry) -> bool:
        names = (self.task, entry.task), (self.stage, entry.stage)
        return (
            entry.fingerprint.startswith(self.fingerprint or "")
            and self.cause in (None, entry.cause)
            and all(
                _holds(found, wanted) if self.loose else wanted in (None, found)
                for wanted, found in names
            )
        )

    def matches(self, entry: QuarantineEntry) -> bool:
        ids = f"{entry.job_id} {entry.shard or ''}"
        if not (_holds(ids, self.job) and self.admits_group(entry)):
            return False
        everything = f"{entry.task} {entry.stage or ''} {ids}"
        return all(_holds(everything, word) for word in (self.search or "").split())


def _holds(text: str | None, part: str | None) -> bool:
    return not part or part.casefold() in (text or "").casefold()


class Listing:
    """The entries that one filter lets through, for one answer to an operator."""

    def __init__(self, catalog: Catalog, channel: Channel, where: Filter) -> None:
        self._where = where
        self._index = channel.whole_index()
        # All of them, oldest first, unless the index can count and page them by itself.
        self._all: list[QuarantineEntry] = []
        if not self._index:
            self._all = _from_store(catalog, where)
        elif where.splits_groups:
            self._all = [*filter(where.matches, self.page(0, None))]
            self._index = None
        self._by_fingerprint: dict[str, list[QuarantineEntry]] = defaultdict(list)
        for entry in self._all:
            self._by_fingerprint[entry.fingerprint].append(entry)

    def page(self, offset: int, limit: int | None) -> list[QuarantineEntry]:
        if not self._index:
            return self._all[offset:][:limit]
        where = self._where
        if {where.task, where.stage, where.cause, where.fingerprint} == {None}:
            return self._index.entries(None, offset, limit)
        fingerprints = [entry.fingerprint for entry, *_ in self._counted()]
        return self._index.entries(fingerprints, offset, limit)

    def groups(self) -> list[Group]:
        rows = (Group(**dict(e), count=count, newest_at=at) for e, count, at in self._counted())
        return sorted(rows, key=lambda group: group.at)

    def _counted(self) -> Iterable[tuple[QuarantineEntry, int, datetime]]:
        if self._index:
            return (each for each in self._index.groups() if self._where.admits_group(each[0]))
        return ((found[0], len(found), found[-1].at) for found in self._by_fingerprint.values())

    def reports(self, groups: list[Group]) -> list[GroupReport]:
        """With their errors and actions. Large groups are sampled, unless one was asked for."""
        left = SAMPLE
        found = {}
        # The smallest first, so that what they do not need goes to the others.
        for done, group in enumerate(sorted(groups, key=lambda group: group.count)):
            share = max(_LEAST_SAMPLE, left // (len(groups) - done))
            examined = self._entries_of(group, group.count if self._where.fingerprint else share)
            left -= len(examined)
            found[group.fingerprint] = _report(group, examined)
        return [found[group.fingerprint] for group in groups]

    def _entries_of(self, group: Group, most: int) -> list[QuarantineEntry]:
        if not self._index:
            return self._by_fingerprint[group.fingerprint]
        if group.count == 1:
            return [group]
        only = [group.fingerprint]
        if group.count <= most:
            return self._index.entries(only, 0, group.count)
        half = most // 2
        oldest = self._index.entries(only, 0, half)
        return oldest + self._index.entries(only, group.count - half, half)


def _report(group: Group, examined: list[QuarantineEntry]) -> GroupReport:
    first = {entry.detail: entry for entry in reversed(examined)}
    errors = [
        ErrorCount(
            detail=detail, count=count, job_id=first[detail].job_id, token=first[detail].token
        )
        for detail, count in Counter(entry.detail for entry in examined).most_common()
    ]
    actions = Counter(verb for entry in examined for verb in verbs(entry))
    return GroupReport(**dict(group), examined=len(examined), errors=errors, actions=actions)


def _from_store(catalog: Catalog, where: Filter) -> list[QuarantineEntry]:
    # With no supervisor at work, a job may have been parked and never marked.
    ids = {*catalog.ids("parked"), *catalog.ids("live")}
    found = (entry for log in catalog.views(ids) for entry in entries(log.state))
    return sorted(filter(where.matches, found), key=lambda entry: (entry.at, entry.job_id))
