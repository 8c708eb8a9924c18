"""Defines `Source` and `Entry`, and does what all sources have in common.

That is giving entries their keys, checking what a user's own source yields, and the file of failed
rows that `failures --rows` writes and the same source can read.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice, repeat
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar
from uuid import UUID
from zlib import crc32

from pydantic_core import PydanticSerializationError, from_json, to_json

from lazaretto.errors import Poison, UsageError
from lazaretto.evidence.masking import could_be_masked, storable
from lazaretto.storage.scratch import ScratchTables
from lazaretto.values.annotations import type_name
from lazaretto.values.copies import digests_and_copies

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")

LONGEST_KEY = 2000


@dataclass(slots=True)
class Entry(Generic[T_co]):
    """One item of a source, as `Source.read` yields it.

    Attributes:
        key: A string of up to 2,000 characters that is unique in the source. It becomes the unit's
            key.
        item: The value that the stage's function gets.
        cursor: JSON data, other than `None`, from which `Source.read` yields exactly the entries
            after this one. It is stored in the checkpoint.
        fault: Why the item is malformed, if it is. It is then a poison unit, and the stage's
            function is not called.
        due: The type to convert an operator's patched input to. Set it if a malformed `item` is not
            of the type that the stage's function expects.
        mark: A checksum of the item. Set it if keys are positions, so that Lazaretto notices when a
            different item has taken this position.
    """

    key: str
    item: T_co
    cursor: Any
    fault: str | None = None
    due: Any = Any
    mark: str | None = None
    # In a redo, what has been decided for it.
    _inherited: Any = field(default=None, repr=False)


# The most items in a block.
BLOCK_SIZE = 1000


@dataclass
class Block:
    """Items that follow one another in a source of ours, none of which is malformed.

    An `Entry` costs more than many a unit does, so one is made only for an item that needs it.

    Attributes:
        items: a list, or an iterator if reading an item runs the user's code.
        keys: theirs, fit to store. A list unless they are positions.
        entry: makes the entry at an index, given its item as the source gave it.
        may_read_ahead: whether an iterator's items may be taken before their turn.
    """

    items: Iterable[Any]
    keys: Iterable[str]
    entry: Callable[[int, Any], Entry[Any]]
    may_read_ahead: bool = True

    def entries(self) -> Iterator[Entry[Any]]:
        return map(self.entry, count(), self.items)

    def digests_and_copies(self) -> tuple[list[str], list[Any]]:
        """Return the digest of each item in the list, and a copy to give to `original`."""
        assert isinstance(self.items, list)
        return digests_and_copies(self.items)

    def original(self, copy: Any) -> Any:
        """Return an item as it was when its copy was taken."""
        return copy


def positions_from(number: int) -> Iterator[str]:
    """Return the keys of a block whose first item has this position."""
    return map(str, count(number))


class InBlocks(Generic[T]):
    """Iterates over the entries of a source that reads some of them in blocks."""

    def __init__(self, pieces: Iterator[Entry[T] | Block]) -> None:
        self._pieces = pieces
        self._rest: Iterator[Entry[T]] = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Entry[T]:
        while not (entry := next(self._rest, None)):
            if isinstance(piece := next(self._pieces), Entry):
                return piece
            self._rest = piece.entries()
        return entry


def pieces_of(entries: Iterator[Entry[T]]) -> Iterator[Entry[T] | Block]:
    """Return what is left of a reading, with any blocks whole. Read each before the next."""
    return chain(entries._rest, entries._pieces) if isinstance(entries, InBlocks) else entries


# The column with each row's error. A source leaves it out, and knows such a file by it.
ERROR_COLUMN = "lazaretto_error"


class Rejects(NamedTuple):
    """The content of a file of failed rows, and its format as a file's extension."""

    form: str
    content: bytes


