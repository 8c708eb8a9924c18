"""The units that a stage has still to settle."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from lazaretto.errors import SourceChanged, UsageError
from lazaretto.model.events import Cursor, Place
from lazaretto.model.state import Stage, Trouble
from lazaretto.tasks.masking import Masker, storable
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.repeats import Repeats
from lazaretto.tasks.run import Run
from lazaretto.tasks.sources.base import Entry, Source
from lazaretto.tasks.sources.keys import as_repeat, first_key
from lazaretto.tasks.sources.positional import Positional

GONE = "This unit cannot be found where it was in the source. Patch, supply or skip it."

_LONGEST_KEY = 2000
# How far past its old place a unit that was set aside is looked for.
_SEARCH = 10_000


@dataclass(frozen=True, slots=True)
class Pending:
    place: Place
    entry: Entry[Any]
    # The stage's cursor once this unit is settled.
    cursor: Cursor
    landmark: str | None = None


class Feed:
    """First the units that were set aside and have been released, then those after the cursor.

    Whatever goes wrong in the source is charged to its position, not to a unit.
    """

    def __init__(self, run: Run, stage: str, items: Iterable[Any], options: StageOptions) -> None:
        self._run, self._stage, self._items, self._options = run, stage, items, options
        self._known = run.state.stages.get(stage) or Stage(first=0, last=0)
        self.cursor, self.total = self._known.cursor, self._known.total
        self._troubles = run.state.troubles_in(stage)

    def __iter__(self) -> Iterator[Pending]:
        released = [each for each in self._troubles if each.before and not each.fate]
        with self._in_source():
            source, reference = self._open(again=bool(released))
            # First, so that a change is noticed before any unit is taken from the source.
            entries = self._read(source, self.cursor.position, changed=self._known.misaligned)
            repeats = Repeats(self._run, self._stage, counting=self._counts_keys(source))
        for trouble in released:
            with self._in_source():
                found = self._find(source, trouble)
            yield Pending(trouble.place.model_copy(update={"mark": None}), found, self.cursor)
        holes = {each.place.unit for each in self._troubles}
        while True:
            with self._in_source():
                if (entry := next(entries, None)) is None:
                    return
                number = self.cursor.unit + 1
                entry = repeats.checked(_checked(entry), number)
            self.cursor = Cursor(unit=number, source=reference, position=entry.cursor)
            self.total = self.total and max(self.total, number)
            place = Place(
                part="unit", stage=self._stage, unit=number, key=entry.key, mark=entry.mark
            )
            yield Pending(place, entry, self.cursor, entry.mark if number - 1 in holes else None)

    def _counts_keys(self, source: Source[Any]) -> bool:
        """An iterable is read from its start each time, and so counts its own."""
        return bool(self._options.key) and not isinstance(source, Positional)

    def _in_source(self) -> AbstractContextManager[None]:
        self._run.show_progress(self._stage, self.total)
        place = Place(part="source", stage=self._stage, unit=self.cursor.unit + 1)
        return self._run.at(place, self._options)

    def _open(self, *, again: bool) -> tuple[Source[Any], str]:
        items, key, was = self._items, self._options.key, self.cursor.source
        source = items if isinstance(items, Source) else Positional(items, again=again)
        source = source.keyed_by(key) if key else source
        reference = Masker().text(source.reference)
        if was and not source.resumes(was):
            same_kind = was.split()[0] == reference.split()[0]
            if not (self._known.misaligned and same_kind):
                raise SourceChanged(f"The source was {was}, and is now {reference}.")
        if not was:
            self.cursor = Cursor(source=reference)
        if self.total is None:
            self.total = source.total()
        return source, reference

    def _read(self, source: Source[Any], position: Any, *, changed: bool) -> Iterator[Entry[Any]]:
        return iter(
            source.read_changed(position)
            if changed and position is not None
            else source.read(position)
        )

    def _find(self, source: Source[Any], trouble: Trouble) -> Entry[Any]:
        assert trouble.before and trouble.place.key is not None
        key = trouble.place.key
        entries = self._read(source, trouble.before.position, changed=self._known.accepted)
        nearby, gone = map(_checked, islice(entries, _SEARCH)), Entry(key, None, 0, fault=GONE)
        first = next(nearby, gone)
        if first.mark is None:
            found = next(
                (e for e in chain([first], nearby) if e.key in (key, first_key(key))), gone
            )
        else:
            found = first if first.mark == trouble.mark or self._mended(trouble, nearby) else gone
        return (
            as_repeat(found, key) if key != found.key == first_key(key) else replace(found, key=key)
        )

    def _mended(self, trouble: Trouble, following: Iterator[Entry[Any]]) -> bool:
        """Whether an item that differs stands between the neighbours of the old one."""
        if trouble.landmark:
            distance, mark = trouble.landmark
            return [entry.mark for entry in islice(following, distance - 1, distance)] == [mark]
        return sum(1 for _ in following) == self.cursor.unit - (trouble.place.unit or 0)


def _checked(entry: Entry[Any]) -> Entry[Any]:
    """With its key fit to store, and its cursor as a resume would see it."""
    if not isinstance(entry, Entry) or not isinstance(entry.key, str) or entry.cursor is None:
        raise UsageError("A source must yield Entry(key, item, cursor), with a text key.")
    if len(entry.key) > _LONGEST_KEY:
        raise UsageError(f"A key may have {_LONGEST_KEY} characters; this has {len(entry.key)}.")
    try:
        position = from_json(to_json(entry.cursor))
    except PydanticSerializationError:
        position = None
    if position != entry.cursor:
        raise UsageError("A source's cursor must be JSON data: text, numbers, lists and dicts.")
    return replace(entry, key=storable(entry.key), cursor=position)
