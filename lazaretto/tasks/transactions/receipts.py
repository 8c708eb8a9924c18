"""Defines the receipt that is committed with some units' changes, and copies receipts to the log.

The log may have any of them already, so copying can be repeated.
"""

import base64
from collections.abc import Sequence
from typing import Any

import zstandard

from lazaretto.model import events as ev
from lazaretto.model.parts import Stage
from lazaretto.sources.base import Entry
from lazaretto.storage.log.rows import in_span, span_of
from lazaretto.storage.log.values import Values
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import CheckpointBuffer, SourceFacts
from lazaretto.tasks.units.pending import Pending, UnitCall
from lazaretto.tasks.units.reused import Earlier
from lazaretto.tasks.units.rows import DIGEST, KEY, NUMBER, Rows

_COMPRESSED_FROM = 1500
# Larger outputs go to the store first, since a server limits the size of a statement.
_MOST_BYTES = 2**19


class Receipt(ev.Value):
    """The units of one transaction, with all that their checkpoint needs."""

    # The stage's source, and its cursor after the last of them.
    source: str
    total: int | None = None
    cursor: Any = None
    # They come straight after this unit. None if the cursor must not pass them for that reason.
    follows: int | None
    # It is a unit that was skipped or deferred, and that the cursor has passed.
    is_late: bool = False
    units: ev.Span
    # Where units may be done before their turn: see `Settled.mark`.
    marks: list[str | None] | None = None
    # In a redo: each unit's idempotency key, and whether the log is to have it. See `Earlier`.
    earlier: list[tuple[str | None, bool]] | None = None
    ms: float = 0
    usd: float = 0
    audit: ev.Audit | None = None
    in_pilot: bool = False
    # See `MadeFrom.read_by_units`.
    read: list[str] | None = None

    def as_text(self) -> str:
        data = self.model_dump_json(exclude_defaults=True).encode()
        data = zstandard.compress(data, 1) if len(data) > _COMPRESSED_FROM else data
        return base64.b64encode(data).decode()

    @classmethod
    def from_text(cls, text: str) -> "Receipt":
        data = base64.b64decode(text)
        return cls.model_validate_json(data if data[:1] == b"{" else zstandard.decompress(data))


def units_of(calls: Sequence[UnitCall], values: Values, *, overlapping: bool) -> dict[str, Any]:
    """Return the fields of a `Receipt` that describe these calls' units."""
    numbers: list[int] = []
    keys: list[str] = []
    digests: list[str] = []
    is_plain = not overlapping
    for batch in (call.batch for call in calls):
        if isinstance(batch, Rows):
            numbers += batch.column(NUMBER)
            keys += batch.column(KEY)
            digests += batch.column(DIGEST)
            is_plain &= not batch.have_earlier
            continue
        for pending in batch:
            numbers.append(pending.number)
            keys.append(pending.entry.key)
            digests.append(pending.digest)
            is_plain &= not pending.earlier
    outputs = [output for call in calls for output, _ in call.outputs]
    last = calls[-1].batch[-1]
    span = span_of(numbers, keys, digests, outputs, values, _MOST_BYTES)
    fields = {"units": span, "cursor": last.entry.cursor, "is_late": last.is_behind_cursor}
    if is_plain:
        return fields
    pendings = [pending for call in calls for pending in call.batch]
    earlier = [pending.earlier or Earlier() for pending in pendings]
    fields["marks"] = [pending.entry.mark for pending in pendings]
    fields["earlier"] = [(each.key, each.stores_key) for each in earlier]
    # The units that a redo copies have no receipt, so the cursor must not pass them.
    return fields | ({"follows": None} if any(each.before for each in earlier) else {})


def copy_to_log(run: Run, opened: ev.Commits, texts: list[str], options: StageOptions) -> bool:
    """Save the units of these receipts that the log lacks, and return whether there were any."""
    stage = opened.stage
    known = run.state.stages.get(stage) or Stage(first=0, last=0)
    receipts = sorted(map(Receipt.from_text, texts), key=lambda receipt: receipt.units.first)
    if known.sealed or not (receipts := [e for e in receipts if not _is_passed(e, known)]):
        return False
    made_from = opened.made_from or ev.MadeFrom()
    source = SourceFacts(receipts[0].source, receipts[0].total, made_from=made_from)
    buffer = CheckpointBuffer(run.checkpoints, stage, options, source, run.options.governance)
    seq = run.state.seq
    for receipt in receipts:
        run.checkpoints.read_by_units.update(receipt.read or ())
        _add(run, stage, receipt, buffer)
        if buffer.has_unsaved and (buffer.is_full or receipt.is_late or receipt is receipts[-1]):
            # Units that ran before a worker was lost do not show that the job is past the cause.
            run.checkpoints.save(buffer.take().model_copy(update={"wary": run.state.suspect}))
    return run.state.seq > seq


def _is_passed(receipt: Receipt, known: Stage) -> bool:
    last = receipt.units.last
    return last in known.late if receipt.is_late else last <= known.cursor.unit


def _add(run: Run, stage: str, receipt: Receipt, buffer: CheckpointBuffer) -> None:
    known = run.state.stages.get(stage)
    early = known.early if known else {}
    passed = 0 if receipt.is_late else buffer.passed
    is_next = receipt.is_late or (receipt.follows is not None and receipt.follows <= passed)
    columns = run.log.reader.values.read(receipt.units, run.state.seq)
    units = [*in_span(receipt.units, columns)]
    digests = columns.get("digests") or [""] * len(units)
    if receipt.units.first > passed and units[0][1] not in early:
        call = ev.Tried(unit=receipt.units.first, count=len(units), ms=receipt.ms, usd=receipt.usd)
        buffer.add_committed_cost(call, receipt.audit, in_pilot=receipt.in_pilot)
    poisoned = {each.place.key for each in run.state.failed_units(stage) if each.fate}
    for index, (number, key, output) in enumerate(units):
        if number <= passed or (key in early and not is_next):
            continue
        pending = Pending(stage, number, Entry(key, None, receipt.cursor), digests[index])
        pending.is_behind_cursor = receipt.is_late
        if receipt.earlier and (noted := receipt.earlier[index])[0]:
            pending.earlier = Earlier(key=noted[0], stores_key=noted[1])
        # Only a unit that is listed by itself undoes the verdict on a crash after its commit.
        if key in poisoned or not is_next:
            output = buffer.listed(number, key, pending.digest, output)
        if is_next:
            buffer.add(pending, output)
        else:
            mark = receipt.marks and receipt.marks[index]
            buffer.add_early(pending, output.model_copy(update={"mark": mark or None}), 0)