def pair_with_errors(
    rows: Iterable[tuple[T, str]], errors: Mapping[str, list[str]]
) -> list[tuple[T, str]] | None:
    """Return each row that has failed with its error, or None if one of them is missing.

    Each row comes with its checksum, by which `errors` are listed. Equal rows take them in order.
    """
    left = {checksum: [*each] for checksum, each in errors.items()}
    wanted = sum(map(len, left.values()))
    failed = ((row, left[checksum].pop(0)) for row, checksum in rows if left.get(checksum))
    found = [*islice(failed, wanted)]
    return found if len(found) == wanted else None


# In a cursor: the source is through its order, and looks for rows that moved behind the cursor.
LEFT_BEHIND = "left_behind"
# One statement for many keys takes half the time of one for each.
_KEYS_IN_A_STATEMENT = 100


class SeenKeys:
    """Counts keys in a temporary file, so that a million units take no more memory than ten."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._db = ScratchTables("seen (key BLOB PRIMARY KEY, times INT) WITHOUT ROWID")
        self._calls = 0
        insert = "INSERT OR IGNORE INTO seen VALUES (?, 1)"
        self._db.executemany(insert, ((key.encode(),) for key in keys))

    def __contains__(self, key: str) -> bool:
        found = self._db.execute("SELECT 1 FROM seen WHERE key = ?", (key.encode(),))
        return found.fetchone() is not None

    def count(self, key: str) -> int:
        """Note one more use of `key`, and return how many there have been."""
        upsert = (
            "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET times = max(times, 1) + 1"
        )
        self._db.execute(upsert, (key.encode(),))
        (times,) = self._db.execute("SELECT times FROM seen WHERE key = ?", (key.encode(),))
        return int(times[0])

    def add_if_all_new(self, keys: list[str]) -> bool:
        """Note one use of each key, unless any has had one. Return whether that was done."""
        # A negative count stands for one use, and says which call has noted it.
        self._calls += 1
        encoded = [*map(str.encode, keys)]
        added = 0
        for start in range(0, len(keys), _KEYS_IN_A_STATEMENT):
            some = encoded[start : start + _KEYS_IN_A_STATEMENT]
            insert = f"INSERT OR IGNORE INTO seen VALUES (?2, ?1){', (?, ?1)' * (len(some) - 1)}"
            added += self._db.execute(insert, [-self._calls, *some]).rowcount
        if added < len(keys):
            rows = zip(encoded, repeat(-self._calls))
            self._db.executemany("DELETE FROM seen WHERE key = ? AND times = ?", rows)
        return added == len(keys)

    def unique(self, entries: Iterator[Entry[T]]) -> Iterator[Entry[T]]:
        for entry in entries:
            times = self.count(entry.key)
            yield entry if times == 1 else as_repeat(entry, f"{entry.key} (again {times})")


def as_repeat(entry: Entry[T], key: str) -> Entry[T]:
    """Make a poison unit of an entry whose key an earlier one had.

    It would share that one's idempotency key.
    """
    fault = f"An earlier unit has the key {entry.key!r} too. Skip this unit, or make key= unique."
    return replace(entry, key=key, fault=fault)


def first_key(key: str) -> str:
    """Return the key that `key` is a repeat of, or else `key`."""
    return re.sub(r" \(again \d+\)$", "", key)


def is_real(key: str) -> bool:
    """Return whether `key` is an item's own, and not made up for a malformed or repeated one."""
    return not key.startswith("#") and first_key(key) == key


def with_key(entry: Entry[T], key: Callable[[Any], object]) -> Entry[T]:
    """Return the entry with the key that `key=` gives it.

    An item that has no key is a poison unit, and not the end of its source.
    """
    return _with_found_key(entry, (None, entry.fault) if entry.fault else _key_of(key, entry.item))


def _key_of(key: Callable[[Any], object], item: Any) -> tuple[str | None, str | None]:
    """Return an item's key, or else why it has none."""
    try:
        if isinstance(value := key(item), str | int | UUID):
            return storable(str(value)), None
        return None, f"key= must return text, an int or a UUID, but returned a {type_name(value)}."
    except UsageError as error:
        return None, str(error)
    except Exception as error:
        return None, f"key= raised {type(error).__name__}: {error}"


