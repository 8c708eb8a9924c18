"""Reporting how far this worker's runs have come, and what they are doing."""

import time
from datetime import UTC, datetime, timedelta
from weakref import WeakKeyDictionary

from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.model.position import FIRST_CALL, RUNNING, Position
from lazaretto.model.summary import Progress, Running
from lazaretto.worker.ipc.folder import Ticket
from lazaretto.worker.ipc.slot import Slot
from lazaretto.worker.monitor.watchdog import Watch, Watchdog

# What a run is doing, its unit if it has one, and since when on the monotonic clock, if we know.
_Doing = tuple[str, int | None, float | None]
# A run passes through its source and its own code all the time, which is worth no mention.
_WORTH_TELLING_SECONDS = 1.0
# A report is repeated, since a supervisor may have replaced it with what it had read earlier.
_REPEAT_LEASES = 3


class ProgressReporter:
    """Reports from the monitor, so that no unit waits for Redis or the result backend."""

    def __init__(self, dispatcher: Dispatcher, watchdog: Watchdog) -> None:
        self._dispatcher = dispatcher
        self._watchdog = watchdog
        self._reported: WeakKeyDictionary[Watch, tuple[Progress, list[_Doing]]]
        self._reported = WeakKeyDictionary()
        self._repeated_at = time.monotonic()

    def report(self) -> None:
        if time.monotonic() - self._repeated_at > _REPEAT_LEASES * self._dispatcher.lease_seconds:
            self._repeated_at = time.monotonic()
            self._reported.clear()
        for watch in self._watchdog.running():
            position = watch.position
            if not position or position.place.part == "delivery":
                continue
            header = watch.slot.header
            progress = position.progress
            if header.unit:
                told = {"unit_done": header.unit_done, "unit_total": header.unit_total}
                progress = progress.model_copy(update=told)
            doing = _doing(position, watch.slot)
            is_between = position.place.part == "code" and not position.shard_of
            shown = progress.between_stages() if is_between else progress
            if (shown, doing) != (before := self._reported.get(watch)):
                with watch.slot.locked():
                    if not header.closed:
                        running = [*map(_running, doing)]
                        self._dispatcher.index.put_progress(watch.ticket.job_id, shown, running)
                        if not before or shown != before[0]:
                            self._tell_celery(watch.ticket, position.shard_of, progress)
                self._reported[watch] = shown, doing

    def _tell_celery(self, ticket: Ticket, shard_of: str | None, progress: Progress) -> None:
        if shard_of:
            self._dispatcher.show_shards(shard_of)
        else:
            self._dispatcher.results.show_progress(
                ticket.job_id, ticket.task, ticket.worker, progress
            )


def _doing(position: Position, slot: Slot) -> list[_Doing]:
    place = position.place
    since = slot.header.since
    if position.counting:
        pairs = slot.counters[FIRST_CALL:].tolist()
        calls = [
            (began / 1000, unit)
            for unit, began in zip(pairs[::2], pairs[1::2], strict=True)
            if unit
        ]
        units = [(f"unit {unit}", unit, began) for began, unit in sorted(calls)]
        alone = slot.counters[RUNNING]
        return [*units] or ([(f"unit {alone}", alone, None)] if alone else [])
    if place.part != "unit":
        is_slow = time.monotonic() - since > _WORTH_TELLING_SECONDS
        return [(str(place), None, since)] if is_slow else []
    if position.only_waits:
        return []
    return [(position.in_step(slot.step()).place.within_stage, place.unit, since)]


def _running(doing: _Doing) -> Running:
    what, unit, began = doing
    since = datetime.now(UTC) - timedelta(seconds=time.monotonic() - began) if began else None
    return Running(what=what, unit=unit, since=since)
