"""What the command line and Flower need for going through many entries."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from lazaretto.errors import Unavailable
from lazaretto.formatting.records import Flat
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine import notes
from lazaretto.quarantine.listing import Filter, Listing
from lazaretto.quarantine.queue import Quarantine
from lazaretto.quarantine.reports import GroupReport, Note


class Flags(NamedTuple):
    """The fingerprints that have notes. If the store could not tell, `problem` says why."""

    noted: set[str]
    problem: str = ""


class NotedFailure(NamedTuple):
    """A failure that a job is or was parked by, with the notes that are kept on it."""

    fingerprint: str
    detail: str
    notes: list[Note]


class Triage:
    """Queries for the command line and Flower, kept out of `Quarantine`'s public API."""

    def __init__(self, queue: Quarantine) -> None:
        self._queue = queue
        self._catalog = queue._catalog

    def listing(self, **where: Any) -> Listing:
        return self._queue._listing(**where)

    def groups(self, offset: int, limit: int | None, **where: Any) -> list[GroupReport]:
        listing = self.listing(**where)
        return listing.reports(listing.groups()[offset:][:limit])

    def flags(self, entries: Iterable[QuarantineEntry]) -> Flags:
        """A list that comes from Redis is still of use while the store is away."""
        try:
            return Flags(notes.noted(self._catalog.store, (each.fingerprint for each in entries)))
        except Unavailable as error:
            return Flags(set(), f"Notes are not flagged. {error}")

    def with_tokens(self, tokens: dict[str, str], **where: Any) -> list[QuarantineEntry]:
        """Those that are still in quarantine. Each token comes with its job's id."""
        found = [entry for entry in self._queue.list(**where) if entry.token in tokens]
        # A job's log, from which its pages are made, may be ahead of the list.
        missing = tokens.keys() - {entry.token for entry in found}
        logs = self._catalog.views({tokens[token] for token in missing})
        ahead = (entry for log in logs for entry in self._catalog.summary(log.state).entries)
        unlisted = {entry.token: entry for entry in ahead if entry.token in missing}
        return [*found, *filter(Filter(**where).matches, unlisted.values())]

    def undecided(self, job_id: str, entries: list[QuarantineEntry]) -> list[QuarantineEntry]:
        """A job's entries, without those for which a request waits for its worker."""
        asked = {
            (log_id, place.id)
            for log_id in {entry.log_id for entry in entries}
            for item in self._catalog.inbox.requests(log_id)
            if item.request
            for place in item.request.places
        }
        # A request that has left the inbox since `entries` were read is in the log.
        now = self._catalog.summary(self._catalog.view(job_id).state).entries
        return [entry for entry in now if (entry.log_id, entry.place.id) not in asked]

    def past_entries(self, job_id: str) -> list[QuarantineEntry]:
        return notes.past_entries(self._catalog, self._catalog.view(job_id))

    def noted_failures(self, records: Iterable[Flat]) -> list[NotedFailure]:
        """Of a job with these records, the latest first."""
        details: dict[str, str] = {}
        for record in reversed([*filter(notes.is_parking, records)]):
            details.setdefault(record["fingerprint"], record["evidence"]["detail"])
        return [NotedFailure(*each, self._queue.notes(each[0])) for each in details.items()]


class Walk:
    """A job's entries in the order of its stages and units, as an operator goes through them."""

    def __init__(self, entries: list[QuarantineEntry], stages: list[str]) -> None:
        self._stages = {name: number for number, name in enumerate(stages)}
        self.entries = sorted(entries, key=lambda entry: self._rank(entry.stage, entry.unit))

    def _rank(self, stage: str | None, unit: int | None) -> tuple[int, int]:
        return self._stages.get(stage or "", len(self._stages)), unit or 0

    def after(self, stage: str | None, unit: int | None, begun: datetime) -> QuarantineEntry | None:
        """The next one, or else the first that was passed over.

        One that has been parked again since the walk has `begun` was not passed over. If it
        counted, retrying each entry in turn would never end.
        """
        here = self._rank(stage, unit)
        later = [entry for entry in self.entries if self._rank(entry.stage, entry.unit) > here]
        passed = [entry for entry in self.entries if entry.at <= begun]
        return next(iter(later + passed), None)
