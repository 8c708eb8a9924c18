"""Reading a source that a user may have written, and checking its entries."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from lazaretto.errors import UsageError
from lazaretto.evidence.masking import storable
from lazaretto.sources.base import BuiltIn, EarlierKeys, Source
from lazaretto.sources.entry import LONGEST_KEY, Entry


def read_from(source: Source[Any], cursor: Any, *, changed: bool) -> Iterator[Entry[Any]]:
    """With `changed`, an operator has accepted that the source differs from its checkpoint."""
    if changed and cursor is not None:
        return iter(source.read_changed(cursor))
    return iter(source.read(cursor))


def resumed(
    source: Source[Any], cursor: Any, earlier: EarlierKeys, *, changed: bool
) -> Iterator[Entry[Any]]:
    """As `read_from`, for a stage, which knows the keys of its finished units."""
    if isinstance(source, BuiltIn):
        return iter(source.resume(cursor, earlier, changed=changed and cursor is not None))
    return read_from(source, cursor, changed=changed)


def checked(entry: Entry[Any]) -> Entry[Any]:
    """With its key fit to store, and its cursor as a resume would see it."""
    if not isinstance(entry, Entry) or not isinstance(entry.key, str) or entry.cursor is None:
        raise UsageError(
            "A source must yield Entry(key, item, cursor), with a text key and a cursor that is "
            "not None."
        )
    if len(entry.key) > LONGEST_KEY:
        raise UsageError(
            f"A key may have {LONGEST_KEY} characters, and this one has {len(entry.key)}. Use a "
            "shorter one, such as a hash."
        )
    try:
        cursor = from_json(to_json(entry.cursor))
    except PydanticSerializationError:
        cursor = None
    if cursor != entry.cursor:
        raise UsageError("A source's cursor must be JSON data: text, numbers, lists and dicts.")
    key = storable(entry.key)
    return Entry(key, entry.item, cursor, entry.fault, entry.due, entry.mark, entry._inherited)
