"""Durable messages to supervisors: look at this job, and perhaps pause or cancel it.

An operator cannot outrun a busy worker to the next slot of a log, and may have no Redis at all.
"""

import time
import uuid
from collections.abc import Iterable, Iterator

from pydantic import ValidationError

from lazaretto.model.events import Action, Value
from lazaretto.storage.backends.base import Store, all_names
from lazaretto.storage.naming import job_key

_ABOUT = ".about-"
_LISTED = 50
# Supervisors poll this object, since a listing costs twelve times as much as a read on S3.
_BELL = "inbox-bell/rung"
# They list the inbox once more in the round after a ring, which is at least this much later.
_RING_COVERS_SECONDS = 0.5


class InboxItem(Value):
    """A reminder to look at a job, or with `request` an operator's action on it."""

    name: str
    job_id: str
    request: Action | None = None

    def encoded(self) -> bytes:
        """Return the item as it is stored. As in a record, fields at their default are left out."""
        return self.model_dump_json(exclude_defaults=True).encode()

    @property
    def occasion(self) -> int:
        """The record that the request responds to, or 0."""
        return int(self.name.partition(_ABOUT)[2] or 0)


class Inbox:
    """Lives in the store, so that it outlasts Redis."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._rung_at = -_RING_COVERS_SECONDS

    def leave(self, job_id: str, request: Action | None = None) -> InboxItem:
        name = f"{job_key(job_id)}.{uuid.uuid4().hex}"
        item = InboxItem(name=name, job_id=job_id, request=request)
        self._store.create(f"inbox/{name}", item.encoded())
        # An operator is waiting, so an earlier ring that may have been answered will not do.
        self._ring(anew=bool(request and request.request))
        return item

    def leave_first(self, job_id: str, request: Action, occasion: int) -> bool:
        """Leave the one request that responds to a record. False if another is there."""
        name = _name_about(job_id, occasion)
        data = InboxItem(name=name, job_id=job_id, request=request).encoded()
        # The client may have retried a write whose reply was lost, so the occupant can be ours.
        left = self._store.create(f"inbox/{name}", data) or self._store.get(f"inbox/{name}") == data
        self._ring()
        return left

    def _ring(self, *, anew: bool = False) -> None:
        if (now := time.monotonic()) - self._rung_at >= _RING_COVERS_SECONDS or anew:
            self._store.create(_BELL, b"")
            self._rung_at = now

    def has_rung(self) -> bool:
        return self._store.get(_BELL) is not None

    def answer_bell(self) -> bool:
        """Say whether an item has been left since the last call."""
        if not self.has_rung():
            return False
        self._store.delete(_BELL)
        return True

    def request_about(self, job_id: str, occasion: int) -> Action | None:
        items = self._read(iter([_name_about(job_id, occasion)]))
        return next((item.request for item in items), None)

    def holds(self, item: InboxItem) -> bool:
        return item in self._read(iter([item.name]))

    def remove(self, item: InboxItem) -> None:
        self._store.delete(f"inbox/{item.name}")

    def all(self) -> Iterator[InboxItem]:
        return self._read(all_names(self._store, "inbox"))

    def reminded(self) -> list[str]:
        """Return the jobs that have an item, from one listing where their ids are plain."""
        names = {name.partition(".")[0]: name for name in all_names(self._store, "inbox")}
        hashed = self._read(name for key, name in names.items() if key.startswith("~"))
        return [key for key in names if not key.startswith("~")] + [i.job_id for i in hashed]

    def requests(self, job_id: str) -> list[InboxItem]:
        prefix = f"{job_key(job_id)}."
        names: list[str] = []
        while True:
            listed = self._store.names("inbox", after=max([prefix, *names[-1:]]), limit=_LISTED)
            names += (ours := [name for name in listed if name.startswith(prefix)])
            if len(ours) < _LISTED:
                return [item for item in self._read(iter(names)) if item.request]

    def requests_of_named(self, job_ids: Iterable[str]) -> dict[str, list[InboxItem]]:
        """Return, by one listing, the requests of each of these jobs that has any item."""
        names = [*all_names(self._store, "inbox")]
        found = {}
        for job_id in job_ids:
            prefix = f"{job_key(job_id)}."
            if ours := [name for name in names if name.startswith(prefix)]:
                items = self._read(iter(ours))
                found[job_id] = [item for item in items if item.request and item.job_id == job_id]
        return found

    def _read(self, names: Iterator[str]) -> Iterator[InboxItem]:
        for name in names:
            try:
                yield InboxItem.model_validate_json(self._store.get(f"inbox/{name}") or b"")
            except ValidationError:
                continue  # removed meanwhile, or left for a later release


def _name_about(job_id: str, occasion: int) -> str:
    return f"{job_key(job_id)}{_ABOUT}{occasion}"
