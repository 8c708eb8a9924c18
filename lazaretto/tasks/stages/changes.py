"""Checking that a begun map's stored units still belong to the items that its source has now.

A source checks the items behind its own cursor. These checks are for what it cannot see: a deploy
that changes `key=`, an accepted change, and the units that other shards have finished. Each returns
the items, which it keeps if they are an iterator that it has read.
"""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NoReturn

from lazaretto.errors import SourceChanged
from lazaretto.evidence.masking import storable
from lazaretto.model import events as ev
from lazaretto.model.fitting import BY_POSITION, BY_SOURCE, fit
from lazaretto.sources.base import Source, is_real
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.rows import UnitRow, early_rows, rows
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.buffer import REDONE
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.feed import as_source
from lazaretto.values.digest import digest

_WAYS_OUT = "Undo the change and `retry`, or `restart` the stage."


def check_name(run: Run, caller: Caller, visited: set[str]) -> None:
    """Park the job if a new stage that is not idempotent may be an old one under another name."""
    state = run.state
    ours = caller.made_from
    if not ours.function or caller.stage in state.stages or caller.stage in state.reuse_choices:
        return
    begun = {name: each.opened.made_from for name, each in state.uncopied.items()}
    begun |= {name: stage.made_from for name, stage in state.stages.items()}
    for name in sorted(begun.keys() - visited):
        if (theirs := begun[name]) and theirs.function == ours.function:
            why = (
                f'This new stage is not idempotent, and its function has run as stage "{name}". '
                "If it was renamed, its effects would repeat: put the old name back, and retry. If "
                "it is other work, `accept` runs it."
            )
            run.fail_at(ev.Place(part="function", stage=caller.stage), SourceChanged(why))


def check_keys(
    run: Run, caller: Caller, items: Iterable[Any], options: StageOptions, *logs: Log
) -> Iterable[Any]:
    """Park the job if a changed `key=` gives its units in these logs, or its own, other keys."""
    name = caller.stage
    known = run.state.stages.get(name) or run.job_log.state.stages.get(name)
    keyed = {known.made_from.key} if known else set()
    keyed |= {each.keyed for each in _under_way(run.log, name)}
    alike = {caller.made_from.key} if options.key else {"", BY_POSITION, BY_SOURCE}
    # A log of format 1 does not say how units were keyed.
    if keyed <= alike | ({""} if run.job_log.state.begun_in == 1 else set()):
        return items
    items = [*items] if isinstance(items, Iterator) else items
    with run.at(ev.Place(part="source", stage=name, unit=1), options):
        begun = (UnitRow(p.unit or 0, p.key or "", None, "", 0) for p in _under_way(run.log, name))
        units = heapq.merge(_rows(logs or [run.log], name), sorted(begun), key=lambda r: r.unit)
        for row, key, _ in _beside(as_source(items, options, again=False), units):
            if is_real(row.key) and key != row.key:
                now = "is gone" if key is None else f"now has {key!r}"
                why = f"The stage's key= has changed: unit {row.unit} had the key {row.key!r}, and"
                _park(run, name, f"{why} {now}.")
    return items


def _under_way(log: Log, name: str) -> list[ev.Place]:
    """Return the stage's units that have stored saves or inner steps."""
    return [each.place for each in log.state.inside.values() if each.place.stage == name]


def check_accepted(
    run: Run, caller: Caller, items: Iterable[Any], options: StageOptions
) -> Iterable[Any]:
    """Park the job if the place to go on from, after an accepted change, could only be guessed.

    That place is after the last item that was passed. If this is not there, it was either corrected
    or deleted, and in the second case the item that has taken its place would be lost.
    """
    name = caller.stage
    known = run.state.stages.get(name)
    if not (known and known.misaligned and known.cursor.unit) or known.cursor.source.startswith(
        REDONE
    ):
        return items
    items = [*items] if isinstance(items, Iterator) else items
    passed = known.cursor.unit
    with run.at(ev.Place(part="source", stage=name, unit=passed + 1), options):
        last = next(rows(run.log, name, (0, passed - 1), outputs=False))
        marks = {each.place.unit or 0: each.mark for each in run.state.failed_units(name)}
        source = as_source(items, options, again=False)
        count = 0
        for count, entry in enumerate(source.read(None), 1):
            is_last = entry.key == last.key if options.key else digest(entry.item) == last.digest
            if is_last or entry.mark in (None, marks.get(passed, "")):
                return items
            if count == passed + 1 and entry.mark == marks.get(count):
                return items
        is_corrected = count == known.total if known.total else last.outcome == "done"
        # A stage that is parked for nothing but its deferred units has read its whole source.
        is_at_end = count <= passed and (known.total == passed or max(marks, default=0) <= passed)
        if count < passed and not is_at_end:
            finished = {row.digest for row in rows(run.log, name, outputs=False)}
            is_at_end = all(digest(entry.item) in finished for entry in source.read(None))
        if not (is_corrected or is_at_end) and (last.digest or last.outcome != "done"):
            why = f"Item {passed} was the last to be passed, and is different now or gone."
            _park(run, name, f"{why} So nothing shows where to go on.")
    return items


