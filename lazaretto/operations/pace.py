"""How fast a stage goes, from a few of its checkpoints."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from heapq import nlargest
from itertools import pairwise
from typing import NamedTuple

from lazaretto.model import events as ev
from lazaretto.storage.log.rows import parts_of
from lazaretto.storage.log.writer import Log

# The rate is taken over at least this long, and so many checkpoints, where the run has them.
_STEADY_SECONDS = 60
_STEADY_RECORDS = 8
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
    """Units that share a checkpoint, and how long they took together."""

    place: ev.Place
    units: int
    seconds: float

    @property
    def words(self) -> str:
        several = f", on average over {self.units}" if self.units > 1 else ""
        return self.place.within_stage + several


def units_per_second(log: Log, name: str, now: datetime) -> float | None:
    """Of the run that is under way, so a pause or a crash does not lower it for long."""
    stage = log.state.stages.get(name)
    if not stage or stage.sealed or (since := _going_since(log)) is None or stage.last < since:
        return None
    first = max(stage.first, since + 1)
    last = earlier = _point(log, name, stage.last)
    back = _STEADY_RECORDS
    while last and (seq := max(first, stage.last - back)) < stage.last:
        earlier = _point(log, name, seq) or earlier
        assert earlier
        if seq == first or (last.at - earlier.at).total_seconds() >= _STEADY_SECONDS:
            break
        back *= 2
    # One unit's own time says nothing of the waits for a limit.
    if last and earlier == last and since == log.state.since:
        earlier = _before(log, name, stage.last)
    if not (last and earlier) or last.at <= earlier.at or last.units <= earlier.units:
        return None
    seconds = (last.at - earlier.at).total_seconds()
    gap = seconds / max(1, min(back, stage.last - first))
    late = (now - last.at).total_seconds() - max(1, _GAPS_UNTIL_LATE * gap)
    return (last.units - earlier.units) / (seconds + max(0, late))


def _going_since(log: Log) -> int | None:
    """The first record of the current run, or of an earlier one if only limits came between.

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
                case ev.Checkpoint() | ev.Woken() | ev.Intent() | ev.Inner():
                    pass
                case ev.Waiting(wait=wait) if wait.limit:
                    pass
                case _:
                    return since
    return since


def curve(log: Log, name: str) -> list[Point]:
    """The stage from its beginning, in a few dozen points."""
    stage = log.state.stages.get(name)
    if not stage:
        return []
    # The same records are chosen while the stage grows, so the plot holds still.
    step = 1 << ((stage.last - stage.first) // _SAMPLES).bit_length()
    seqs = [*range(stage.first, stage.last, step), stage.last]
    points = (_before(log, name, stage.first), *(_point(log, name, seq) for seq in seqs))
    return sorted({*filter(None, points)})


def throughput(curves: Sequence[list[Point]], end: datetime | None, bars: int) -> list[Point]:
    """The units a second of all `curves` together, in equal stretches, each by its start."""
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
    """From the stage's first checkpoint at this record or soon after."""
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
    """Where the stage stood when the units of this record began."""
    after = _point(log, name, seq)
    parts = parts_of(log.reader.read(seq), name)
    if not (after and parts):
        return None
    count = sum(len(p.units) + len(p.early) + (p.span.count if p.span else 0) for p in parts)
    # Units that ran side by side have used more time than has passed.
    began = after.at - timedelta(milliseconds=sum(part.ms for part in parts))
    return Point(max(began, log.reader.read(seq - 1).at), max(0, after.units - count))


def slowest(logs: Sequence[Log], name: str, count: int) -> list[Slow]:
    """Of the stage's last `SLOWEST_OF_RECORDS` checkpoints, which `logs` share."""
    found = (slow for log in logs for slow in _timed(log, name, SLOWEST_OF_RECORDS // len(logs)))
    return nlargest(count, found, key=lambda slow: slow.seconds / slow.units)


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
                yield Slow(place, count, part.ms / 1000)
