"""The small interface that every object store offers."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")

PAGE = 1000
# No server fails over or is restored in less time than this.
_TRUSTED_SECONDS = 2.0
# A store with a smaller `burst` answers in about the time that a thread takes to start.
_WORTH_A_THREAD = 8


class Patience:
    """How many seconds this process waits for a silent store. It tries that twice."""

    # Nobody waits for a worker, and a slow store is of more use to it than none.
    OF_A_WORKER = 10.0
    seconds = 2.5

    @classmethod
    def as_a_worker(cls) -> None:
        cls.seconds = cls.OF_A_WORKER


class Preceding(NamedTuple):
    """What a new object rests on: one that begins with `head`, and others that only must exist."""

    key: str
    head: bytes
    others: list[str]
    # When the store last showed the first, on the monotonic clock.
    seen_at: float


class Store(Protocol):
    """Objects under `/`-separated keys. Any call may raise `Unavailable`."""

    @property
    def url(self) -> str:
        """The same text for every spelling of this store's address."""

    @property
    def overlap(self) -> int:
        """How many reads are worth making at once."""

    @property
    def burst(self) -> int:
        """How many small reads are worth making at once, when a job is waiting for them."""

    @property
    def packs(self) -> bool:
        """Whether old records are packed into segments."""

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists, atomically and durably. False if it existed.

        False can also mean that this very write went through, and a retry then met it.
        """

    def get(self, key: str) -> bytes | None: ...

    def delete(self, *keys: str) -> None: ...

    def names(self, folder: str, *, after: str = "", limit: int = PAGE) -> list[str]:
        """The first `limit` names of objects directly in `folder` that sort after `after`."""


class Backend(Store, Protocol):
    """A store that a URL names, as opposed to one that wraps another."""

    def clear(self, folder: str) -> None:
        """Delete every object under `folder`, at any depth."""


def is_in_doubt(seen_at: float) -> bool:
    """Whether the store may have gone back in time since that moment on the monotonic clock."""
    return time.monotonic() - seen_at > _TRUSTED_SECONDS


def create_after(store: Store, key: str, data: bytes, earlier: Preceding) -> bool:
    """As `Store.create`, but False too if the store is found to have lost what came earlier.

    A database checks that in the same statement. Any other store is asked first, after a pause.
    """
    if own := getattr(store, "create_after", None):
        return bool(own(key, data, earlier))
    if is_in_doubt(earlier.seen_at) and not (store.get(earlier.key) or b"").startswith(
        earlier.head
    ):
        return False
    return store.create(key, data)


def all_names(store: Store, folder: str, *, after: str = "") -> Iterator[str]:
    while True:
        page = store.names(folder, after=after)
        yield from page
        if len(page) < PAGE:
            return
        after = page[-1]


def at_once(store: Store, *calls: Callable[[], Any]) -> list[Any]:
    """What each call returns. Where that pays, their requests share one round trip."""
    if store.burst < _WORTH_A_THREAD or len(calls) == 1:
        return [call() for call in calls]
    with ThreadPoolExecutor(len(calls) - 1) as threads:
        others = [threads.submit(call) for call in calls[1:]]
        return [calls[0](), *(each.result() for each in others)]


def overlapped(
    store: Store, read: Callable[[T], R], keys: Iterable[T], *, urgent: bool = False
) -> Iterator[R]:
    """`map(read, keys)`, fetching a bounded number ahead where the store rewards that."""
    pending = iter(keys)
    width = store.burst if urgent else store.overlap
    while batch := list(islice(pending, width * 4)):
        if width == 1 or len(batch) < (2 if urgent else 3):
            yield from map(read, batch)
            continue
        # No thread outlives a batch: the caller is often a unit, which is free to fork.
        with ThreadPoolExecutor(width) as threads:
            results = threads.map(read, batch)
        yield from results
