"""What a source is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from lazaretto.errors import Poison
from lazaretto.evidence.masking import Masker

T_co = TypeVar("T_co", covariant=True)


@dataclass(slots=True)
class Entry(Generic[T_co]):
    """An item, its unique `key`, and the JSON `cursor` from which the items after it are read.

    An entry with a `fault` is a poison unit, for that reason, and its function is not called.
    """

    key: str
    item: T_co
    cursor: Any
    fault: str | None = None
    # The type that a patch must become, where `item` is not yet of it.
    due: Any = Any
    # A digest of the item, from a source in which another item can come to have this place.
    mark: str | None = None


class Source(ABC, Generic[T_co]):
    """Items that can be read again from a cursor, by another process on another day."""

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
        from lazaretto.sources.keys import Rekeyed  # which builds on this module

        return Rekeyed(self, key)

    def total(self) -> int | None:
        """How many items there are, if that is cheap to find out."""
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

    def resume(self, cursor: Any, earlier: EarlierKeys, *, changed: bool) -> Iterator[Entry[T_co]]:
        """As `read` or `read_changed`, for a stage, which knows what it has had."""
        return self.read_changed(cursor) if changed else self.read(cursor)

    def notice(self, cursor: Any) -> str:
        """What operators should know of how the items up to `cursor` were read."""
        return ""
