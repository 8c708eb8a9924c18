"""Helps an operator through many entries: notes on failures, pending actions, and what is next."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lazaretto.errors import Unavailable
from lazaretto.formatting.records import Flat
from lazaretto.model import events as ev
from lazaretto.model.events import Action
from lazaretto.model.state import JobState
from lazaretto.model.summary import STATUS_OF_VERDICT, QuarantineEntry, whose_entry
from lazaretto.quarantine.reports import Note
from lazaretto.storage.backends.base import Store, all_names, overlapped
from lazaretto.storage.catalog import Catalog, shards_of
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import job_key, timed_name

# Release 0.1 left no marker beside a note. So a process looks once into each failure's own folder.
_LOOKED_UP: WeakKeyDictionary[Store, dict[str, bool]] = WeakKeyDictionary()


def keep_note(store: Store, note: Note) -> None:
    name = f"notes/{note.fingerprint}/{timed_name(note.at)}"
    store.create(name, note.model_dump_json().encode())
    store.create(f"noted/{note.fingerprint}", b"")


def read_notes(store: Store, fingerprint: str) -> list[Note]:
    folder = f"notes/{job_key(fingerprint)}"
    stored = (store.get(f"{folder}/{name}") for name in all_names(store, folder))
    return [Note.model_validate_json(data) for data in stored if data]


def noted(store: Store, fingerprints: Iterable[str]) -> set[str]:
    """Return those of these fingerprints that have a note."""
    if not (wanted := set(fingerprints)):
        return wanted
    marked = wanted.intersection(all_names(store, "noted"))
    known = _LOOKED_UP.setdefault(store, {})
    new = [each for each in wanted - marked if each not in known]
    found = overlapped(store, lambda each: bool(store.names(f"notes/{each}", limit=1)), new)
    known.update(zip(new, found, strict=True))
    return {each for each in wanted if each in marked or known[each]}


def past_entries(log: Log) -> list[QuarantineEntry]:
    """Return every entry that a job and its shards have had, released or not, oldest first."""
    found = [
        entry
        for each in (log, *shards_of(log))
        if each.state.last_fingerprint
        for entry in _parkings(each.state, each.reader.flat_records(skim=True))
    ]
    return sorted(found, key=lambda entry: entry.at)


def is_parking(record: Flat) -> bool:
    return record["kind"] == "failure" and record["verdict"] in STATUS_OF_VERDICT


def _parkings(job: JobState, records: Iterable[Flat]) -> Iterator[QuarantineEntry]:
    """Yield the entries that these records made, with their tokens but no count of attempts."""
    for record in filter(is_parking, records):
        yield QuarantineEntry.model_validate(
            ev.Place(**record["place"]).model_dump()
            | {name: record[name] for name in ("cause", "fingerprint", "at")}
            | whose_entry(job)
            | {
                "attempts": 0,
                "detail": record["evidence"]["detail"],
                "status": STATUS_OF_VERDICT[record["verdict"]],
            }
        )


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
    """Tells which entries have notes, and which have an action that is pending."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def flags(self, entries: Iterable[QuarantineEntry]) -> Flags:
        """Return which of the entries' fingerprints have notes.

        It does not raise while the store is away, since a list from Redis is still of use then.
        """
        try:
            return Flags(noted(self._catalog.store, (each.fingerprint for each in entries)))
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

    def noted_failures(self, records: Iterable[Flat]) -> list[NotedFailure]:
        """Return each failure that parked a job in these records, the latest first."""
        details: dict[str, str] = {}
        for record in reversed([*filter(is_parking, records)]):
            details.setdefault(record["fingerprint"], record["evidence"]["detail"])
        store = self._catalog.store
        return [NotedFailure(*each, read_notes(store, each[0])) for each in details.items()]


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
