"""JSON data in words, for someone who does not read JSON."""

from typing import Any


def in_words(value: Any) -> str:
    """On one line, unless a text in it has several."""
    if isinstance(value, dict) and value:
        return "; ".join(f"{name}: {_nested(each)}" for name, each in value.items())
    if isinstance(value, list) and value:
        return ", ".join(map(_nested, value))
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return "(empty)" if value in ("", [], {}) else str(value)


def _nested(value: Any) -> str:
    return f"({in_words(value)})" if value and isinstance(value, dict | list) else in_words(value)
