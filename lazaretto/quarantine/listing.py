"""The entries in quarantine: from Redis while its index is whole, and else from the store."""

from collections import Counter
from dataclasses import dataclass

from lazaretto.dispatch.channel import Channel
from lazaretto.model.summary import QuarantineEntry, entries
from lazaretto.quarantine.reports import Group
from lazaretto.storage.catalog import Catalog


@dataclass(frozen=True)
class Filter:
    """All of these are parts of a fingerprint, so a group matches whole or not at all."""

    task: str | None = None
    stage: str | None = None
    cause: str | None = None
    fingerprint: str | None = None

    def matches(self, entry: QuarantineEntry) -> bool:
        exact = (self.task, entry.task), (self.stage, entry.stage), (self.cause, entry.cause)
        starts = entry.fingerprint.startswith(self.fingerprint or "")
        return starts and all(wanted in (None, found) for wanted, found in exact)


def page(
    catalog: Catalog, channel: Channel, where: Filter, offset: int, limit: int | None
) -> list[QuarantineEntry]:
    if index := channel.whole_index():
        if where == Filter():
            return index.entries(None, offset, limit)
        fingerprints = [entry.fingerprint for entry, *_ in index.groups() if where.matches(entry)]
        return index.entries(fingerprints, offset, limit)
    return _from_store(catalog, where)[offset:][:limit]


def groups(catalog: Catalog, channel: Channel, where: Filter) -> list[Group]:
    if index := channel.whole_index():
        counted = [group for group in index.groups() if where.matches(group[0])]
    else:
        found = _from_store(catalog, where)
        oldest = {entry.fingerprint: entry for entry in reversed(found)}
        counts = Counter(entry.fingerprint for entry in found)
        newest = {entry.fingerprint: entry.at for entry in found}
        counted = [
            (entry, counts[fingerprint], newest[fingerprint])
            for fingerprint, entry in oldest.items()
        ]
    rows = (Group(**dict(entry), count=count, newest_at=at) for entry, count, at in counted)
    return sorted(rows, key=lambda group: group.at)


def _from_store(catalog: Catalog, where: Filter) -> list[QuarantineEntry]:
    # With no supervisor at work, a job may have been parked and never marked.
    ids = {*catalog.ids("parked"), *catalog.ids("live")}
    found = (entry for log in catalog.views(ids) for entry in entries(log.state))
    return sorted(filter(where.matches, found), key=lambda entry: (entry.at, entry.job_id))