def _with_found_key(entry: Entry[T], found: tuple[str | None, str | None]) -> Entry[T]:
    key = f"#{entry.key}" if found[0] is None else found[0]
    return Entry(key, entry.item, entry.cursor, found[1], entry.due, entry.mark, entry._inherited)


class Source(ABC, Generic[T_co]):
    """The base class for an input that `job.map` can resume in.

    To write your own source, implement `read`. The other methods are optional. You can also iterate
    over a source outside a stage, where a malformed item raises `Poison`.

    Example:
        ```python
        class Tickets(sources.Source):
            def read(self, cursor):
                for ticket in helpdesk.tickets(after_id=cursor):
                    yield sources.Entry(key=str(ticket.id), item=ticket, cursor=ticket.id)
        ```
    """

    # Whether each item is made anew from stored data, so that a copy of it is as good.
    _makes_rows = False
    # Whether keys are positions; and then whether reading on from a cursor notices any change
    # before it.
    _is_by_position = False
    _checks_all_before = True

    @property
    def reference(self) -> str:
        """Names the kind of source and then its input, such as `"csv orders.csv"`.

        It is stored with the cursor, with credentials masked. If it differs at a resume, the job is
        parked as `source_changed`. Defaults to the name of the class.
        """
        return type(self).__qualname__

    def resumes(self, reference: str) -> bool:
        """Return whether this source can continue from a cursor stored under `reference`.

        By default that is so if `reference` equals this source's own.
        """
        return could_be_masked(reference, self.reference)

    @abstractmethod
    def read(self, cursor: Any) -> Iterator[Entry[T_co]]:
        """Yield the entries after `cursor`, in the same order on every call.

        A resume calls this in another process, perhaps days later, so it must not rely on anything
        that an earlier call left in memory.

        Args:
            cursor: The `cursor` of the last finished entry, or `None` to start from the beginning.

        Raises:
            SourceChanged: The input has changed, so that the cursor no longer fits.
        """

    def read_changed(self, cursor: Any) -> Iterator[Entry[T_co]]:
        """Yield the entries after `cursor` in an input that has changed.

        This is called instead of `read` once `read` has raised `SourceChanged` and an operator has
        run `lazaretto quarantine accept`. By default it calls `read`.
        """
        return self.read(cursor)

    def keyed_by(self, key: Callable[[Any], object]) -> "Source[T_co]":
        """Return this source with `key(item)` as each entry's key. A stage's `key=` calls this."""
        return _Rekeyed(self, key)

    def total(self) -> int | None:
        """Return the number of items, for progress bars, or `None` if counting them is slow."""
        return None

    def _estimated_total(self, cursor: Any) -> int | None:
        """Return about how many items there are, for a forecast, where `total` does not say.

        It may take some seconds. `cursor` is any of the stage's, or None.
        """
        return None

    def _unwatched(self) -> "Source[T_co]":
        """Return this source for a stage to read as its items. See `Outputs`."""
        return self

    def _as_begun_in_format_1(self) -> Self:
        """Return this source as a stage that release 0.1 or 0.2 began has to go on reading it."""
        return self

    def _rejects(self, errors: Mapping[str, list[str]], cursor: Any) -> Rejects | None:
        """Return a file in the source's own format, of the rows with these marks and their errors.

        There is none if the source has no format, or lacks one of the rows by now. `cursor` is any
        of the stage's, or None.
        """
        return None

    def _digested_as(self) -> str:
        """Return what stands for this source in a digest. Its items are not read for that."""
        return self.reference

    def __iter__(self) -> Iterator[T_co]:
        """Iterate over the items outside a stage. A malformed item raises `Poison`."""
        for entry in self.read(None):
            if entry.fault:
                raise Poison(entry.fault)
            yield entry.item

    def __repr__(self) -> str:
        return f"<{self.reference}>"


class EarlierKeys(Protocol):
    """Returns the keys of the units that earlier runs finished. Reading them all is slow."""

    def __call__(self, *, recent: bool) -> Iterable[str]: ...


