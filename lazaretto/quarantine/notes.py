"""Post-mortems, which are stored under the fingerprint of a failure."""

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from lazaretto.formatting.records import Flat
from lazaretto.model import events as ev
from lazaretto.model.state import JobState
from lazaretto.model.summary import STATUS_OF_VERDICT, QuarantineEntry
from lazaretto.quarantine.reports import Note
from lazaretto.storage.backends.base import Store, all_names, overlapped
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.storage.naming import job_key, timed_name

# Release 0.1 left no marker beside a note. So a process looks once into each failure's own folder.
_LOOKED_UP: WeakKeyDictionary[Store, dict[str, bool]] = WeakKeyDictionary()


def keep(store: Store, note: Note) -> None:
    name = f"notes/{note.fingerprint}/{timed_name(note.at)}"
    store.create(name, note.model_dump_json().encode())
    store.create(f"noted/{note.fingerprint}", b"")


def read(store: Store, fingerprint: str) -> list[Note]:
    folder = f"notes/{job_key(fingerprint)}"
    stored = (store.get(f"{folder}/{name}") for name in all_names(store, folder))
    return [Note.model_validate_json(data) for data in stored if data]


def noted(store: Store, fingerprints: Iterable[str]) -> set[str]:
    """Those of them that have a note."""
    if not (wanted := set(fingerprints)):
        return wanted
    marked = wanted.intersection(all_names(store, "noted"))
    known = _LOOKED_UP.setdefault(store, {})
    new = [each for each in wanted - marked if each not in known]
    found = overlapped(store, lambda each: bool(store.names(f"notes/{each}", limit=1)), new)
    known.update(zip(new, found, strict=True))
    return {each for each in wanted if each in marked or known[each]}


def past_entries(catalog: Catalog, log: Log) -> list[QuarantineEntry]:
    """Every entry that a job and its shards have had, released or not, oldest first."""
    stages = log.state.stages.values()
    shards = catalog.views(shard for stage in stages if stage.sharded for shard in stage.children)
    found = [
        entry
        for each in (log, *shards)
        if each.state.last_fingerprint
        for entry in _parkings(each.state, each.reader.flat_records(skim=True))
    ]
    return sorted(found, key=lambda entry: entry.at)


def is_parking(record: Flat) -> bool:
    return record["kind"] == "failure" and record["verdict"] in STATUS_OF_VERDICT


def _parkings(job: JobState, records: Iterable[Flat]) -> Iterator[QuarantineEntry]:
    """As they were listed, with their tokens, but with no count of attempts."""
    for record in filter(is_parking, records):
        yield QuarantineEntry.model_validate(
            ev.Place(**record["place"]).model_dump()
            | {name: record[name] for name in ("cause", "fingerprint", "at")}
            | {
                "job_id": job.public_id,
                "shard": job.id if job.is_shard else None,
                "task": job.task,
                "attempts": 0,
                "detail": record["evidence"]["detail"],
                "status": STATUS_OF_VERDICT[record["verdict"]],
            }
        )
