"""Says which jobs or entries an operator means, and pages and groups those entries."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from lazaretto.dispatch.channel import Channel
from lazaretto.errors import Refused
from lazaretto.evidence.masking import Masker
from lazaretto.model.search import folded, has_words
from lazaretto.model.state import JobState, State
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.reports import ErrorCount, Group, GroupReport, pick, verbs


@dataclass(frozen=True)
class Selection:
    """Says which entries or jobs a list or an action is for. All that is given must match.

    Attributes:
        job_id: the whole id of one job. Its entries include those of its shards and children.
        unit, stage, token: pick among a job's entries.
        task, cause: whole names, as `stage` is.
        fingerprint: the start of one.
        job: a part of a job's id.
        search: words, each of which is a part of the task's name, the stage's name or the job's id.
        loose: lets `task` and `stage` be parts of names. It is for lists, and never for actions.
        state, task_part: for jobs, their state and a part of their task's name.
        ids, tokens: the jobs that someone has seen, or the entries, each with its job's id.
        until, count: the time of the newest entry that someone has seen, and how many there were.
    """

    job_id: str | None = None
    unit: int | None = None
    stage: str | None = None
    token: str | None = None
    task: str | None = None
    cause: str | None = None
    fingerprint: str | None = None
    job: str | None = None
    search: str | None = None
    loose: bool = False
    state: State | None = None
    task_part: str | None = None
    ids: Sequence[str] | None = None
    tokens: Mapping[str, str] | None = None
    until: datetime | None = None
    count: int | None = None

    @property
    def splits_groups(self) -> bool:
        """Whether some entries of one fingerprint may match and others not."""
        given = self.job_id, self.unit, self.token, self.tokens, self.until
        return bool(self.job or self.search) or any(each is not None for each in given)

    def admits_group(self, entry: QuarantineEntry) -> bool:
        """Say whether what `entry` shares with all of its fingerprint matches."""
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
        """Say whether `entry` is meant. The caller has already gone by `job_id`."""
        ids = f"{entry.job_id} {entry.shard or ''}"
        everything = f"{entry.task} {entry.stage or ''} {ids}"
        return (
            self.unit in (None, entry.unit)
            and self.token in (None, entry.token)
            and (self.tokens is None or entry.token in self.tokens)
            and (self.until is None or entry.at <= self.until)
            and _holds(ids, self.job)
            and self.admits_group(entry)
            and (not self.search or has_words(everything, self.search))
        )

    def matching(self, job: JobState, entries: list[QuarantineEntry]) -> list[QuarantineEntry]:
        """Return those of a job's entries that match. Raises `Refused` if there is none."""
        if found := [*filter(self.matches, entries)]:
            return found
        if not entries:
            what = f"Task {job.task_id} is" if job.task_id else f"Job {job.id} is {job.name}, and"
            raise Refused(f"{what} not in quarantine.{job.who_acted_last}")
        now = f"Job {job.id} is in quarantine for {_places(entries)}."
        if self.token or self.tokens is not None:
            raise Refused(f"The entry that you saw has changed or gone.{job.who_acted_last} {now}")
        raise _pick_one(f"There is no such entry. {now}", entries[0])

    def one(self, job: JobState, entries: list[QuarantineEntry]) -> QuarantineEntry:
        """Return the one entry of a job that is meant. Raises `Refused` if that is not clear."""
        chosen = self.matching(job, entries)
        if self.unit is None:  # A parked entry comes before a deferred or skipped one.
            chosen = [entry for entry in chosen if entry.status == "parked"] or chosen
        # Shards that are parked by the same thing, such as a set-up, are taken in turn.
        if len({(entry.job_id, entry.place.id) for entry in chosen}) > 1:
            raise _pick_one(f"Job {job.id} is in quarantine for {_places(chosen)}.", chosen[0])
        return chosen[0]


def _holds(text: str | None, part: str | None) -> bool:
    return not part or folded(part) in folded(text or "")


def _places(entries: list[QuarantineEntry]) -> str:
    more = [f"and {len(entries) - 10} more"] if len(entries) > 10 else []
    return "; ".join([Masker().text(str(entry.place)) for entry in entries[:10]] + more)


def _pick_one(fault: str, example: QuarantineEntry) -> Refused:
    error = Refused(f"{fault} Say which entry you mean.")
    error.add_note(f"Pick one with --unit and --stage, as in: {pick(example)}")
    return error


# How many entries are read for the errors of several groups, and at least for those of each.
SAMPLE = 1000
_LEAST_SAMPLE = 20


class EntryList:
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

    def page_of_groups(self, offset: int, limit: int | None) -> list[GroupReport]:
        return self.reports(self.groups()[offset:][:limit])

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
