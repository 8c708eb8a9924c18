"""Runs inside a drill's worker: writes down every call as it happens, and dies at the chosen one.

It times the job's own code, without our work or the machine's load.
"""

import builtins
import functools
import math
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import IO, Any, Literal

from lazaretto.model.position import Position
from lazaretto.model.summary import Derived
from lazaretto.sources.base import Source
from lazaretto.tasks.job import Job
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.run.hooks import between
from lazaretto.tasks.run.ownership import OwnedLog
from lazaretto.tasks.unit import current_unit
from lazaretto.worker.pool.recorder import Recorder


class Plan(Derived):
    """When to die: at a share of the first stage of known size, or else at the `call`th unit."""

    share: float | None = None
    stage: str | None = None
    call: int | None = None


class Seen(Derived):
    """One line of the trace. A `move` is to a `part` of the job."""

    what: Literal["start", "end", "move", "kill"]
    at: float
    part: str = ""
    # The id of the log, which for a shard or a child is its own.
    log: str = ""
    stage: str = ""
    # The numbers of a call's units, and what tells each from all others in the drill.
    numbers: list[int] = []
    units: list[str] = []
    shares_checkpoints: bool = False
    # Seconds since this process's last line: in the job function between its stages, in the job's
    # own iterables, and waiting for a core.
    outside: float = 0
    source: float = 0
    starved: float = 0


class Trace:
    """A file that the worker adds to before each call, and that the drill reads."""

    def __init__(self, folder: Path) -> None:
        self._lines = folder / "trace"
        self.plan = folder / "plan"

    def add(self, **facts: Any) -> None:
        with self._lines.open("ab", buffering=0) as file:
            file.write(
                Seen(at=time.monotonic(), **facts).model_dump_json(exclude_defaults=True).encode()
                + b"\n"
            )

    def begin(self, plan: Plan) -> None:
        self._lines.write_bytes(b"")
        self.plan.write_text(plan.model_dump_json())

    def read(self) -> list[Seen]:
        return [
            Seen.model_validate_json(line) for line in self._lines.read_bytes().split(b"\n")[:-1]
        ]


def observer(trace: Trace) -> type[Recorder]:
    """Return the hooks for the runs of a drill's worker."""
    stopwatch = Stopwatch()
    stopwatch.leave_out_our_work()

    def add(**facts: Any) -> None:
        trace.add(**facts, **stopwatch.lap())

    class Observer(Recorder):
        _total: int | None = None
        _started: set[str] | None = None

        def started(self, owned: OwnedLog) -> None:
            self._job_id = owned.log.state.id
            stopwatch.start()

        def job_function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
            return stopwatch.calls("outside", fn)

        def items_for(self, stage: str, items: Iterable[Any]) -> Iterable[Any]:
            return stopwatch.items(items)

        def moved(self, position: Position) -> None:
            super().moved(position)
            self._shares_checkpoints = position.shared
            self._total = (
                position.progress.total if position.progress.stage == position.place.stage else None
            )
            add(what="move", part=position.place.part)

        def close(self) -> None:
            super().close()
            add(what="move", part="idle")

        def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
            def facts() -> dict[str, Any]:
                batch = current_unit().batch
                names = [f"{unit.job_id}/{unit.stage}/{unit.key}" for unit in batch]
                return {
                    "log": self._job_id,
                    "stage": batch[0].stage,
                    "numbers": [u.number for u in batch],
                    "units": names,
                }

            def before() -> None:
                now = facts()
                if self._is_the_one(now):
                    trace.plan.unlink(missing_ok=True)
                    add(what="kill", shares_checkpoints=self._shares_checkpoints, **now)
                    os.killpg(0, signal.SIGKILL)
                add(what="start", **now)

            return between(before, fn, lambda: add(what="end", **facts()))

        def _is_the_one(self, now: dict[str, Any]) -> bool:
            try:
                plan = Plan.model_validate_json(trace.plan.read_bytes())
            except FileNotFoundError:
                return False
            if plan.call:
                if self._started is None:
                    self._started = {unit for each in trace.read() for unit in each.units}
                self._started.update(now["units"])
                return len(self._started) >= plan.call
            if plan.share is None or plan.stage not in (None, now["stage"]):
                return False
            total = self._total or 0
            return (total > 1 or bool(plan.stage and total)) and now["numbers"][-1] >= first_after(
                plan.share, total
            )

    return Observer


def first_after(share: float, total: int) -> int:
    return min(total, math.floor(total * share + 1e-9) + 1)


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
        """Return how long the thread has been ready to run while others had the cores."""
        file = self._statistics
        return int(os.pread(file.fileno(), 100, 0).split()[1]) / 1e9 if file else 0

    def lap(self) -> dict[str, float]:
        """Return each account's seconds since the last lap, and those spent `starved` of a core."""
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
        """Wrap `fn` so that the time of its calls is counted to `account`."""

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._counting(account):
                return fn(*args, **kwargs)

        return call

    def reads(self, account: Account, read: Callable[..., Iterable[Any]]) -> Callable[..., Any]:
        """Wrap `read` so that its calls, and the giving of each item, are counted to `account`."""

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
        """Return a map's items, timed if it is the job's own code that makes them."""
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
        """Stop counting stages, the reading of their outputs, and all imports, in this process."""
        for name, method in [*vars(Job).items()]:
            if callable(method) and not name.startswith("_"):
                setattr(Job, name, self.calls(None, method))
        Outputs.read = self.reads(None, Outputs.read)  # type: ignore[method-assign]
        builtins.__import__ = self.calls(None, builtins.__import__)
