"""What a source yields."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)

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
