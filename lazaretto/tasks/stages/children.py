"""Hands a stage to child jobs, each started exactly once whatever crashes.

Their ids follow from the parent's, and are in its log before any of them exists.
"""

import json
import uuid
from collections.abc import Callable

from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.storage.backends.base import overlapped
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.run import Run

_NAMESPACE = uuid.UUID("6b1d7c52-3e0a-4c57-8f1e-6368696c6472")


def child_ids(run: Run, stage: str, count: int) -> list[str]:
    edition = run.state.restarts.get(stage, 0)
    names = (json.dumps([run.state.id, stage, edition, number]) for number in range(count))
    return [str(uuid.uuid5(_NAMESPACE, name)) for name in names]


def await_children(
    run: Run,
    stage: str,
    why: str,
    describe: Callable[[int], ev.Created],
    *,
    are_new: bool = False,
) -> list[Log]:
    """Return the children's logs once the wait is over. Until then, free the worker to send them.

    `are_new` says that this very run has named them, so that none can have a log yet.
    """
    catalog = Catalog(run.log.reader.store)
    ids = run.state.stages[stage].children
    # Before damage, a record that is now void may have named them too.
    are_new = are_new and not run.state.voids

    def start(number: int) -> Log:
        log = Log(catalog.store, ids[number], run.log.by)
        if are_new or not log.view().state.seq:
            return catalog.create(describe(number), run.log.by, run.log.version)
        if log.state.seq == 1:  # we may have died before its markers were written
            catalog.update_markers(log.state)
        return log

    logs = [*overlapped(catalog.store, start, range(len(ids)))]
    if rules.must_await((log.state for log in logs), sharded=run.state.stages[stage].sharded):
        run.suspend(ev.Waiting(wait=ev.Wait(why=why, children=stage)))
    return logs
