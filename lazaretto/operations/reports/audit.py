"""A job's decision trace, rebuilt from its log and those of its children and forks."""

import heapq
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from lazaretto.errors import CorruptLog
from lazaretto.formatting.records import describe
from lazaretto.model import events as ev
from lazaretto.model import records
from lazaretto.model.records import Record
from lazaretto.model.summary import Derived
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log

_TOLD = ("created", "action", "refused", "spawned", "failure", "second_try", "ended", "damaged")


class Happening(Derived):
    """One event in an audit: a decision, an access to data, or a record that bears on them.

    Attributes:
        job_id: the id of the job whose log has it.
        seq: the number of its record in that log.
        at: when it happened.
        kind: `"decision"`, `"access"`, or the record's kind, such as `"action"` or `"failure"`.
        text: the event in one line.
        by: the worker or person who wrote the record.
        version: the version of the job's code that the writer had.
        stage: the stage of a decision or an access.
        governance: the fields of the job's `Governance` at that time.
        detail: the stored fields of a decision, an access or an operator's action.
        standing: for a decision or an access, `"saved"` if its work was checkpointed, `"failed"`
            if its attempt failed, or `"inherited"` if it was copied from another job.
    """

    job_id: str
    seq: int
    at: datetime
    kind: str
    text: str
    by: str
    version: str | None
    stage: str | None = None
    governance: dict[str, str] = {}
    detail: dict[str, Any] = {}
    standing: Literal["saved", "failed", "inherited"] | None = None


class Chain(Derived):
    """The result of checking one log's hash chain, from its first record to its last.

    Attributes:
        job_id: the id of the log's job.
        task: the name of its task.
        relation: `"self"` for the audited job, or else `"child"` or `"fork"`.
        records: how many records the log has.
        head: the hash of the last record. Keep it elsewhere to detect a log that has been
            rewritten from the start, or cut short.
        problems: a sentence for each fault. It is empty if the log is intact.
    """

    job_id: str
    task: str
    relation: Literal["self", "child", "fork"]
    records: int
    head: str
    problems: list[str]


class AuditReport(Derived):
    """What a job, its child jobs and its forks decided, as `Jobs.audit` returns it.

    Attributes:
        id: the audited job's id.
        intact: whether all the logs passed their checks.
        chains: the result for each log, that of the audited job first.
        trace: the events of all those logs, oldest first.
    """

    id: str
    intact: bool
    chains: list[Chain]
    trace: list[Happening]


def audit(catalog: Catalog, job_id: str) -> AuditReport:
    chains: list[Chain] = []
    trace: list[Happening] = []
    todo: list[tuple[Log, Any]] = [(catalog.view(job_id), "self")]
    for log, relation in todo:
        problems: list[str] = []
        children: list[str] = []
        for record in _verified(log, problems):
            trace += _happenings(log.state.id, record, inherited=relation != "fork")
            children += record.event.children if isinstance(record.event, ev.Spawned) else []
        found = [*catalog.views(children)]
        if log.state.name == "succeeded":
            lost = sorted({*children} - {child.state.id for child in found})
            problems += (f"The log of its child, job {child}, is gone." for child in lost)
        problems += _check_origin(catalog, log)
        todo += [(child, "child") for child in found]
        todo += [(each, "fork") for each in catalog.views(log.reader.forks())]
        state = log.state
        chains.append(
            Chain(
                job_id=state.id,
                task=state.task,
                relation=relation,
                records=log.reader.last_seq(),
                head=state.hash,
                problems=problems,
            )
        )
    intact = not any(chain.problems for chain in chains)
    return AuditReport(id=chains[0].job_id, intact=intact, chains=chains, trace=_in_order(trace))


def _verified(log: Log, problems: list[str]) -> Iterator[Record]:
    """Yield every record that can be read, taking no snapshot on trust."""
    reader = log.reader
    before: str | None = ""
    for seq, data in reader.fetch_range(1, reader.last_seq()):
        try:
            record = records.decode(seq, data)
            if isinstance(record.event, ev.Damaged):
                problems.append(f"Record {seq} reports damage: {record.event.detail}")
            elif before is not None and record.prev != before:
                problems.append(
                    f"Record {seq} does not follow from record {seq - 1}: the hashes differ."
                )
            before = records.digest(data or b"")
            yield record
            for stored in _large_values(record.event):
                reader.values.read(stored, seq)
        except CorruptLog as damage:
            problems.append(str(damage))
            before = records.digest(data) if data and records.checked_fields(data) else None


def _large_values(event: ev.Event) -> list[ev.Stored]:
    held: list[object] = [*vars(event).values()]
    if isinstance(event, ev.Checkpoint):
        held = [each for part in event.parts for each in (*part.units, *part.early, part.span)]
        held += (each for part in event.parts for each in (part.idempotency_keys, part.ran))
        held += (part.inputs.hashes for part in event.parts if part.inputs)
    if isinstance(event, ev.Inner):
        held = [getattr(each, "data", None) for each in event.events]
    if isinstance(event, ev.Waiting) and event.question:
        held = [event.question.payload]
    return [each for each in held if isinstance(each, ev.Stored) and each.blob]


def _check_origin(catalog: Catalog, log: Log) -> Iterator[str]:
    if fork := log.state.fork:
        for original in catalog.views([fork.id]):
            if records.digest(original.reader.fetch(fork.seq) or b"") != fork.hash:
                yield f"Record {fork.seq} of job {fork.id} is not the one that it was forked from."


def _happenings(job_id: str, record: Record, *, inherited: bool) -> Iterator[Happening]:
    event = record.event
    common: dict[str, Any] = {
        "job_id": job_id,
        "seq": record.seq,
        "by": record.by,
        "version": record.version,
    }
    for part in ev.spendings(event):
        standing = "saved" if isinstance(part, ev.InnerProgress) else "failed"
        if isinstance(part, ev.Checkpoint):
            standing = "inherited" if part.copied else "saved"
        if not part.audit or (standing == "inherited" and not inherited):
            continue
        facts: dict[str, Any] = common | {
            "stage": ev.stage_of(part),
            "governance": part.audit.governance,
            "standing": standing,
        }
        for access in part.audit.accesses:
            text = f"{access.mode} {access.source}: {', '.join(access.ids[:20]) or 'no records'}"
            yield Happening(**facts, at=access.at, kind="access", text=text, detail=dict(access))
        for made in part.audit.decisions:
            text = f"{made.step}: {made.decision} (inputs {made.inputs_sha256[:12]})"
            yield Happening(**facts, at=made.at, kind="decision", text=text, detail=dict(made))
    for flat in record.lines():
        if (kind := flat["kind"]) in _TOLD or flat.keys() & {"question", "review"}:
            detail = flat if kind == "action" else {}
            yield Happening(**common, at=record.at, kind=kind, text=describe(flat), detail=detail)


def _in_order(trace: list[Happening]) -> list[Happening]:
    """Sort by time between jobs, but by record within one, whose workers' clocks may disagree."""
    trace.sort(key=lambda each: (each.job_id, each.seq, each.at))
    jobs = [[*group] for _, group in groupby(trace, lambda each: each.job_id)]
    return [*heapq.merge(*jobs, key=lambda each: each.at)]
