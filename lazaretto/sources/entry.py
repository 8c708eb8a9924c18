"""What a source yields."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


@dataclass(slots=True)
class Entry(Generic[T_co]):
    """One item of a source.

    Attributes:
        key: tells it from the source's other items.
        item: what the stage's function is given.
        cursor: JSON data from which the items after this one are read.
        fault: why it is a poison unit. The stage's function is then not called.
    """

    key: str
    item: T_co
    cursor: Any
    fault: str | None = None
    # The type that a patch must become, where `item` is not yet of it.
    due: Any = Any
    # A checksum of the item, from a source in which another item can come to have this place.
    mark: str | None = None
    # In a redo, what has been decided for it.
    _inherited: Any = field(default=None, repr=False)
