"""What the command line and Flower need for going through many entries."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from lazaretto.errors import Unavailable
from lazaretto.formatting.records import Flat
from lazaretto.model.events import Action
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine import notes
from lazaretto.quarantine.listing import Listing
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
        """Return which of the entries' fingerprints have notes.

        It does not raise while the store is away, since a list from Redis is still of use then.
        """
        try:
            return Flags(notes.noted(self._catalog.store, (each.fingerprint for each in entries)))
        except Unavailable as error:
            return Flags(set(), f"Notes are not flagged. {error}")

    def pending(self, entries: list[QuarantineEntry]) -> dict[str, Action]:
        """Return, by token, the action that each entry's worker has yet to carry out, if any."""
        ids = {job_id for entry in entries for job_id in (entry.job_id, entry.log_id)}
        inbox = self._catalog.inbox.requests_of_named(ids) if ids else {}
        # A cancel has no place, and takes all that the job and its shards have parked.
        asked = {
            (log_id, place_id): action
            for log_id, items in inbox.items()
            for action in filter(None, (item.request for item in items))
            for place_id in ([None] if action.action == "cancel" else (p.id for p in action.places))
        }
        found = {}
        for entry in entries:
            action = asked.get((entry.log_id, entry.place.id)) or asked.get((entry.job_id, None))
            if action:
                found[entry.token] = action
        return found

    def undecided(self, job_id: str, entries: list[QuarantineEntry]) -> list[QuarantineEntry]:
        """Return a job's entries as they are now, without those that have a pending action."""
        pending = self.pending(entries)
        # A request that has left the inbox since `entries` were read is in the log.
        now = self._catalog.summary(self._catalog.view(job_id).state).entries
        return [entry for entry in now if entry.token not in pending]

    def past_entries(self, job_id: str) -> list[QuarantineEntry]:
        return notes.past_entries(self._catalog, self._catalog.view(job_id))

    def noted_failures(self, records: Iterable[Flat]) -> list[NotedFailure]:
        """Return each failure that parked a job in these records, the latest first."""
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
        """Return the entry after this place, or else the first that was passed over.

        One that has been parked again since the walk has `begun` was not passed over. If it
        counted, retrying each entry in turn would never end.
        """
        here = self._rank(stage, unit)
        later = [entry for entry in self.entries if self._rank(entry.stage, entry.unit) > here]
        passed = [entry for entry in self.entries if entry.at <= begun]
        return next(iter(later + passed), None)
