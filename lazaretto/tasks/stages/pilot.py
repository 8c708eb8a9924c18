"""Pauses a job after its pilot, with the facts that a forecast needs beyond its checkpoints."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.sources.base import Source
from lazaretto.storage.log.rows import rows
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.feed import Feed


def pilot_size(run: Run, stage: str, options: StageOptions) -> int | None:
    """Return the unit after which this map is to pause, if there is one."""
    if run.hooks.watches_each_unit or run.hooks.inline:
        return None
    return rules.pilot_size(run.state, run.job_log.state, stage, options.pilot)


def limit_to_pilot(run: Run, feed: Feed, options: StageOptions) -> None:
    """Have the feed end with the pilot, or with a shard's share of that."""
    feed.pilot = size = pilot_size(run, feed.stage, options)
    if not size:
        return
    feed.left_in_pilot = size - feed.reached
    if (parent := run.state.parent) and parent.shard is not None:
        # Units may take their rows out of a query, so shards cannot go by positions.
        whole = run.job_log.state.stages[feed.stage]
        share = len(range(parent.shard, size, len(whole.children)))
        had = rows(run.log, feed.stage, outputs=False) if feed.stage in run.state.stages else ()
        has_more = whole.total is None or whole.total > size
        feed.left_in_pilot = share - len({row.key for row in had}) if has_more else math.inf


def pause_after_pilot(run: Run, feed: Feed, options: StageOptions) -> NoReturn:
    job = run.job_log.state
    whole = job.stages.get(feed.stage)
    total = counted = (whole and whole.total) or feed.total
    if total is None and isinstance(feed.items, Source):
        place = ev.Place(part="source", stage=feed.stage, unit=feed.reached + 1)
        # What is wrong further on in the source is for the rest of the job to find.
        with run.at(place, options), suppress(Exception):
            total = feed.items._estimated_total(None if job.redo else feed.cursor)
    shards = len(whole.children) if whole and whole.sharded else 1
    units = feed.pilot or 0
    most = min(
        [options.concurrency * shards, *(e.concurrent for e in options.limit if e.concurrent)]
    )
    pilot = ev.Pilot(
        stage=feed.stage,
        units=units,
        total=total,
        is_estimate=total != counted,
        at_once=min(options.concurrency, most),
        most_at_once=most,
        batch_size=options.batch_size or 1,
        price=options.cost.usd,
        budget=run.budget,
    )
    why = f'its pilot has run {units} of the units of stage "{feed.stage}"'
    _pause(run, pilot, why)


def pause_before_children(run: Run, stage: str, items: Iterable[Any], options: StageOptions) -> Any:
    """Pause a job whose pilot would start all of a delegation's children. Returns the items."""
    size = pilot_size(run, stage, options)
    if not size or stage in run.state.stages:
        return items
    first = [*islice(items, size + 1)]
    if len(first) > size:
        why = f'stage "{stage}" starts all its child jobs at once, so a pilot cannot try a part'
        _pause(run, ev.Pilot(stage=stage, units=0), why)
    return first if isinstance(items, Iterator) else items


def _pause(run: Run, pilot: ev.Pilot, why: str) -> NoReturn:
    run.suspend(
        ev.Action(action="pause", who=run.log.by, why=f"{why}; `resume` goes on", pilot=pilot)
    )
