"""Paging and grouping the entries in quarantine."""

from collections import Counter

from lazaretto.dispatch.channel import Channel
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.advice import verbs
from lazaretto.quarantine.reports import ErrorCount, Group, GroupReport
from lazaretto.quarantine.selection import Selection

# How many entries are read for the errors of several groups, and at least for those of each.
SAMPLE = 1000
_LEAST_SAMPLE = 20


class Listing:
    """Pages and groups the entries of one selection, for one answer to an operator."""

    def __init__(self, channel: Channel, where: Selection) -> None:
        self._where = where
        matches = where.matches if where.splits_groups else None
        self._entries = channel.reader().quarantine(matches, where.job_id)

    def page(self, offset: int, limit: int | None) -> list[QuarantineEntry]:
        where = self._where
        if {where.task, where.stage, where.cause, where.fingerprint} == {None}:
            return self._entries.entries(None, offset, limit)
        return self._entries.entries([group.fingerprint for group in self.groups()], offset, limit)

    def groups(self) -> list[Group]:
        found = (
            Group(**dict(oldest), count=count, newest_at=at)
            for oldest, count, at in self._entries.groups()
            if self._where.admits_group(oldest)
        )
        return sorted(found, key=lambda group: group.at)

    def reports(self, groups: list[Group]) -> list[GroupReport]:
        """Add each group's errors and actions. Large ones are sampled, unless one was asked for."""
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
        if group.count == 1:
            return [group]
        only = [group.fingerprint]
        if group.count <= most:
            return self._entries.entries(only, 0, group.count)
        half = most // 2
        oldest = self._entries.entries(only, 0, half)
        return oldest + self._entries.entries(only, group.count - half, half)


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
