"""Puts a log into words, for the terminal and for Flower."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from lazaretto.evidence.masking import Masker
from lazaretto.formatting.changes import FieldChange, change_lines
from lazaretto.formatting.text import as_text
from lazaretto.model.events import Place
from lazaretto.model.records import untagged

_MOST_NAMED = 4


class UnitRanges:
    """Unit numbers that may come in any order, and with gaps between them."""

    def __init__(self) -> None:
        # The first and last of each range, in order. No two touch.
        self._ranges: list[tuple[int, int]] = []

    def add(self, first: int, last: int) -> None:
        start = bisect_left(self._ranges, first - 1, key=itemgetter(1))
        end = bisect_right(self._ranges, last + 1, key=itemgetter(0))
        if touched := self._ranges[start:end]:
            first = min(first, touched[0][0])
            last = max(last, touched[-1][1])
        self._ranges[start:end] = [(first, last)]

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self._ranges)

    def __str__(self) -> str:
        ranges = self._ranges
        if len(ranges) > _MOST_NAMED:
            return f"some of units {ranges[0][0]} to {ranges[-1][1]}"
        named = (f"{first} to {last}" if last > first else str(first) for first, last in ranges)
        return f"{'units' if len(self) > 1 else 'unit'} {', '.join(named)}"


Flat = dict[str, Any]

_MASKER = Masker()
_VERDICTS = {"park": "parked", "defer": "deferred", "skip": "skipped", "raise": "raised in the job"}


class RecordLine(NamedTuple):
    """One record in words, or a run of checkpoints."""

    seq: str
    at: datetime | None
    kind: str
    text: str


def lines(log: Iterable[Flat], *, fold: bool) -> Iterator[RecordLine]:
    """Yield a line for each record or, with `fold`, one for each run of plain checkpoints."""
    for stage, run in groupby(log, _plain_stage if fold else lambda _: None):
        if stage is None:
            yield from map(_line, run)
        else:
            yield _folded(stage, run)


def _line(record: Flat) -> RecordLine:
    return RecordLine(str(record["seq"]), record["at"], record["kind"], describe(record))


def _folded(stage: str, run: Iterator[Flat]) -> RecordLine:
    first = last = next(run)
    _add_units(units := UnitRanges(), first)
    for record in run:
        _add_units(units, record)
        # A skimmed log leaves out plain checkpoints, which hold all that the cursor has passed.
        if record["seq"] > last["seq"] + 1 and _passed(record) > _passed(last):
            units.add(_passed(last) + 1, _passed(record))
        last = record
    if last is first:
        return _line(first)
    seqs = f"{first['seq']}-{last['seq']}"
    return RecordLine(seqs, last["at"], "checkpoint", f'stage "{stage}", {units}')


def _passed(checkpoint: Flat) -> int:
    return int(checkpoint["cursor"].get("unit", 0))


def _parts(checkpoint: Flat) -> list[Flat]:
    """Return a checkpoint with those of its own stage that share its record."""
    parts = *checkpoint.get("steps", []), checkpoint
    return [part for part in parts if part["stage"] == checkpoint["stage"]]


def _listed(checkpoint: Flat) -> list[Flat]:
    parts = _parts(checkpoint)
    return [unit for part in parts for unit in (*part.get("units", []), *part.get("early", []))]


def _spans(checkpoint: Flat) -> list[tuple[int, int]]:
    """Return the first and last unit of each span, and of each listed unit."""
    spans = [part["span"] for part in _parts(checkpoint) if "span" in part]
    return [(span["first"], span["last"]) for span in spans] + [
        (unit["unit"], unit["unit"]) for unit in _listed(checkpoint)
    ]


def _add_units(units: UnitRanges, checkpoint: Flat) -> None:
    for first, last in _spans(checkpoint):
        units.add(first, last)


def _plain_stage(record: Flat) -> str | None:
    if record["kind"] != "checkpoint" or record.keys() & {"sealed", "steps", "notice"}:
        return None
    spans = _spans(record)
    odd = any("outcome" in unit for unit in record.get("units", []))
    plain = spans and not odd and max(spans)[1] >= _passed(record)
    return record["stage"] if plain else None


def describe(record: Flat) -> str:
    """Return a record in words. They are masked, because a key may be a URL with credentials."""
    return _MASKER.text(_describe(record), 2000)


def _describe(record: Flat) -> str:
    place = Place(**record["place"]) if "place" in record else None
    why = f": {record['why']}" if "why" in record else ""
    match record["kind"]:
        case "created" if "message" in record:
            return f"the message of {record['task']} is kept, by {record['by']}"
        case "failure" if place and place.part == "task" and record["verdict"] == "retry":
            detail = record["evidence"]["detail"].rstrip(".")
            return f"{place}, {record['cause']}: {detail}; {record['wait']['why']}"
        case "created":
            return f"{record['task']}{_descent(record)}, by {record['by']}{why}{_then(record)}"
        case "claimed":
            return f"by {record['owner']['worker']}, process {record['owner']['pid']}"
        case "intent":
            return f"about to start {place}"
        case "checkpoint":
            return _checkpoint(record)
        case "saved" | "step":
            data = record["data"]
            return f"{place}: {'a large value' if 'blob' in data else _shown(data, 60)}"
        case "step_put_off":
            return f"{place} has asked to be postponed, and so may run again"
        case "spawned":
            kind = "shards" if record.get("sharded") else "child jobs"
            ids = record["children"]
            more = f" and {len(ids) - 20} more" if len(ids) > 20 else ""
            return f'stage "{record["stage"]}" goes to {kind}: {", ".join(ids[:20])}{more}'
        case "commits" if "name" in record:
            return f'stage "{record["stage"]}" commits its units in its database, ahead of the log'
        case "commits":
            return f'the log has all that stage "{record["stage"]}" has committed'
        case "failure":
            verdict = (
                _then(record)
                if record["verdict"] == "retry"
                else f"; {_VERDICTS[record['verdict']]}"
            )
            return (
                f"{place}, {record['cause']}: {record['evidence']['detail'].rstrip('.')}{verdict}"
            )
        case "halved":
            return f"{record['why']}, and is tried again in halves; no attempt used"
        case "second_try":
            return f"{place} gets one more attempt, since an outage may be why it failed"
        case "released":
            return f"{record['why']}; no attempt used"
        case "waiting":
            seconds = record["wait"].get("seconds")
            whose = f"{place} is postponed: " if "in_place" in record else ""
            return f"{whose}{record['wait']['why']}" + (f"; for {seconds:g} s" if seconds else "")
        case "action" if record["action"] == "answer" and place:
            data = record["data"]
            answer = "a large value" if "blob" in data else _shown(data, 200)
            return f'answer to "{place.stage}": {answer}, by {record["who"]}{why}'
        case "action" | "refused":
            more = f" and {len(record['more'])} more" if "more" in record else ""
            where = f" {place}{more}" if place else ""
            where += f" with a budget of ${record['budget']:g}" if "budget" in record else ""
            where += f" for {record['more_units']} more units" if "more_units" in record else ""
            asked = f"{record['action']}{where}, by {record['who']}{why}{_changed(record)}"
            return asked if record["kind"] == "action" else f"{asked}; not done: {record['detail']}"
        case "parked":
            return str(record["why"])
        case "woken" if "review" in record:
            return f'nobody has answered "{record["review"]}" in time, so its default is taken'
        case "woken":
            return "the wait is over"
        case "delivered":
            return "Celery has the result"
        case "ended":
            return f"{record['outcome']}{why}"
        case "damaged":
            return f"{record['detail']} The job is back at record {record['sound']}."
        case _:
            return str(record.get("detail", ""))


def _shown(stored: Flat, limit: int) -> str:
    text = as_text(untagged(stored.get("value")))
    return text if len(text) <= limit else f"{text[:limit]}..."


def _changed(record: Flat) -> str:
    if record.get("partial") and record.get("data") == {"value": {}}:
        return "; went back to the original input"
    if "changes" not in record:
        return ""
    changes = change_lines(FieldChange(**each) for each in record["changes"])
    return f"; changed {'; '.join(changes) or 'nothing'}"


def _descent(record: Flat) -> str:
    if redo := record.get("redo"):
        return f", a redo of job {redo['id']}"
    if fork := record.get("fork"):
        return f', forked from job {fork["id"]} at stage "{fork["stage"]}", unit {fork["unit"]}'
    return (
        f', for stage "{parent["stage"]}" of job {parent["id"]}'
        if (parent := record.get("parent"))
        else ""
    )


def _then(record: Flat) -> str:
    seconds = record.get("wait", {}).get("seconds")
    return f"; waits {seconds:.3g} s" if seconds else ""


def _checkpoint(record: Flat) -> str:
    steps = [step["stage"] for step in record.get("steps", []) if step["stage"] != record["stage"]]
    parts = [f"steps {', '.join(steps)}"] if steps else []
    _add_units(numbers := UnitRanges(), record)
    listed = _listed(record)
    if len(numbers) > 1 or (numbers and not listed):
        parts.append(f'stage "{record["stage"]}", {numbers}')
    for unit in listed[-1:] if len(numbers) == 1 else ():
        place = Place(part="unit", stage=record["stage"], unit=unit["unit"], key=unit["key"])
        output = "a large value" if "blob" in unit else _shown(unit, 60)
        parts.append(f"{place}: {unit.get('outcome', output)}")
    if reused := sum(sum(p.get("reused", {}).get("jobs", {}).values()) for p in _parts(record)):
        parts.append(f"{reused} reused")
    if record.get("sealed"):
        parts.append("stage finished" if numbers else f'stage "{record["stage"]}" finished')
    if "notice" in record:
        parts.append(record["notice"])
    return "; ".join(parts) or f'stage "{record["stage"]}"'
