"""Counts the crashes of a plain task whose message keeps coming back, and holds it at the last.

A task is held only by a worker that has its message in hand, so that no copy is left in the broker.
"""

import logging
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from lazaretto import shared_clock
from lazaretto.dispatch.dispatcher import Dispatcher
from lazaretto.dispatch.task_message import first_record, log_id_of
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import plain
from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.model.state import JobState
from lazaretto.storage.cache.task_runs import NotedRun, NotedRuns
from lazaretto.storage.cache.workers import Lease
from lazaretto.storage.log.writer import Log
from lazaretto.worker.ipc.task_files import Answer, TaskRun
from lazaretto.worker.monitor.task_evidence import TaskEvidence
from lazaretto.worker.reporting import about

_PAUSE = 0.05
_UNSEEN = "A worker that had its message was lost. Whether it had started there is not known."

logger = logging.getLogger("lazaretto")


class CrashCounter:
    """Answers the main process's questions about a task. Any thread may call it.

    Args:
        is_steady: tells whether Redis has lately been in reach, so that leases can be believed.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        lease: Lease,
        evidence: TaskEvidence,
        is_steady: Callable[[], bool],
    ) -> None:
        self._dispatcher = dispatcher
        self._lease = lease
        self._evidence = evidence
        self._is_steady = is_steady
        self._noted = NotedRuns(dispatcher.cache)

    def arrived(self, run: TaskRun) -> Answer:
        """Judge a message that has been delivered before. The store is asked only after a death."""
        log_id = log_id_of(run.message, run.task_id)
        earlier = self._noted.get(log_id)
        if earlier and (dead := self._if_dead(earlier)) and self._noted.drop(log_id, dead.run):
            state = self._count_earlier(run, dead)
            if state.phase == "quarantined":
                return Answer(is_held=True)
        else:
            state = (log := self._log_if_any(log_id)).state
            # Whoever has parked it may never have learnt that its write had succeeded.
            if rules.has_had_its_runs(state):
                self._dispatcher.sync(log)
        note = self._note(run, follows_unknown=not (earlier or state.wait))
        return Answer(
            rules.has_had_its_runs(state), rules.is_last_run(state), note.model_dump_json()
        )

    def died(self, run: TaskRun, failure: ev.Failure) -> Answer:
        """Count a crash of which the main process has told, while it still has the message."""
        self.forget(run)
        return Answer(is_held=self._count(run, failure).phase == "quarantined")

    def leaves(self, run: TaskRun, failure: ev.Failure) -> None:
        """Leave word of a death for the worker that gets the message next."""
        note = NotedRun.model_validate_json(run.note) if run.note else self._note(run)
        masked = self._first_record(run, failure).failure
        self._noted.put(note.model_copy(update={"failure": masked}))

    def forget(self, run: TaskRun) -> None:
        """See to it that the end of this worker is not held against a run."""
        if run.note:
            self._noted.drop(log_id_of(run.message, run.task_id), run.token)

    def ended(self, run: TaskRun, at: float, loss: str) -> None:
        """Close the log of a task that has crashed or seemed lost, and has now run to its end."""
        self.forget(run)
        log = self._log_if_any(log_id_of(run.message, run.task_id))
        ended_at = shared_clock.now() - timedelta(seconds=time.monotonic() - at)
        decide = partial(rules.ran_after_all, run=run.token, at=ended_at, loss=loss)
        if decide(log.state):
            with self._dispatcher.schedule.guard(log.state.id):
                log.update(decide)
                self._dispatcher.sync(log)

    def _note(self, run: TaskRun, *, follows_unknown: bool = False) -> NotedRun:
        return NotedRun(
            log_id=log_id_of(run.message, run.task_id),
            run=run.token,
            lease=self._lease.id,
            worker=self._lease.worker,
            follows_unknown=follows_unknown,
        )

    def _log_if_any(self, log_id: str) -> Log:
        dispatcher = self._dispatcher
        log = Log(dispatcher.catalog.store, log_id, self._lease.worker)
        may_exist = dispatcher.index.get(log_id) or not dispatcher.rebuild.complete()
        return log.load() if may_exist else log

    def _if_dead(self, first: NotedRun) -> NotedRun | None:
        """Wait until an earlier run's lease is renewed or runs out. Return its note if it is dead.

        A broker may deliver a message again at once, and also while its first run goes on.
        """
        leases = self._dispatcher.leases
        lease = Lease(id=first.lease, worker=first.worker)
        before = float("inf")
        fair_until = time.monotonic() + self._dispatcher.lease_seconds / 2
        while (note := self._noted.get(first.log_id)) and note.run == first.run:
            if note.failure:
                return note
            [left] = leases.seconds_left([lease])
            # If we have had no Redis lately, its worker gets the time for two renewals.
            if not left and (self._is_steady() or time.monotonic() > fair_until):
                return note
            if left > before or first.lease == self._lease.id:
                break
            before = left
            time.sleep(_PAUSE)
        return None

    def _count_earlier(self, run: TaskRun, dead: NotedRun) -> JobState:
        lost = self._evidence.lost(run._replace(token=dead.run))
        evidence = lost.evidence.model_copy(update={"worker": dead.worker})
        failure = dead.failure or lost.model_copy(update={"evidence": evidence})
        # One that takes its worker down at once leaves no trace of its first run.
        if dead.follows_unknown:
            unseen = {"run": f"{dead.run}-before", "evidence": ev.Evidence(detail=_UNSEEN)}
            self._count(run, lost.model_copy(update=unseen))
        return self._count(run, failure)

    def _count(self, run: TaskRun, failure: ev.Failure) -> JobState:
        created = self._first_record(run, failure)
        state = self._dispatcher.adopt_task(created, self._lease.worker, counts=True)
        assert created.failure
        is_held = state.phase == "quarantined"
        what = "is held in quarantine" if is_held else "will be delivered again"
        attempts = state.failures_at(rules.TASK).attempts
        evidence = created.failure.evidence
        logger.log(
            logging.ERROR if is_held else logging.WARNING,
            "Task %s %s, after crash %d of %d. %s",
            *(plain(Masker().text(f"{run.task}[{run.task_id}]")), what, attempts, rules.MOST_RUNS),
            plain(f"{evidence.detail}\n{evidence.stack}".strip(), lines=True),
            extra=about(run.task_id),
        )
        return state

    def _first_record(self, run: TaskRun, failure: ev.Failure) -> ev.Created:
        return first_record(self._dispatcher.app, run.message, run.task_id, run.task, failure)
