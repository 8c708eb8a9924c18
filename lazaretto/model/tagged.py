"""Stored JSON that says more than its data: an object with the key `$lazaretto`.

A value whose types JSON alone would lose is stored as
`{"$lazaretto": ..., "value": data}`, with some of the keys `types`, `typed` and `unset`. Some
sources' cursors have the key too.
"""

from typing import Any

TAG = "$lazaretto"


def is_tagged(data: Any) -> bool:
    return type(data) is dict and TAG in data


def untagged(data: Any) -> Any:
    """A stored value as people are shown it: the data without its types."""
    return data["value"] if is_tagged(data) else data
