"""Jobs that are run in the test's own process."""

from lazaretto.dispatch.dispatcher import create
from lazaretto.model import events as ev
from lazaretto.operations.jobs import Jobs
from lazaretto.quarantine.queue import Quarantine
from lazaretto.storage.log.reader import snapshot_of
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.tasks.services import Services
from lazaretto.worker.in_process import InProcessWorker


def as_job(lz, body, **options):
    """Celery cannot make a task of a lambda."""

    @lz.job(**options)
    def job(job):
        return body(job)

    return job


class Interrupting(Hooks):
    """Gives the job up after each checkpoint, so that every unit starts from a fresh resume."""

    moved = False

    def progressed(self):
        self.moved = True

    def interruption(self, before):
        return "test" if self.moved else None


class Bench:
    """One job on a real log, with its quarantine, and the test in place of a worker."""

    def __init__(self, lz, body, *, restless=False, task=None, **options):
        """`task` names a job that is registered already, in place of a `body`."""
        self.task = lz.app.tasks[task] if task else as_job(lz, body, **options)
        self._hooks = Interrupting if restless else Hooks
        self.services = Services.in_memory(lz.app)
        self.queue, self.jobs = Quarantine(self.services), Jobs(self.services)
        create(self.services.catalog, ev.Created(id="job", task=self.task.name), "test")

    def run(self, job_id="job"):
        """Until it ends or is parked. Returns its report."""
        self.services.code = self.task.app
        runner = InProcessWorker(self.services, self._hooks)
        runner.sleep = lambda seconds: None
        log = runner.drive(job_id)
        # A snapshot that does not load is passed over in silence, so it is checked here.
        log.reader.put_snapshot(log.state.seq, snapshot_of(log.state))
        assert log.reader._snapshot(log.state.seq) == log.state
        return self.jobs.show(job_id)

    def parked(self):
        assert self.run().state == "quarantined"
        return self.queue.show("job")

    def result(self):
        report = self.run()
        assert report.state == "succeeded", report.quarantine
        return report.result


def entries(source):
    """All of a source's, having checked that each cursor leads to exactly the rest."""
    found = list(source.read(None))
    for done, entry in enumerate(found, 1):
        assert list(source.read(entry.cursor)) == found[done:]
    return found


def items(source):
    return [entry.fault or entry.item for entry in entries(source)]
