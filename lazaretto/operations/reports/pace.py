"""The work in a stage of one job: who does it, what is running, and how fast it goes.

Speeds come from a few of the stage's checkpoints, so a long log costs little more than a short one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

from lazaretto.dispatch.reader import JobReader
from lazaretto.errors import CorruptLog
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model.summary import ENDINGS, Running, Summary
from lazaretto.storage.log.rows import parts_of
from lazaretto.storage.log.writer import Log

# The rate is that of the shortest stretch between two checkpoints that lasts at least this long.
_WINDOW = timedelta(seconds=5)
# Units that take over two windows show no change sooner anyway, so this many are averaged.
_SLOW_STRETCHES = 4
# A stage that has saved nothing for so many of its usual gaps is slowing down.
_GAPS_UNTIL_LATE = 3
_LULL = timedelta(seconds=1)
_SAMPLES = 32
# How far to look back for a limit's waits. The short look is enough for a job that has none.
_LOOKS_BACK = (4, 48)
_LOOK_AHEAD = 8
SLOWEST_OF_RECORDS = 500


class Point(NamedTuple):
    """By this time, so many units were done."""

    at: datetime
    units: float


class Slow(NamedTuple):
    """Units that share a checkpoint, and how long one of them took on average."""

    place: ev.Place
    units: int
    seconds: float

    @property
    def words(self) -> str:
        several = f", on average over {self.units}" if self.units > 1 else ""
        return self.place.within_stage + several


class Activity:
    """The speed and the running units of a `JobView`'s stages. Methods take a stage's name."""

    def __init__(
        self,
        log: Log,
        jobs: JobReader,
        masker: Masker,
        now: datetime,
        *,
        is_now: bool,
    ) -> None:
        """Without `is_now`, the log is that of an earlier moment, of which Redis knows nothing."""
        self._log = log
        self._state = log.state
        self._jobs = jobs
        self._masker = masker
        self._now = now
        self._is_now = is_now

    def at_work(self, name: str | None) -> list[Summary]:
        """Return the shards or children of a stage, unless it is finished."""
        stage = self._state.stages.get(name or "")
        is_open = self._is_now and stage and not stage.sealed
        return self._jobs.summaries(stage.children) if stage and is_open else []

    def working_logs(self, name: str | None) -> list[Log]:
        """Return the logs that a stage's units are saved in: its shards', or the job's own."""
        stage = self._state.stages.get(name or "")
        return self._jobs.logs(stage.children) if stage and stage.sharded else [self._log]

    def rate(self, name: str | None) -> float | None:
        """Return how many units a second a stage has lately done, if that can be told."""
        if not (self._is_now and name):
            return None
        with suppress(CorruptLog):
            if len(points := self._curve_of_children(name)) > 1:
                return recent_rate(range(len(points)), points.__getitem__, self._now)
            rates = (_rate_of_run(log, name, self._now) for log in self.working_logs(name))
            return sum(filter(None, rates)) or None
        return None

    def _curve_of_children(self, name: str) -> list[Point]:
        """Return a point for each child that has ended, if the stage has one for each unit."""
        stage = self._state.stages.get(name)
        if not stage or stage.sharded or not (children := self.at_work(name)):
            return []
        ends = sorted(job.updated_at for job in children if job.state in ENDINGS and job.updated_at)
        began = self._log.reader.read(stage.spawned).at
        return [Point(at, count) for count, at in enumerate([began, *ends])]

    def running(self, name: str | None) -> list[Running]:
        """Return what the workers last said that they were running in a stage."""
        logs = self.working_logs(name) if self._is_now else []
        found = self._jobs.running([log.state.id for log in logs if log.state.name == "running"])
        return [each.model_copy(update={"what": self._masker.text(each.what)}) for each in found]

    def throughput(self, name: str, bars: int) -> list[Point]:
        """Return the units a second since a stage began, in up to `bars` equal stretches."""
        stage = self._state.stages.get(name)
        with suppress(CorruptLog):
            curves = [self._curve_of_children(name)]
            if not curves[0]:
                curves = [_curve(log, name) for log in self.working_logs(name)]
            return _throughput(curves, None if stage and stage.sealed else self._now, bars)
        return []

    def slowest(self, name: str, count: int) -> list[tuple[str, float]]:
        """Return the slowest units of the last checkpoints, in words, each with its seconds."""
        logs = self.working_logs(name)
        with suppress(CorruptLog):
            found = (e for log in logs for e in _timed(log, name, SLOWEST_OF_RECORDS // len(logs)))
            slowest = nlargest(count, found, key=lambda slow: slow.seconds)
            return [(self._masker.text(slow.words), slow.seconds) for slow in slowest]
        return []


def _rate_of_run(log: Log, name: str, now: datetime) -> float | None:
    """Return the units a second of the run that is under way, which no earlier pause lowers."""
    stage = log.state.stages.get(name)
    if not stage or stage.sealed or (since := _going_since(log)) is None or stage.last < since:
        return None
    seqs = range(max(stage.first, since + 1), stage.last + 1)
    rate = recent_rate(seqs, partial(_point, log, name), now)
    # One unit's own time says nothing of the waits for a limit.
    if rate is None and since == log.state.since:
        points = [_before(log, name, stage.last), _point(log, name, stage.last)]
        return recent_rate(range(2), points.__getitem__, now)
    return rate


def recent_rate(
    numbers: range, point_at: Callable[[int], Point | None], now: datetime
) -> float | None:
    """Return the units a second at the end of a curve, or None if it has too few points.

    `point_at` gives the point for each of `numbers`, where there is one. Only a few are asked for.
    """
    if not (numbers and (last := point_at(numbers[-1]))):
        return None
    number, first = numbers[-1], last
    for stretch in range(_SLOW_STRETCHES):
        earlier = _last_until(range(numbers[0], number), point_at, first.at - _WINDOW)
        is_slow = earlier and first.at - earlier[1].at > 2 * _WINDOW
        if earlier and (is_slow or not stretch):
            number, first = earlier
        if not is_slow:
            break
    seconds = (last.at - first.at).total_seconds()
    units = last.units - first.units
    if seconds <= 0 or units <= 0:
        return None
    gap = seconds / max(1, min(units, numbers[-1] - number))
    quiet = (now - last.at).total_seconds()
    # Units that run side by side may end in bursts, with most of the stretch between two.
    patience = max(1, _GAPS_UNTIL_LATE * gap, min(2 * (seconds - _WINDOW.seconds), 1.5 * seconds))
    if quiet <= patience:
        return units / seconds
    # Within one more window it falls to what it would be if a checkpoint came just now.
    return units / seconds * max(1 - (quiet - patience) / _WINDOW.seconds, gap / quiet)


def _last_until(
    numbers: range, point_at: Callable[[int], Point | None], moment: datetime
) -> tuple[int, Point] | None:
    """Return the last point up to `moment`, or else the first of all, with its number."""

    def is_later(number: int) -> bool:
        return (point := point_at(number)) is None or point.at > moment

    # It is near the end, and the records of a log that lie together are read together.
    back = 1
    while back < len(numbers) and is_later(numbers[-back]):
        back *= 2
    near = numbers[-back:]
    if not near:
        return None
    number = near[max(0, bisect_right(near, False, key=is_later) - 1)]
    return (number, point) if (point := point_at(number)) else None


def _going_since(log: Log) -> int | None:
    """Return the first record of this run, or of an earlier one if only limits came between.

    Under a slow limit a job frees its worker after every unit.
    """
    state = log.state
    since = state.since if state.phase == "running" else None
    if state.phase not in ("running", "waiting", "queued"):
        return None
    end = since or state.seq
    for back in _LOOKS_BACK:
        for record in reversed([*log.reader.scan(state, max(1, end - back), end)]):
            match record.event:
                case ev.Claimed():
                    since = record.seq
                case ev.Checkpoint() | ev.Woken() | ev.Intent() | ev.Inner() | ev.Commits():
                    pass
                case ev.Waiting(wait=wait) if wait.limit:
                    pass
                case _:
                    return since
    return since


def _curve(log: Log, name: str) -> list[Point]:
    """Return a stage's progress since it began, in a few dozen points."""
    stage = log.state.stages.get(name)
    if not stage:
        return []
    # The same records are chosen while the stage grows, so the plot holds still.
    step = 1 << ((stage.last - stage.first) // _SAMPLES).bit_length()
    seqs = [*range(stage.first, stage.last, step), stage.last]
    points = (_before(log, name, stage.first), *(_point(log, name, seq) for seq in seqs))
    return sorted({*filter(None, points)})


def _throughput(curves: Sequence[list[Point]], end: datetime | None, bars: int) -> list[Point]:
    """Return the units a second of all `curves` together, in equal stretches, by their starts."""
    times = [point.at for each in curves for point in each]
    if len({*times}) < 3:
        return []
    start = min(times)
    bars = min(bars, len(times) - 1)
    # The time since the last checkpoint is no lull, until it has lasted for two bars.
    is_late = end and end - max(times) > max(_LULL, 2 * (max(times) - start) / bars)
    length = ((end if end and is_late else max(times)) - start) / bars
    edges = [start + length * number for number in range(bars + 1)]
    done = [sum(_units_by(each, edge) for each in curves if each) for edge in edges]
    rates = (max(0, b - a) / length.total_seconds() for a, b in pairwise(done))
    return [*map(Point, edges, rates)]


def _units_by(points: list[Point], at: datetime) -> float:
    index = bisect_left(points, at, key=lambda point: point.at)
    if index in (0, len(points)):
        return points[min(index, len(points) - 1)].units
    before, after = points[index - 1 : index + 1]
    return before.units + (after.units - before.units) * ((at - before.at) / (after.at - before.at))


def _point(log: Log, name: str, seq: int) -> Point | None:
    """Return where a stage stood at its first checkpoint in this record or soon after it."""
    stage = log.state.stages[name]
    # A shard's cursor passes the other shards' units too.
    own = stage.done + len(stage.skipped)
    share = own / stage.cursor.unit if log.state.is_shard and stage.cursor.unit else 1
    for each in range(seq, min(seq + _LOOK_AHEAD, stage.last) + 1):
        for record in log.reader.scan(log.state, each, each):
            if parts := parts_of(record, name):
                # One slow unit holds the cursor back, while nearly all after it are done.
                ahead = (unit.unit - 1 for part in parts for unit in part.early)
                return Point(record.at, max([parts[-1].cursor.unit, *ahead]) * share)
    return None


def _before(log: Log, name: str, seq: int) -> Point | None:
    """Return where a stage stood when the units of this record began."""
    after = _point(log, name, seq)
    parts = parts_of(log.reader.read(seq), name)
    if not (after and parts):
        return None
    count = sum(len(p.units) + len(p.early) + (p.span.count if p.span else 0) for p in parts)
    # Units that ran side by side have used more time than has passed.
    began = after.at - timedelta(milliseconds=sum(part.ms for part in parts))
    return Point(max(began, log.reader.read(seq - 1).at), max(0, after.units - count))


def _timed(log: Log, name: str, records: int) -> Iterator[Slow]:
    if not (stage := log.state.stages.get(name)):
        return
    early: set[str] = set()
    for record in log.reader.scan(log.state, max(stage.first, stage.last - records), stage.last):
        for part in parts_of(record, name):
            units = [u for u in (*part.units, *part.early) if u.outcome == "done"]
            units = [unit for unit in units if unit.key not in early]
            early.update(unit.key for unit in part.early)
            numbers = [part.span.first, part.span.last] if part.span else []
            numbers += [unit.unit for unit in units]
            count = len(units) + (part.span.count if part.span else 0) - part.reused.units
            if count > 0 and part.ms and not part.copied:
                key = units[0].key if len(numbers) == 1 else None
                place = ev.Place(
                    part="unit", stage=name, key=key, unit=min(numbers), last=max(numbers)
                )
                yield Slow(place, count, part.ms / 1000 / count)
