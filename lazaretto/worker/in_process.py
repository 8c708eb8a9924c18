"""A job run here and now, as `task_always_eager`, `.apply()` and a plain call ask for.

There is no worker and no quarantine, and the log lives in memory.
"""

import os
import time
from collections.abc import Callable
from typing import Any

from celery import Celery

from lazaretto.dispatch.delivery import error_for_celery
from lazaretto.dispatch.dispatcher import cancel_children, create
from lazaretto.errors import UnitFailed
from lazaretto.evidence.masking import Masker
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.operations.requests import carry_out_requests
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.services import Services


class InProcessWorker:
    """Stands in for worker and supervisor, with only a store. Children run one after another."""

    def __init__(self, services: Services, hooks: Callable[[], Hooks] = Hooks) -> None:
        self._services, self._hooks = services, hooks
        self.sleep: Callable[[float], object] = time.sleep
        self.error: BaseException | None = None
        # The reviews that somebody is about to answer, and that are not to time out.
        self.answers: set[str] = set()

    def drive(self, job_id: str) -> Log:
        """Run a job until it ends, or until only a person could move it."""
        while True:
            log = self._services.log(job_id, "in-process")
            carry_out_requests(log, self._services.inbox)
            self._services.catalog.update_markers(log.state)
            if log.state.phase == "queued":
                self._run(log)
                self._see_to_requests()
            elif log.state.phase != "waiting" or not self._outwait(log):
                return log

    def _see_to_requests(self) -> None:
        for note in [*self._services.inbox.all()]:
            if note.request:
                self.drive(note.job_id)
            self._services.inbox.remove(note)

    def _outwait(self, log: Log) -> bool:
        state, catalog = log.state, self._services.catalog
        assert state.wait
        if not state.wait.children:
            if state.is_shard and catalog.view(state.public_id).state.phase == "queued":
                return False
            if state.wait.review in self.answers:
                return False
            self.sleep(0 if state.wait.review else state.wait.seconds or 0)
            return state.wait.seconds is not None and log.append(ev.Woken(review=state.wait.review))
        for child in state.stages[state.wait.children].children:
            self.drive(child)
            if log.catch_up():  # a shard has woken it
                return True
        return log.update(catalog.end_of_wait) is not None

    def _run(self, log: Log) -> None:
        definition = self._services.definition(log.state.task)
        assert definition
        owner = ev.Owner(lease="", run="", worker="in-process", pid=os.getpid())
        log.append(definition.claim(owner, 0))
        if not log.state.ending:
            masker = Masker(definition.options.redact)
            run = Run(log, definition.options, 0, self._hooks(), masker)
            run.attempt(lambda: definition.call(run, log.created().call))
            run.conclude()
            self.error = run.error or self.error
            if run.owns and not log.state.ending:  # it had no last word, as after a death
                log.append(rules.release(log.state, "it crashed"))
        if log.state.ending:
            log.append(ev.Delivered())
            cancel_children(self._services.catalog, log.state.id, log.state.open_children)


def run_eagerly(app: Celery, created: ev.Created) -> Any:
    """The job's result, as JSON data."""
    services = Services.in_memory(app)
    create(services.catalog, created, "in-process")
    log = (runner := InProcessWorker(services)).drive(created.id)
    if not (ending := log.state.ending):
        for entry in services.catalog.summary(log.state).entries:
            raise UnitFailed(f"Job {entry.job_id}, {entry.place}: {entry.detail}") from runner.error
        why = log.state.wait.why if log.state.wait else log.state.last_action
        raise UnitFailed(f"Job {created.id} is {log.state.name} ({why}), which needs a worker.")
    if ending.outcome != "succeeded":
        raise error_for_celery(ending)
    return log.reader.values.read(ending.result, log.state.seq)
