"""Stored JSON that says more than its data: an object with the key `$lazaretto`.

A value whose types JSON alone would lose is stored as
`{"$lazaretto": ..., "value": data, "types": {...}}`. Some sources' cursors have the key too.
Release 0.1 would take either for plain data. So a record that holds one has a field that 0.1 does
not know, and a worker of that release leaves the job alone.
"""

from typing import Any

MARK = "$lazaretto"
_IN_JSON = f'"{MARK}":'.encode()


def is_marked(data: Any) -> bool:
    return type(data) is dict and MARK in data


def holds_mark(text: bytes) -> bool:
    """Whether this JSON has a marked object anywhere."""
    return _IN_JSON in text


def unmarked(data: Any) -> Any:
    """A stored value as people are shown it: the data without its types."""
    return data["value"] if is_marked(data) else data
