"""A small child job, run as one step of its parent and with no log of its own."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lazaretto.errors import ChildFailed, UsageError
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.limits import User
from lazaretto.model.state import JobState
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work.redo_history import has_units_to_redo
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.stages.delegation import Child, first_record, how_it_failed
from lazaretto.tasks.unit import Unit, current_unit
from lazaretto.tasks.units.reused import Earlier
from lazaretto.values.arguments import without_job

_SKIPPED = "Job %s, %s: its inline child has gone on without a unit. `redo` runs that child again."


class _Inline(Hooks):
    """A failure of the child is one of its parent's step, and its permits are its parent's."""

    inline = True
    retries_in_place = False

    def __init__(self, parent: Run) -> None:
        super().__init__()
        self.clock = parent.hooks.clock
        self.limits = parent.hooks.limits
        self._parent = parent

    def limit_user(self, state: JobState) -> User:
        return self._parent.hooks.limit_user(self._parent.state)

    def waiting(self) -> AbstractContextManager[None]:
        return self._parent.hooks.waiting()

    def charged(self, log: Log, failure: ev.Failure, error: BaseException | None) -> None:
        return


def inline(parent: Run, child: Child) -> Callable[..., Any]:
    """The child as a plain function. Its stages' checkpoints last only as long as the call."""
    definition = child._definition

    def call(*args: Any) -> Any:
        unit = current_unit()
        created = first_record(child, args, unit.idempotency_key, {})
        log = Log(MemoryStore(), created.id, "inline")
        log.append(created)
        try:
            while not log.state.ending:
                run = definition.run_here(log, _Inline(parent))
                copes = rules.inline_child_copes(run.owned.final_record, run.tracker.position)
                if not (log.state.ending or copes):
                    raise run.error or UsageError(rules.NOT_INLINE)
        finally:
            _pass_on_declarations(log, unit)
        if log.state.ending.outcome != "succeeded":
            raise ChildFailed(how_it_failed(child.name, log.state.ending))
        if has_units_to_redo(log):
            unit._pending.earlier = earlier = unit._pending.earlier or Earlier()
            earlier.is_incomplete = True
            logging.getLogger("lazaretto").warning(_SKIPPED, unit.job_id, unit._pending.place)
        return definition.codec.decode(log.reader.values.read(log.state.ending.result, 0))

    # So that evidence masks an argument by its parameter's name.
    call.__signature__ = without_job(definition.fn)  # type: ignore[attr-defined]
    return call


def _pass_on_declarations(log: Log, unit: Unit) -> None:
    unit._declarations += [log.state.usd] if log.state.usd else []
    for record in log.reader.scan(log.state, 1, log.state.seq):
        for part in ev.spendings(record.event):
            unit._declarations += (
                [*part.audit.decisions, *part.audit.accesses] if part.audit else []
            )
