"""A job run here and now, as `task_always_eager`, `.apply()` and a plain call ask for.

There is no worker and no quarantine, and the log lives in memory.
"""

from collections.abc import Callable, Container
from typing import Any

from celery import Celery

from lazaretto.dispatch.delivery import error_for_celery
from lazaretto.errors import UnitFailed
from lazaretto.model import events as ev
from lazaretto.quarantine.actions import carry_out_requests
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.limits import MemoryLimits
from lazaretto.storage.log.sent_values import SentValue, SentValues
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definitions, local_owner
from lazaretto.tasks.run.hooks import Clock, Hooks


class InProcessWorker:
    """Stands in for worker and supervisor, with only a store. Children run one after another."""

    def __init__(
        self,
        catalog: Catalog,
        app: Celery,
        *,
        hooks: Callable[[], Hooks] = Hooks,
        clock: Clock | None = None,
        answered: Container[str] = (),
    ) -> None:
        """The reviews and waits in `answered` are about to get an answer, and are not to time out.

        With a `clock` of their own, the jobs have limits of their own too.
        """
        self._catalog = catalog
        self._definitions = Definitions(app)
        self._hooks = hooks
        self._clock = clock or Hooks.clock
        self._limits = MemoryLimits(clock.now) if clock else Hooks.limits
        self._answered = answered
        # The last exception that has ended a run.
        self.error: BaseException | None = None

    def drive(self, job_id: str) -> Log:
        """Run a job until it ends, or until only a person could move it."""
        while True:
            log = self._definitions.load_log(self._catalog.store, job_id, "in-process")
            carry_out_requests(log, self._catalog.inbox)
            self._catalog.update_markers(log.state)
            if log.state.phase == "queued":
                self._run(log)
                self._see_to_requests()
            elif log.state.phase != "waiting" or not self._outwait(log):
                return log

    def _see_to_requests(self) -> None:
        for item in [*self._catalog.inbox.all()]:
            if item.request:
                self.drive(item.job_id)
            self._catalog.inbox.remove(item)

    def _outwait(self, log: Log) -> bool:
        state = log.state
        catalog = self._catalog
        assert state.wait
        if not state.wait.children:
            if state.is_shard and catalog.view(state.public_id).state.phase == "queued":
                return False
            if state.wait.sent:
                return self._outwait_value(log, state.wait.sent)
            if state.wait.review in self._answered:
                return False
            self._clock.sleep(0 if state.wait.review else state.wait.seconds or 0)
            return state.wait.seconds is not None and log.append(ev.Woken(review=state.wait.review))
        for child in state.stages[state.wait.children].children:
            self.drive(child)
            if log.catch_up():  # a shard has woken it
                return True
        return log.update(catalog.end_of_wait) is not None

    def _outwait_value(self, log: Log, name: str) -> bool:
        """Nobody can send one meanwhile, so a timeout is taken at once."""
        if name not in self._answered and log.state.wait and log.state.wait.seconds:
            none = SentValue(name=name, who=log.by, at=self._clock.date(), timed_out=True)
            SentValues(log.reader).offer(none)
        return log.update(self._catalog.end_of_wait) is not None

    def _run(self, log: Log) -> None:
        definition = self._definitions.get(log.state.task)
        assert definition
        if log.state.ending and not log.state.must_catch_up:
            definition.claim(log, local_owner(log))
        else:
            hooks = self._hooks()
            hooks.clock = self._clock
            hooks.limits = self._limits
            run = definition.run_here(log, hooks)
            self.error = run.error or self.error
        if log.state.ending and log.state.phase == "running":
            log.append(ev.Delivered())
            self._catalog.cancel_children(log.state.id, log.state.open_children)


def run_eagerly(app: Celery, created: ev.Created) -> Any:
    """The job's result, as JSON data."""
    catalog = Catalog(MemoryStore())
    catalog.create(created, "in-process")
    worker = InProcessWorker(catalog, app)
    log = worker.drive(created.id)
    if not (ending := log.state.ending):
        for entry in catalog.summary(log.state).entries:
            raise UnitFailed(f"Job {entry.job_id}, {entry.place}: {entry.detail}") from worker.error
        reason = log.state.pause or log.state.wait
        why = reason.why if reason else log.state.last_action
        raise UnitFailed(
            f"Job {created.id} is {log.state.name} ({why}), which needs a worker. Send it to one "
            "with .delay(), and with task_always_eager off."
        )
    if ending.outcome != "succeeded":
        raise error_for_celery(ending)
    return log.reader.values.read(ending.result, log.state.seq)
