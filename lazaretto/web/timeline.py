"""A job's log as rows of bars and dots: for the job, its stages, each worker and each shard."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lazaretto.formatting.records import describe

_OWNERS_OWN = (
    *("intent", "checkpoint", "spawned", "commits", "ended"),
    *("saved", "step", "step_put_off"),
)
_MARKED = ("failure", "released", "action", "damaged")
# The share of the working time that one idle stretch may take up. A weekend in quarantine would
# otherwise leave no room for the work.
_LONGEST_IDLE = 0.25

Records = list[dict[str, Any]]


class Shape(NamedTuple):
    """A bar or a dot. `start` and `end` are in percent of the width. A dot has `at` for `end`."""

    kind: str
    title: str
    start: float
    end: float | None = None
    label: str = ""
    at: datetime | None = None


@dataclass
class Timeline:
    """What the template draws."""

    lanes: dict[str, list[Shape]] = field(default_factory=dict)
    start: datetime | None = None
    end: datetime | None = None


class _Stretch(NamedTuple):
    """The time from a record to the next, and the worker that had the job before and in it."""

    record: dict[str, Any]
    start: datetime
    end: datetime
    owner: str
    earlier_owner: str


def timeline(records: Records, shards: Sequence[tuple[str, Records]], now: datetime) -> Timeline:
    """Draw a job's records, and those of its shards, each of which comes with its row's name."""
    if not (own := _stretches(records, now)):
        return Timeline()
    theirs = [(lane, _stretches(each, now)) for lane, each in shards]
    axis = _Axis([*own, *(stretch for _, each in theirs for stretch in each)])
    picture = Timeline({"job": [], "stages": []}, axis.times[0], axis.times[-1])
    for before, stretch in pairwise([own[0], *own]):
        _draw(picture, axis, stretch, None)
        if stretch.record["kind"] == "checkpoint":
            _draw_stage(picture, axis, stretch.record["stage"], before)
        elif "in_place" in stretch.record:
            _draw_stage(picture, axis, stretch.record["place"]["stage"], before)
        elif stage := stretch.record.get("wait", {}).get("children"):
            _draw_stage(picture, axis, stage, stretch)
    for lane, stretches in theirs:
        for stretch in stretches:
            _draw(picture, axis, stretch, lane)
    return picture


def _stretches(records: Records, now: datetime) -> list[_Stretch]:
    records = [record for record in records if record["at"] and record["kind"] != "refused"]
    if not records:
        return []
    last = records[-1]["at"] if records[-1]["kind"] == "delivered" else now
    # Never backwards: the records come from several machines' clocks.
    times = [*accumulate([*(record["at"] for record in records), last], max)]
    owners = [*accumulate(records, _owner_after, initial="")]
    return [*map(_Stretch, records, times, times[1:], owners[1:], owners)]


class _Axis:
    """Where each moment is drawn. Time in which nothing runs is shortened."""

    def __init__(self, stretches: list[_Stretch]) -> None:
        self.times = sorted({at for each in stretches for at in (each.start, each.end)})
        change = Counter(each.start for each in stretches if each.owner)
        change.subtract(each.end for each in stretches if each.owner)
        seconds = ((later - earlier).total_seconds() for earlier, later in pairwise(self.times))
        spans = [*zip(seconds, accumulate(change[at] for at in self.times), strict=False)]
        working = sum(span for span, running in spans if running) or 1
        shown = [span if running else min(span, working * _LONGEST_IDLE) for span, running in spans]
        total = sum(shown) or 1
        self._percents = [round(100 * each / total, 2) for each in accumulate(shown, initial=0.0)]

    def ends(self, stretch: _Stretch) -> Iterator[float]:
        return (self._percents[bisect_left(self.times, at)] for at in (stretch.start, stretch.end))


def _draw(picture: Timeline, axis: _Axis, stretch: _Stretch, shard: str | None) -> None:
    record = stretch.record
    start, end = axis.ends(stretch)
    if stretch.owner:
        run = Shape("run", f"On {stretch.owner}", start, end)
        _extend(picture, shard or stretch.owner, run, apart=record["kind"] == "claimed")
    elif record["kind"] != "delivered":
        idle = _idle_kind(record)
        label = (
            "children at work"
            if record.get("wait", {}).get("children") and idle == "waiting"
            else idle
        )
        _extend(picture, shard or "job", Shape(idle, label, start, end, label))
    if record["kind"] in _MARKED:
        lane = stretch.earlier_owner if record["kind"] != "action" else ""
        mark = Shape(record["kind"], describe(record), start, at=record["at"])
        picture.lanes[shard or lane or "job"].append(mark)


def _draw_stage(picture: Timeline, axis: _Axis, stage: str, stretch: _Stretch) -> None:
    start, end = axis.ends(stretch)
    _extend(picture, "stages", Shape("stage", stage, start, end, stage))


def _owner_after(owner: str, record: dict[str, Any]) -> str:
    if record["kind"] == "claimed":
        return str(record["owner"]["worker"])
    return owner if record["kind"] in _OWNERS_OWN or "in_place" in record else ""


def _idle_kind(record: dict[str, Any]) -> str:
    if record.get("verdict") == "park" or record["kind"] in ("damaged", "parked"):
        return "quarantined"
    if record.get("action") == "pause":
        return "paused"
    return "waiting" if "wait" in record else "queued"


def _extend(picture: Timeline, lane: str, shape: Shape, *, apart: bool = False) -> None:
    """Add a bar, or lengthen the one before it."""
    shapes = picture.lanes.setdefault(lane, [])
    last = shapes[-1] if shapes else None
    if last and not apart and last[:2] == shape[:2] and last.end == shape.start:
        shapes[-1] = last._replace(end=shape.end)
    else:
        shapes.append(shape)
