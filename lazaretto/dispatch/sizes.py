"""How large a message or a result is."""

from typing import Any

from pydantic_core import to_json

# No Redis has a limit below this. One with less room than this counts as full.
SMALL = 2**17


def size_of(value: Any) -> int:
    """About as many bytes as a serializer makes of it."""
    try:
        return len(to_json(value, fallback=repr, bytes_mode="base64"))
    except ValueError:
        return len(repr(value))
