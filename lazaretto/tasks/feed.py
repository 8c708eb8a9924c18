"""The units that a stage has still to settle."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.model.events import Cursor, Place
from lazaretto.tasks.masking import Masker, storable
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run import Run
from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.sources.keys import SeenKeys, key_of
from lazaretto.tasks.sources.positional import Positional

_LONGEST_KEY = 2000


@dataclass(frozen=True, slots=True)
class Pending:
    place: Place
    entry: Entry[Any]
    # The stage's cursor once this unit is settled.
    cursor: Cursor


class Feed:
    """Whatever goes wrong in the source is charged to its position, not to a unit."""

    def __init__(self, run: Run, stage: str, items: Iterable[Any], options: StageOptions) -> None:
        self._run, self._stage, self._items, self._options = run, stage, items, options
        known = run.state.stages.get(stage)
        self.cursor = known.cursor if known else Cursor()
        self.total = known.total if known else None

    def __iter__(self) -> Iterator[Pending]:
        entries = self._entries()
        while True:
            number = self.cursor.unit + 1
            self._run.show_progress(self._stage, self.total)
            with self._run.at(Place(part="source", stage=self._stage, unit=number), self._options):
                if (entry := next(entries, None)) is None:
                    return
                key, position = _checked(entry)
            self.cursor = Cursor(unit=number, source=self.cursor.source, position=position)
            if self.total is not None:
                self.total = max(self.total, number)
            place = Place(part="unit", stage=self._stage, unit=number, key=key)
            yield Pending(place, entry, self.cursor)

    def _entries(self) -> Iterator[Entry[Any]]:
        items, key = self._items, self._options.key
        source = items if isinstance(items, Source) else Positional(items, key)
        reference = Masker().text(source.reference)
        if self.cursor.source and not source.resumes(self.cursor.source):
            raise SourceChanged(f"The source was {self.cursor.source}, and is now {reference}.")
        self.cursor = self.cursor.model_copy(update={"source": reference})
        if self.total is None:
            self.total = source.total()
            self._run.show_progress(self._stage, self.total)
        entries = iter(source.read(self.cursor.position))
        if key and source is items and not source.keyed:
            keyed = (e if e.fault else replace(e, key=key_of(key, e.item)) for e in entries)
            entries = SeenKeys().unique(keyed)
        yield from entries


def _checked(entry: Entry[Any]) -> tuple[str, Any]:
    """Its key, and its cursor as a resume would see it."""
    if not isinstance(entry, Entry) or not isinstance(entry.key, str) or entry.cursor is None:
        raise UsageError("A source must yield Entry(key, item, cursor), with a text key.")
    if len(entry.key) > _LONGEST_KEY:
        raise UsageError(
            f"A key may have {_LONGEST_KEY} characters, and this has {len(entry.key)}."
        )
    try:
        position = from_json(to_json(entry.cursor))
    except PydanticSerializationError:
        position = None
    if position != entry.cursor:
        raise UsageError("A source's cursor must be JSON data: text, numbers, lists and dicts.")
    return storable(entry.key), position
