"""Defines how a record, and a value in it, look when they are stored.

A record is an event with its place in the log. A value whose types JSON alone would lose is tagged:
it is stored as `{"$lazaretto": ..., "value": data}`, with some of the keys `types`, `typed` and
`unset`. Some sources' cursors have the key `$lazaretto` too.
"""

import hashlib
import re
from datetime import datetime
from typing import Any

from pydantic import Field, ValidationError
from pydantic_core import from_json, to_json

from lazaretto.errors import CorruptLog, NewerFormat
from lazaretto.model.events import Checkpoint, Damaged, Event, Value, within

FORMAT = 2

# The envelope is the same in every format, so that damage is never taken for a newer format.
_OPEN = b'{"sha256":"'
_MIDDLE = b'","body":'
_CLOSE = b"}\n"
_DIGEST = slice(len(_OPEN), len(_OPEN) + 64)
_BODY = _DIGEST.stop + len(_MIDDLE)
_FORMAT_AT = _BODY + len(b'{"format":')
_MID_RUN = re.compile(rb'\{"format":\d+,"seq":\d+,"kind":"(?:checkpoint|intent|inner)"')


class Record(Value):
    """One event as it is stored: numbered, signed with its writer, and chained to the last."""

    seq: int
    at: datetime
    by: str
    version: str | None = None
    # Tells our own write, whose reply was lost, from an equal one by somebody else.
    writer: str
    prev: str = ""
    snapshot: int = 0
    event: Event
    format: int = Field(default=FORMAT, exclude=True)

    @property
    def follows(self) -> int:
        """Return the number of the record that `prev` is the hash of."""
        return self.event.sound if isinstance(self.event, Damaged) else self.seq - 1

    def flat(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_defaults=True)
        event = fields.pop("event")
        return {"seq": self.seq, "kind": self.event.kind, **fields, **event}

    def lines(self) -> list[dict[str, Any]]:
        """Return the record for people, with each event that it holds as a record of its own.

        Those that left the job with its owner have `in_place`.
        """
        events = within(self.event)
        if len(events) == 1 and events[0] is self.event:
            return [self.flat()]
        header = self.model_dump(exclude_defaults=True, exclude={"event"})
        held: dict[str, Any] = dict.fromkeys(("beside", "failure", "in_place"), True)
        held["steps"] = {"__all__": {"in_place"}}
        found = []
        for event in events:
            fields = event.model_dump(exclude_defaults=True, exclude=held)
            if isinstance(self.event, Checkpoint) and event is not self.event:
                fields["in_place"] = True
            found.append({"seq": self.seq, "kind": event.kind, **header, **fields})
        return found


_HEADER = Record.model_fields.keys() - {"event"}


def with_checksum(fields: dict[str, Any]) -> bytes:
    return wrap(to_json({"format": FORMAT, **fields}))


def wrap(body: bytes) -> bytes:
    return b"".join((_OPEN, hashlib.sha256(body).hexdigest().encode(), _MIDDLE, body, _CLOSE))


def body_of(stored: bytes) -> bytes:
    return stored[_BODY : -len(_CLOSE)]


def is_mid_run(stored: bytes) -> bool:
    """Return whether only an owner writes such a record, and it leaves the job with them."""
    return _MID_RUN.match(stored, _BODY) is not None


def digest(stored: bytes) -> str:
    return stored[_DIGEST].decode()


def head(of_digest: str) -> bytes:
    """Return the bytes that the record with this digest begins with."""
    return _OPEN + of_digest.encode()


def checked_fields(data: bytes) -> dict[str, Any] | None:
    """Return the stored fields, or None if the bytes are not what was written."""
    if data != wrap(body := body_of(data)):
        return None
    fields: dict[str, Any] = from_json(body)
    if (found := fields.pop("format")) > FORMAT:
        raise NewerFormat(
            f"This job's log has format {found}, and this release reads up to {FORMAT}. "
            "Upgrade Lazaretto."
        )
    return fields


def encode(record: Record) -> bytes:
    return with_checksum(record.flat())


def decode(seq: int, data: bytes | None) -> Record:
    if data is None:
        raise CorruptLog(seq, "is missing")
    fields = checked_fields(data)
    if fields is None:
        raise CorruptLog(seq, "does not match its checksum")
    if fields["seq"] != seq:
        raise CorruptLog(seq, f"is a copy of record {fields['seq']}")
    header = {name: fields.pop(name) for name in _HEADER & fields.keys()}
    header["format"] = int(data[_FORMAT_AT : data.index(b",", _FORMAT_AT)])
    try:
        return Record.model_validate({**header, "event": fields})
    except ValidationError:
        raise NewerFormat(
            f"Record {seq} of this job's log uses something that this release does not know. "
            "Upgrade Lazaretto."
        ) from None


TAG = "$lazaretto"


def is_tagged(data: Any) -> bool:
    return type(data) is dict and TAG in data


def untagged(data: Any) -> Any:
    """Return a stored value as people are shown it: the data without its types."""
    return data["value"] if is_tagged(data) else data
