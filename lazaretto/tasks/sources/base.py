"""What a source is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from lazaretto.tasks.masking import Masker

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Entry(Generic[T_co]):
    """An item, its unique `key`, and the JSON `cursor` from which the items after it are read.

    An entry with a `fault` is a poison unit, for that reason, and its function is not called.
    """

    key: str
    item: T_co
    cursor: Any
    fault: str | None = None


class Source(ABC, Generic[T_co]):
    """Items that can be read again from a cursor, by another process on another day."""

    # True if its keys are final, so that a stage's `key=` is not applied to them.
    keyed = False

    @property
    def reference(self) -> str:
        """Names the input. It is kept with the cursor, with credentials masked."""
        return type(self).__qualname__

    def resumes(self, reference: str) -> bool:
        """Whether a cursor from the source with that reference means anything to this one."""
        return reference == Masker().text(self.reference)

    @abstractmethod
    def read(self, cursor: Any) -> Iterator[Entry[T_co]]:
        """The entries after `cursor`, or all of them for None."""

    def total(self) -> int | None:
        """How many items there are, if that is cheap to find out."""
        return None

    def __iter__(self) -> Iterator[T_co]:
        return (entry.item for entry in self.read(None))

    def __repr__(self) -> str:
        return f"<{self.reference}>"
