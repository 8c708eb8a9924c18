"""Durable notes to supervisors: look at this job, and perhaps pause or cancel it.

An operator cannot outrun a busy worker to the next slot of a log, and may have no Redis at all.
"""

import uuid
from collections.abc import Iterator

from pydantic import ValidationError

from lazaretto.model.events import Action, Value
from lazaretto.storage.naming import job_key
from lazaretto.storage.store import Store, all_names


class Note(Value):
    name: str
    job_id: str
    request: Action | None = None


class Inbox:
    def __init__(self, store: Store) -> None:
        self._store = store

    def leave(self, job_id: str, request: Action | None = None) -> Note:
        name = f"{job_key(job_id)}.{uuid.uuid4().hex}"
        note = Note(name=name, job_id=job_id, request=request)
        self._store.create(f"inbox/{name}", note.model_dump_json().encode())
        return note

    def remove(self, note: Note) -> None:
        self._store.delete(f"inbox/{note.name}")

    def all(self) -> Iterator[Note]:
        return self._read(all_names(self._store, "inbox"))

    def requests(self, job_id: str) -> list[Note]:
        prefix = f"{job_key(job_id)}."
        names = self._store.names("inbox", after=prefix, limit=50)
        notes = self._read(name for name in names if name.startswith(prefix))
        return [note for note in notes if note.request]

    def _read(self, names: Iterator[str]) -> Iterator[Note]:
        for name in names:
            try:
                yield Note.model_validate_json(self._store.get(f"inbox/{name}") or b"")
            except ValidationError:
                continue  # removed meanwhile, or left for a later release