def check_shard(
    run: Run, caller: Caller, items: Iterable[Any], options: StageOptions
) -> Iterable[Any]:
    """Park a shard that would lose or repeat items, because they have moved since others ran."""
    name = caller.stage
    stage = run.job_log.state.stages[name]
    is_by_position = run.job_log.spawned(name).positional and not options.key
    if not (is_by_position or stage.made_from.key != caller.made_from.key):
        return items
    logs = [*Catalog(run.log.reader.store).views(stage.children)]
    items = check_keys(run, caller, items, options, *logs)
    cursors = (log.state.stages[name].cursor for log in logs if name in log.state.stages)
    furthest = max(cursors, key=lambda cursor: cursor.unit, default=ev.Cursor())
    own = run.state.stages.get(name)
    if not (is_by_position and furthest.position) or furthest.source.startswith(REDONE):
        return items
    # An iterator would have to be kept whole, so for a new shard that is left to the merge.
    if isinstance(items, Iterator) and not (own or run.state.failed_places):
        return items
    items = [*items] if isinstance(items, Iterator) else items
    with run.at(ev.Place(part="source", stage=name, unit=1), options):
        source = as_source(items, options, again=False)
        try:
            if source.resumes(furthest.source):
                next(iter(source.read(furthest.position)), None)
        except SourceChanged:
            _check_places(run, name, source, logs)
    return items


def check_merge(
    run: Run, caller: Caller, items: Iterable[Any], options: StageOptions, shards: list[Log]
) -> None:
    """Park a job whose shards have read different items, unless each item has run once."""
    name = caller.stage
    stages = [log.state.stages[name] for log in shards]
    cursors = [stage.cursor for stage in stages]
    are_keyed_alike = len({stage.made_from.key for stage in stages}) == 1
    is_read_alike = not run.log.spawned(name).positional or cursors.count(cursors[0]) == len(
        cursors
    )
    if are_keyed_alike and is_read_alike:
        return
    source = as_source(items, options, again=True)
    is_known = run.state.begun_in != 1 or len({cursor.unit for cursor in cursors}) == 1
    if not (options.key or is_known):
        _park(run, name, "The shards have read different numbers of items.")
    if not options.key:
        _check_places(run, name, source, shards)
    left = {row.key for row in _rows(shards, name)}
    missed = []
    for number, entry in enumerate(source.read(None), 1):
        missed += [] if (key := storable(entry.key)) in left else [(number, key)]
        left.discard(key)
    # An item that had no key was settled under a made-up one, and may have a real one by now.
    missed = missed[sum(not is_real(key) for key in left) :]
    why = f"The shards have read different items, and none has run {len(missed)} of today's"
    if missed and missed[0][0] <= min(cursor.unit for cursor in cursors):
        _park(run, name, f"{why}, such as the one with the key {missed[0][1]!r}.")
    if missed and not run.state.stages[name].accepted:
        raise SourceChanged(
            f"{why}, at the end. `accept` leaves those out, and `restart` runs all."
        )


def _check_places(run: Run, name: str, source: Source[Any], shards: list[Log]) -> None:
    for row, key, item in _beside(source, _rows(shards, name)):
        if key is None or (row.outcome == "done" and fit(row.digest, digest(item)) == "other"):
            why = f"Item {row.unit} is not the one that a shard has run there."
            _park(run, name, f"{why} Shards share items out by their places, so none may move.")


def _rows(logs: Iterable[Log], name: str) -> Iterator[UnitRow]:
    """Yield the stage's units that have an outcome in any of these logs, by their numbers."""
    every: list[Iterable[UnitRow]] = []
    for log in (log for log in logs if name in log.state.stages):
        every += rows(log, name, outputs=False), sorted(early_rows(log, name), key=lambda r: r.unit)
    return heapq.merge(*every, key=lambda row: row.unit)


def _beside(
    source: Source[Any], units: Iterator[UnitRow]
) -> Iterator[tuple[UnitRow, str | None, Any]]:
    """Yield each unit with the key and the item that the source now has at its place."""
    entries = iter(source.read(None))
    entry = None
    passed = 0
    for row in units:
        if row.unit > passed:
            entry = next(islice(entries, row.unit - passed - 1, None), None)
            passed = row.unit
        yield (row, storable(entry.key), entry.item) if entry else (row, None, None)


def _park(run: Run, name: str, why: str) -> NoReturn:
    run.fail_at(ev.Place(part="keys", stage=name), SourceChanged(f"{why} {_WAYS_OUT}"))
