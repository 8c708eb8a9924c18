"""Python's types for times, with the nanoseconds that a Parquet file can hold as well.

Stored outputs name these classes, and are read where pyarrow may not be installed.
"""

import operator
from collections.abc import Callable
from datetime import datetime, time, timedelta
from typing import Any


def _comparison(compare: Callable[[int, int], bool]) -> Any:
    def method(self: Any, other: Any) -> Any:
        if self._base.__eq__(self, other) is True:
            return compare(getattr(self, self._attribute), getattr(other, self._attribute, 0))
        return getattr(self._base, f"__{compare.__name__}__")(self, other)

    return method


class _Nanos:
    """Makes nanoseconds count in comparisons, copies and text. Arithmetic is in microseconds."""

    _base: Any
    _attribute = "nanosecond"

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        # A stored output is rebuilt by calling its class with a value of the base type.
        if args and isinstance(args[0], cls._base):
            args = args[0].__reduce_ex__(4)[1]
        return cls._base.__new__(cls, *args, **fields)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return *self._base.__reduce_ex__(self, protocol)[:2], vars(self)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {self._attribute}={getattr(self, self._attribute)})"

    def __hash__(self) -> int:
        return super().__hash__()

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def _with_digits(self, text: str) -> str:
        """Return `text`, which has six digits after its last point, with three more."""
        end = text.rindex(".") + 7
        return f"{text[:end]}{getattr(self, self._attribute):03}{text[end:]}"


class NanoDatetime(_Nanos, datetime):
    """A `datetime` that also has a `nanosecond`, from 0 to 999."""

    _base = datetime
    nanosecond = 0

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        if timespec == "auto" and self.nanosecond:
            return self._with_digits(super().isoformat(sep, "microseconds"))
        return super().isoformat(sep, timespec)


class NanoTime(_Nanos, time):
    """A `time` that also has a `nanosecond`, from 0 to 999."""

    _base = time
    nanosecond = 0

    def isoformat(self, timespec: str = "auto") -> str:
        if timespec == "auto" and self.nanosecond:
            return self._with_digits(super().isoformat("microseconds"))
        return super().isoformat(timespec)


class NanoTimedelta(_Nanos, timedelta):
    """A `timedelta` that also has `nanoseconds`, from 0 to 999."""

    _base = timedelta
    _attribute = "nanoseconds"
    nanoseconds = 0

    def __str__(self) -> str:
        return self._with_digits(super().__str__() + ("" if self.microseconds else ".000000"))


_SUBCLASSES = {datetime: NanoDatetime, time: NanoTime, timedelta: NanoTimedelta}


def with_nanoseconds(value: datetime | time | timedelta, nanoseconds: int) -> Any:
    """Return `value` with `nanoseconds` beyond its microseconds, or as it is if there are none."""
    if nanoseconds:
        value = _SUBCLASSES[type(value)](value)
        setattr(value, value._attribute, nanoseconds)
    return value
