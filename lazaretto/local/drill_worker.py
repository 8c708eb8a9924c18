"""Inside a drill's worker: writing down every call as it happens, and dying at the chosen one."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

from lazaretto.local.drill_stopwatch import Stopwatch
from lazaretto.model.position import Position
from lazaretto.model.summary import Derived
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
    """The hooks for the runs of a drill's worker."""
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
