"""`Source`, the base class of all sources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Protocol, Self, TypeVar
from zlib import crc32

from lazaretto.errors import Poison
from lazaretto.evidence.masking import could_be_masked
from lazaretto.sources.entry import Entry
from lazaretto.sources.keys import LEFT_BEHIND, SeenKeys, as_repeat, with_key
from lazaretto.sources.rejects import Rejects

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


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

    def _unwatched(self) -> "Source[T_co]":
        """This source for a stage to read as its items. See `Outputs`."""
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
        """As an argument, a source counts by what it is of. Its items are not read for that."""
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
        """As `read` or `read_changed`, for a stage, which knows the keys of its finished units."""
        return self.read_changed(cursor) if changed else self.read(cursor)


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
        if not isinstance(self._source, BuiltIn):
            return super().resume(cursor, earlier, changed=changed)
        # The stage knows only the new keys, which mean nothing to the source.
        entries = self._source.resume(cursor, lambda recent: (), changed=changed)
        if not self.can_move:
            return self._all_altered(entries)
        return self._unseen(entries, SeenKeys(earlier(recent=False)))

    def _unseen(self, entries: Iterator[Entry[T]], earlier: SeenKeys) -> Iterator[Entry[T]]:
        for entry in entries:
            keyed = with_key(entry, self._key)
            if keyed.key not in earlier:
                yield keyed
            # It is a row that has moved, or else another with the same key. A person can tell.
            elif keyed.key != entry.key and not entry.cursor.get(LEFT_BEHIND):
                yield as_repeat(keyed, f"{keyed.key} (again {crc32(entry.key.encode())})")
