"""Stored JSON that says more than its data: an object with the key `$lazaretto`.

A value whose types JSON alone would lose is stored as
`{"$lazaretto": ..., "value": data, "types": {...}}`. Some sources' cursors have the key too.
Release 0.1 would take either for plain data. So a record that holds one has a field that 0.1 does
not know, and a worker of that release leaves the job alone.
"""

from typing import Any

TAG = "$lazaretto"
_IN_JSON = f'"{TAG}":'.encode()


def is_tagged(data: Any) -> bool:
    return type(data) is dict and TAG in data


def holds_tag(text: bytes) -> bool:
    """Whether this JSON has a tagged object anywhere."""
    return _IN_JSON in text


def untagged(data: Any) -> Any:
    """A stored value as people are shown it: the data without its types."""
    return data["value"] if is_tagged(data) else data
