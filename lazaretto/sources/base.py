"""What a source is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar
from zlib import crc32

from lazaretto.errors import Poison
from lazaretto.evidence.masking import Masker
from lazaretto.sources.entry import Entry
from lazaretto.sources.keys import LEFT_BEHIND, SeenKeys, as_repeat, with_key

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Source(ABC, Generic[T_co]):
    """Items that can be read again from a cursor, by another process on another day."""

    # Whether each item is made anew from stored data, so that a copy of it is as good.
    _makes_rows = False
    # Where keys are positions: whether reading on from a cursor notices any change before it.
    _checks_all_before = True

    @property
    def reference(self) -> str:
        """The kind of source and then the input. It is kept with the cursor, credentials masked."""
        return type(self).__qualname__

    def resumes(self, reference: str) -> bool:
        """Whether a cursor from the source with that reference means anything to this one."""
        return reference == Masker().text(self.reference)

    @abstractmethod
    def read(self, cursor: Any) -> Iterator[Entry[T_co]]:
        """The entries after `cursor`, or all of them for None."""

    def read_changed(self, cursor: Any) -> Iterator[Entry[T_co]]:
        """As `read`, once an operator has accepted what made that raise `SourceChanged`."""
        return self.read(cursor)

    def keyed_by(self, key: Callable[[Any], object]) -> "Source[T_co]":
        """This source with the keys that a stage's `key=` gives."""
        return _Rekeyed(self, key)

    def total(self) -> int | None:
        """How many items there are, if that is cheap to find out."""
        return None

    def _unwatched(self) -> "Source[T_co]":
        """This source for a stage to read as its items. See `Outputs`."""
        return self

    def _key_and_mark(self, cursor: Any) -> tuple[str, str] | None:
        """Those of the entry that has this cursor, if the cursor tells."""
        return None

    def __iter__(self) -> Iterator[T_co]:
        """The items, outside a stage. There a malformed one can only be an error."""
        for entry in self.read(None):
            if entry.fault:
                raise Poison(entry.fault)
            yield entry.item

    def __repr__(self) -> str:
        return f"<{self.reference}>"


class EarlierKeys(Protocol):
    """The keys of the units that earlier runs have settled. Reading them all takes a while."""

    def __call__(self, *, recent: bool) -> Iterable[str]: ...


class BuiltIn(Source[T_co]):
    """What our own sources can do beyond the public interface."""

    # Whether an item can move to another place in the order while a stage runs.
    can_move = False
    _makes_rows = True

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[T_co]]:
        """As `read` or `read_changed`, for a stage, which knows what it has had."""
        return self.read_changed(cursor) if changed else self.read(cursor)

    def notice(self, cursor: Any) -> str:
        """What operators should know of how the items up to `cursor` were read."""
        return ""


class _Rekeyed(BuiltIn[T]):
    """Another source, with the keys that `key=` gives."""

    def __init__(self, source: Source[T], key: Callable[[Any], object]) -> None:
        self._source = source
        self._key = key
        self.can_move = isinstance(source, BuiltIn) and source.can_move

    @property
    def reference(self) -> str:
        return self._source.reference

    def total(self) -> int | None:
        return self._source.total()

    def read(self, cursor: Any) -> Iterator[Entry[T]]:
        return self._rekeyed(self._source.read(cursor))

    def read_changed(self, cursor: Any) -> Iterator[Entry[T]]:
        return self._rekeyed(self._source.read_changed(cursor))

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[T]]:
        if not (self.can_move and isinstance(self._source, BuiltIn)):
            return super().resume(cursor, earlier, changed=changed)
        # The stage knows only the new keys, which mean nothing to the source.
        entries = self._source.resume(cursor, lambda recent: (), changed=changed)
        return self._unseen(entries, SeenKeys(earlier(recent=False)))

    def _unseen(self, entries: Iterator[Entry[T]], earlier: SeenKeys) -> Iterator[Entry[T]]:
        for entry in entries:
            keyed = with_key(entry, self._key)
            if keyed.key not in earlier:
                yield keyed
            # It is a row that has moved, or else another with the same key. A person can tell.
            elif keyed.key != entry.key and not entry.cursor.get(LEFT_BEHIND):
                yield as_repeat(keyed, f"{keyed.key} (again {crc32(entry.key.encode())})")

    def _rekeyed(self, entries: Iterator[Entry[T]]) -> Iterator[Entry[T]]:
        return (with_key(entry, self._key) for entry in entries)
