"""Refusing a `zip` that would pair outputs with the wrong items, since some units were skipped."""

import gc
from collections.abc import Iterator
from itertools import count, repeat, zip_longest
from operator import length_hint
from types import FrameType
from typing import Any, Generic, TypeVar

from lazaretto.errors import UsageError

T = TypeVar("T")


def may_zip(caller: FrameType) -> bool:
    """The search for a zip takes a pass over the heap, so only code that names one pays for it."""
    return not {"zip", "zip_longest"}.isdisjoint(caller.f_code.co_names)


class ZipCheck(Generic[T]):
    """Iterates over a stage's outputs, having looked at what it is being zipped with."""

    def __init__(self, outputs: Iterator[T], stage: str, size: int, skipped: set[str]) -> None:
        self._outputs = outputs
        self._stage = stage
        self._size = size
        self._skipped = skipped
        self._has_looked = not skipped

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if not self._has_looked:
            self._has_looked = True
            # Python tells an iterator nothing of its consumer. A zip holds its own in a tuple.
            for partners in (each for each in gc.get_referrers(self) if type(each) is tuple):
                is_zip = any(type(by) in (zip, zip_longest) for by in gc.get_referrers(partners))
                if is_zip and not self._keeps_step(partners):
                    raise UsageError(
                        f'Stage "{self._stage}" has skipped units, so zip would pair its outputs '
                        "with the wrong items. Its .items() gives each output with its unit's key."
                    )
        return next(self._outputs)

    def _keeps_step(self, partners: tuple[Any, ...]) -> bool:
        for place, each in enumerate(partners):
            if isinstance(each, ZipCheck):
                fits = each._size == self._size and each._skipped in (set(), self._skipped)
            else:
                # Those that come before this one have given their first item already.
                size = length_hint(each, -2) + (place < partners.index(self))
                fits = size == self._size or isinstance(each, count | repeat)
            if not fits:
                return False
        return True
