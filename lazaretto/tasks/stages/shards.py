"""Spreads one stage over several workers.

A shard is a child job that runs the same function. Earlier stages answer from the parent's log,
and of the sharded one it runs its own keys. Then the parent merges the outputs into its own log.
"""

import math
import time
import zlib
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NoReturn

from lazaretto.dispatch.message import routing_of
from lazaretto.errors import CorruptLog, RetryLater, SourceChanged
from lazaretto.model import events as ev
from lazaretto.sources.base import first_key
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.inbox import Inbox
from lazaretto.storage.log.rows import merged
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.changes import check_merge
from lazaretto.tasks.stages.children import await_children, child_ids
from lazaretto.tasks.units.buffer import MERGED, SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.unit_loop import buffer_for

# Keys go to shards by their checksums, so that none is lost or doubled if the source changes
# between two shards' readings. That is even only for many, so the first are dealt out in turn.
_DEALT = 1000
_RECOUNT_SECONDS = 5.0


def run_sharded(
    run: Run, caller: Caller, items: Iterable[Any], feed: Callable[[], Feed], options: StageOptions
) -> None:
    name = caller.stage
    if name not in run.state.stages:
        _deal(run, feed(), options.shards)
    run.tracker.move(ev.Place(part="source", stage=name, unit=1), options)
    ids = run.state.stages[name].children
    created = run.log.created()
    sending = routing_of(created, run.state.queue) | {
        "ignore_result": True,
        "parent_id": run.state.id,
        "root_id": created.call.options.get("root_id") or created.id,
    }

    def describe(number: int) -> ev.Created:
        return ev.Created(
            id=ids[number],
            task=created.task,
            call=created.call.model_copy(update={"options": sending}),
            queue=run.state.queue,
            masking=run.state.masking,
            parent=ev.Parent(id=run.state.id, stage=name, shard=number),
        )

    shards = await_children(run, name, f'stage "{name}" runs on {len(ids)} shards', describe)
    _end_as_they_did(run, shards)
    with run.charging(options):
        check_merge(run, caller, items, options, shards)
        _merge(run, name, shards, options)


def keys_of_shard(run: Run) -> Callable[[str], bool]:
    parent = run.state.parent
    assert parent
    plan = run.job_log.spawned(parent.stage)
    count = len(plan.children)
    dealt = {checksum: turn for turn, checksum in enumerate(plan.dealt)}

    def mine(key: str) -> bool:
        # A repeat goes where its original went: only that shard can know it for one.
        checksum = zlib.crc32((first_key(key) if key.endswith(")") else key).encode())
        return dealt.get(checksum, checksum * 2654435761 >> 24) % count == parent.shard

    return mine


class PoisonedElsewhere:
    """Counts for one shard's run how much of the stage's `max_poisoned` the others have used."""

    def __init__(self, run: Run, stage: str) -> None:
        self._run = run
        self._stage = stage
        self._shards = run.job_log.state.stages[stage].children
        # What the others and this shard had used when their logs were last read, and when that was.
        self._theirs = 0
        self._ours = 0
        self._read_at = -math.inf

    def count(self, most: int) -> int:
        """Return their count, read again once this shard has used its share of what was left."""
        ours = len(self._run.state.failure_index.parked[self._stage])
        left = most - self._theirs - self._ours
        has_used_share = (ours + 1 - self._ours) * len(self._shards) > left
        if has_used_share or time.monotonic() - self._read_at > _RECOUNT_SECONDS:
            logs = Catalog(self._run.log.reader.store).views({*self._shards} - {self._run.state.id})
            self._theirs = sum(each.fate != "park" for log in logs for each in log.state.parked)
            self._ours = ours
            self._read_at = time.monotonic()
        return self._theirs


def wait_for_parent(run: Run, name: str) -> NoReturn:
    """Have the parent run, once, a stage that a deploy has added before the sharded one."""
    Inbox(run.log.reader.store).leave(run.job_log.state.id)
    run.job_log.update(lambda s: ev.Woken() if s.phase == "waiting" else None)
    why = f'it needs stage "{name}", which its parent has not run'
    run.fail_at(ev.Place(part="code", stage=name), RetryLater(why))


def _deal(run: Run, feed: Feed, shards: int) -> None:
    entries = feed.first_entries(_DEALT)
    run.checkpoints.save()
    run.owned.append(
        ev.Spawned(
            stage=feed.stage,
            after=run.checkpoints.previous_stage,
            children=child_ids(run, feed.stage, max(1, min(shards, len(entries)))),
            total=len(entries) if len(entries) < _DEALT else feed.total,
            sharded=True,
            dealt=[zlib.crc32(entry.key.encode()) for entry in entries],
            made_from=feed.made_from,
            positional=any(entry.mark for entry in entries),
        )
    )


def _end_as_they_did(run: Run, shards: list[Log]) -> None:
    """If a shard has failed or was cancelled, cancel the others and end the same way."""
    wrong = [log for log in shards if log.state.ending and log.state.name != "succeeded"]
    if not wrong:
        return
    Catalog(run.log.reader.store).cancel_children(run.state.id, [log.state.id for log in shards])
    log = min(wrong, key=lambda each: each.state.name == "cancelled")
    ending = log.state.ending
    assert ending
    # In our own log, so that every resume raises it, and later shards do too.
    if ending.unit_failed and log.state.last_raised:
        failure = ev.raised_in(log.reader.read(log.state.last_raised).event)
        run.suspend(failure.model_copy(update={"usd": sum(each.state.usd for each in shards)}))
    run.suspend(ev.Ended(outcome=ending.outcome, why=ending.why, unit_failed=ending.unit_failed))


def _merge(run: Run, name: str, shards: list[Log], options: StageOptions) -> None:
    stage = run.state.stages[name]
    made_from = stage.made_from.with_reads_of(log.state.stages[name].made_from for log in shards)
    source = SourceFacts(MERGED, stage.total, copied=True, made_from=made_from)
    buffer = buffer_for(run, name, options.model_copy(update={"concurrency": 1}), source)
    # The stage's cursor says how far each shard's log has been read.
    read_to = [*(buffer.cursor or [[0, 0]] * len(shards))]
    buffer.move_cursor(buffer.passed, read_to)
    try:
        for shard, row in merged(shards, name, [*read_to]):
            if buffer.is_full or (row.outcome != "done" and buffer.has_outputs):
                buffer.save()
                place = run.tracker.position.place
                run.before_unit(place)
                run.tracker.refresh_progress()
                run.tracker.move(place, options)
            read_to[shard] = [row.at, row.unit]
            # Two shards can have given one number out, if rows came or went between their readings.
            number = max(row.unit, buffer.passed + 1)
            buffer.add_copy(number, row.key, row.output, row.digest, skipped=row.outcome != "done")
    except CorruptLog as damage:
        raise SourceChanged(f"A shard's log is damaged. {damage} Restart the stage.") from None
    buffer.finish_stage(
        usd=sum(log.state.usd for log in shards),
        reused=reduce(ev.Reused.plus, (log.state.stages[name].reused for log in shards)),
        notice=max(log.state.stages[name].notice for log in shards),
    )