class BuiltIn(Source[T_co]):
    """The base of Lazaretto's own sources, which can do more than the public interface."""

    # Whether an item can move to another place in the order while a stage runs.
    can_move = False
    _makes_rows = True

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[T_co]]:
        """Read on from a stage's cursor, knowing the keys of the stage's finished units."""
        return read_from(self, cursor, changed=changed)


class Wrapped(BuiltIn[T]):
    """Another source, with the same reference and cursors, whose entries a subclass alters."""

    def __init__(self, source: Source[T]) -> None:
        self._source = source
        self.can_move = isinstance(source, BuiltIn) and source.can_move

    @abstractmethod
    def _altered(self, entry: Entry[T]) -> Entry[T]: ...

    @property
    def reference(self) -> str:
        return self._source.reference

    def resumes(self, reference: str) -> bool:
        return self._source.resumes(reference)

    def total(self) -> int | None:
        return self._source.total()

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        return self._all_altered(self._source.read(cursor))

    def read_changed(self, cursor: Any) -> Iterator[Entry[T]]:
        return self._all_altered(self._source.read_changed(cursor))

    def _all_altered(self, entries: Iterator[Entry[T]]) -> Iterator[Entry[T]]:
        return (self._altered(entry) for entry in entries)


class _Rekeyed(Wrapped[T]):
    """Another source, with the keys that `key=` gives."""

    def __init__(self, source: Source[T], key: Callable[[Any], object]) -> None:
        super().__init__(source)
        self._key = key

    def _altered(self, entry: Entry[T]) -> Entry[T]:
        return with_key(entry, self._key)

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[T]]:
        # The stage knows only the new keys, which mean nothing to the source.
        entries = resumed(self._source, cursor, lambda recent: (), changed=changed)
        if self.can_move:
            return self._unseen(entries, SeenKeys(earlier(recent=False)))
        return InBlocks(self._keyed(pieces_of(entries)))

    def _keyed(self, pieces: Iterator[Entry[T] | Block]) -> Iterator[Entry[T] | Block]:
        for piece in pieces:
            if not isinstance(piece, Block):
                yield self._altered(piece)
                continue
            found = [*map(partial(_key_of, self._key), piece.items)]
            keys = [key for key, _ in found if key is not None and len(key) <= LONGEST_KEY]
            if len(keys) < len(found):
                yield from map(_with_found_key, piece.entries(), found)
            else:
                yield replace(piece, keys=keys, entry=partial(_rekeyed, piece.entry, keys))

    def _unseen(self, entries: Iterator[Entry[T]], earlier: SeenKeys) -> Iterator[Entry[T]]:
        for entry in entries:
            keyed = with_key(entry, self._key)
            if keyed.key not in earlier:
                yield keyed
            # It is a row that has moved, or else another with the same key. A person can tell.
            elif keyed.key != entry.key and not entry.cursor.get(LEFT_BEHIND):
                yield as_repeat(keyed, f"{keyed.key} (again {crc32(entry.key.encode())})")


def _rekeyed(entry: Callable[[int, T], Entry[T]], keys: list[str], index: int, item: T) -> Entry[T]:
    return _with_found_key(entry(index, item), (keys[index], None))


def read_from(source: Source[Any], cursor: Any, *, changed: bool) -> Iterator[Entry[Any]]:
    """Return a source's entries after `cursor`.

    With `changed`, an operator has accepted that the source differs from its checkpoint.
    """
    if changed and cursor is not None:
        return iter(source.read_changed(cursor))
    return iter(source.read(cursor))


def resumed(
    source: Source[Any], cursor: Any, earlier: EarlierKeys, *, changed: bool
) -> Iterator[Entry[Any]]:
    """Return the entries after a stage's cursor, knowing the keys of its finished units."""
    if isinstance(source, BuiltIn):
        return iter(source.resume(cursor, earlier, changed=changed and cursor is not None))
    return read_from(source, cursor, changed=changed)


def checked_entry(entry: Entry[Any]) -> Entry[Any]:
    """Return the entry with its key fit to store, and its cursor as a resume would see it."""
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
