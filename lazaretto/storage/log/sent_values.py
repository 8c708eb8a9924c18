"""The values that have been sent to a job, for its `wait_for`.

There is one object for each name, created only if it is absent. A timeout competes for the same
object, so a value is either taken by the job or refused to its sender.
"""

from datetime import datetime
from typing import Any

from lazaretto.errors import Rejected
from lazaretto.model import records
from lazaretto.model.events import Value
from lazaretto.storage.log.reader import LogReader
from lazaretto.storage.naming import short_hash


class SentValue(Value):
    """A value as JSON data, or else the fact that the job has stopped waiting for one."""

    name: str
    who: str
    at: datetime
    why: str = ""
    value: Any = None
    timed_out: bool = False


class SentValues:
    """Those of one job."""

    def __init__(self, reader: LogReader) -> None:
        self._store = reader.store
        self._folder = reader.sent_folder

    def has(self, name: str) -> bool:
        return self._store.get(self._key(name)) is not None

    def get(self, name: str) -> SentValue | None:
        if (data := self._store.get(self._key(name))) is None:
            return None
        if (fields := records.checked_fields(data)) is None:
            raise Rejected(
                f'The value that was sent for "{name}" is damaged. Give it again by supplying '
                "the output of its entry in quarantine."
            )
        return SentValue.model_validate(fields)

    def offer(self, sent: SentValue) -> SentValue:
        """Returns the one that counts, which is `sent` unless another was first."""
        data = records.with_checksum(sent.model_dump(exclude_defaults=True))
        return (
            sent if self._store.create(self._key(sent.name), data) else self.get(sent.name) or sent
        )

    def _key(self, name: str) -> str:
        return f"{self._folder}/{short_hash(name)}"
