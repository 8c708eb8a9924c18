"""Jobs that are run in the test's own process."""

from lazaretto.dispatch.channel import Channel
from lazaretto.model import events as ev
from lazaretto.operations.client import Client
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.reader import snapshot_of
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import Hooks
from lazaretto.worker.in_process import InProcessWorker


def as_job(lz, body, **options):
    """Celery cannot make a task of a lambda."""

    @lz.job(**options)
    def job(job):
        return body(job)

    return job


class Interrupting(Hooks):
    """Gives the job up after each checkpoint, so that every unit starts from a fresh resume."""

    has_saved = False

    def saved(self):
        self.has_saved = True

    def interruption(self, before):
        return "test" if self.has_saved else None


class Bench:
    """One job on a real log, with its quarantine, and the test in place of a worker."""

    def __init__(self, lz, body, *, restless=False, task=None, **options):
        """`task` names a job that is registered already, in place of a `body`."""
        self.task = lz.app.tasks[task] if task else as_job(lz, body, **options)
        self._hooks = Interrupting if restless else Hooks
        self.catalog = Catalog(MemoryStore())
        self.store = self.catalog.store
        self.client = Client(self.catalog, Channel(self.catalog)).with_code(lz.app)
        # An operator who has named no app, so that only the worker checks what they give.
        self.client_without_code = Client(self.catalog, Channel(self.catalog))
        self.queue = self.client.quarantine
        self.jobs = self.client.jobs
        self.reviews = self.client.reviews
        self.catalog.create(ev.Created(id="job", task=self.task.name), "test")

    def log(self, by="test"):
        return Log(self.store, "job", by).load()

    def run(self, job_id="job"):
        """Until it ends or is parked. Returns its report."""
        worker = InProcessWorker(
            self.catalog, self.task.app, hooks=self._hooks, sleep=lambda seconds: None
        )
        log = worker.drive(job_id)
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
