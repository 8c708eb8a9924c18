"""Inside a drill's worker: timing the job's own code, without our work or the machine's load."""

import builtins
import functools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from typing import IO, Any, Literal

from lazaretto.sources.base import Source
from lazaretto.tasks.job import Job
from lazaretto.tasks.outputs import Outputs

# The job function between its stages, or an iterable that it gave to a map. None is all the rest.
Account = Literal["outside", "source"] | None


class Stopwatch:
    """Times the thread that runs a job. Each pool process of a drill has one."""

    def __init__(self) -> None:
        self._thread = 0
        self._account: Account = None
        self._seconds = defaultdict[str, float](float)
        self._read_at = 0.0
        self._starved = 0.0
        self._statistics: IO[bytes] | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        """Time this thread from now on."""
        self._thread = threading.get_native_id()
        with suppress(OSError):  # only Linux has it
            self._statistics = open("/proc/thread-self/schedstat", "rb")  # noqa: SIM115
        self._starved = self._seconds_starved()
        self._read_at = time.monotonic()

    def _seconds_starved(self) -> float:
        """How long the thread has been ready to run while others had the cores."""
        file = self._statistics
        return int(os.pread(file.fileno(), 100, 0).split()[1]) / 1e9 if file else 0

    def lap(self) -> dict[str, float]:
        """The seconds of each account since the last lap, and those spent `starved` of a core."""
        with self._lock:
            self._switch(self._account)
            seconds = {**self._seconds}
            self._seconds.clear()
        return seconds

    def _switch(self, account: Account) -> None:
        # The clock is read first and last, so that this method's own time is in no account.
        with self._lock:
            passed = time.monotonic() - self._read_at
            waited = self._seconds_starved() - self._starved
            self._starved += waited
            self._seconds["starved"] += waited
            if self._account:
                self._seconds[self._account] += max(0, passed - waited)
            self._account = account
            self._read_at = time.monotonic()

    @contextmanager
    def _counting(self, account: Account) -> Iterator[None]:
        before = self._account
        if account == before or threading.get_native_id() != self._thread:
            yield
            return
        self._switch(account)
        try:
            yield
        finally:
            self._switch(before)

    def calls(self, account: Account, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, with the time of its calls counted to `account`."""

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._counting(account):
                return fn(*args, **kwargs)

        return call

    def reads(self, account: Account, read: Callable[..., Iterable[Any]]) -> Callable[..., Any]:
        """As `calls`, and also the time that its result takes to give each item."""

        def call(*args: Any) -> Iterator[Any]:
            with self._counting(account):
                return self._each(account, iter(read(*args)))

        return call

    def _each(self, account: Account, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._counting(account):
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    def items(self, items: Iterable[Any]) -> Iterable[Any]:
        """A map's items, timed if it is the job's own code that makes them."""
        if type(items).__module__.startswith("lazaretto."):
            return items
        if isinstance(items, Source):
            vars(items)["read"] = self.reads("source", items.read)
            return items
        read = self.reads("source", lambda: items)
        if isinstance(items, Iterator):
            # A map uses up the rest of these two kinds, and of no other.
            return islice(read(), None) if isinstance(items, islice | takewhile) else read()
        if isinstance(items, list | tuple | range | set | frozenset | str | bytes):
            return items
        size = {"__len__": lambda _: len(items)} if isinstance(items, Sized) else {}
        timed: Iterable[Any] = type("Timed", (), {"__iter__": lambda _: read(), **size})()
        return timed

    def leave_out_our_work(self) -> None:
        """From now on, in this process: stages, the reading of their outputs, and all imports."""
        for name, method in [*vars(Job).items()]:
            if callable(method) and not name.startswith("_"):
                setattr(Job, name, self.calls(None, method))
        Outputs.read = self.reads(None, Outputs.read)  # type: ignore[method-assign]
        builtins.__import__ = self.calls(None, builtins.__import__)
