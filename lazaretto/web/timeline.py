"""A job's log as bars and marks on lanes: one lane for the job, one for stages, one a worker."""

from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from lazaretto.formatting.records import describe
from lazaretto.formatting.text import when

_OWNERS_OWN = ("intent", "checkpoint", "spawned", "ended", "saved", "step", "step_put_off")
_MARKED = ("failure", "released", "action", "damaged")
# The share of the working time that one idle stretch may take up. A weekend in quarantine would
# otherwise leave no room for the work.
_LONGEST_IDLE = 0.25


class Shape(NamedTuple):
    """`start` and `end` are in percent of the width. A mark has no `end`."""

    kind: str
    title: str
    start: float
    end: float | None = None
    label: str = ""


@dataclass
class Timeline:
    """What the template draws."""

    lanes: dict[str, list[Shape]] = field(default_factory=dict)
    start: str = ""
    end: str = ""


def timeline(records: list[dict[str, Any]], now: datetime) -> Timeline:
    records = [record for record in records if record["at"] and record["kind"] != "refused"]
    if not records:
        return Timeline()
    last = records[-1]["at"] if records[-1]["kind"] == "delivered" else now
    times = [*(record["at"] for record in records), last]
    owners = list(accumulate(records, _owner_after, initial=""))[1:]
    positions = _positions(times, owners)
    picture = Timeline({"job": [], "stages": []}, when(times[0]), when(last))
    for index, (record, owner) in enumerate(zip(records, owners, strict=True)):
        start, end = positions[index : index + 2]
        before = owners[index - 1] if index else ""
        if owner:
            _extend(
                picture, owner, Shape("run", f"On {owner}", start, end), record["kind"] == "claimed"
            )
        elif record["kind"] != "delivered":
            idle = _idle_kind(record)
            _extend(picture, "job", Shape(idle, idle, start, end, idle))
        if record["kind"] == "checkpoint":
            stage = record["stage"]
            _extend(picture, "stages", Shape("stage", stage, positions[index - 1], start, stage))
        if record["kind"] in _MARKED:
            title = f"{when(record['at'])} {describe(record)}"
            lane = before if before and record["kind"] != "action" else "job"
            picture.lanes[lane].append(Shape(record["kind"], title, start))
    return picture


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


def _positions(times: list[datetime], owners: list[str]) -> list[float]:
    # Never negative: the records come from several machines' clocks.
    spans = [max(0.001, (later - earlier).total_seconds()) for earlier, later in pairwise(times)]
    working = sum(span for span, owner in zip(spans, owners, strict=True) if owner) or 1
    shown = [
        span if owner else min(span, working * _LONGEST_IDLE)
        for span, owner in zip(spans, owners, strict=True)
    ]
    total = sum(shown)
    return [round(100 * each / total, 2) for each in accumulate(shown, initial=0.0)]


def _extend(picture: Timeline, lane: str, shape: Shape, apart: bool = False) -> None:
    """Add a bar, or lengthen the one before it."""
    shapes = picture.lanes.setdefault(lane, [])
    last = shapes[-1] if shapes else None
    if last and not apart and last[:2] == shape[:2] and last.end == shape.start:
        shapes[-1] = last._replace(end=shape.end)
    else:
        shapes.append(shape)
