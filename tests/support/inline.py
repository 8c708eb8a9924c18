"""Jobs that are run in the test's own process."""

from lazaretto import Cost, Governance, Poison
from lazaretto.dispatch.channel import Channel
from lazaretto.model import events as ev
from lazaretto.operations.client import Client
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.catalog import Catalog
from lazaretto.storage.log.reader import snapshot_of
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import Hooks, SkippingClock
from lazaretto.worker.in_process import InProcessWorker

# Shares checkpoints, and never writes one for the time that has passed.
AUTO = {"checkpoint": "auto", "checkpoint_after": Cost(ms=10**7)}
GOVERNED = Governance("examiner", "2", "policy-7", "rules-9")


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

    def __init__(self, lz, body, *, restless=False, task=None, begun_in=None, **options):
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
        self.catalog.create(ev.Created(id="job", task=self.task.name, begun_in=begun_in), "test")

    def log(self, by="test"):
        return Log(self.store, "job", by).load()

    def run(self, job_id="job"):
        """Until it ends or is parked. Returns its report."""
        worker = InProcessWorker(
            self.catalog, self.task.app, hooks=self._hooks, clock=SkippingClock()
        )
        log = worker.drive(job_id)
        # A snapshot that does not load is passed over in silence, so it is checked here.
        log.reader.put_snapshot(log.state.seq, snapshot_of(log.state))
        loaded = log.reader._snapshot(log.state.seq)
        assert loaded == log.state or repr(loaded) == repr(log.state)  # NaN equals nothing
        return self.jobs.show(job_id)

    def records(self, kind=None, job_id="job"):
        return [each for each in self.jobs.log(job_id) if kind in (None, each["kind"])]

    def kinds(self, job_id="job"):
        return [record["kind"] for record in self.records(job_id=job_id)]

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


def poisoned(*_):
    raise Poison("no")


def mapping(lz, fn, items, *, restless=False, **options):
    """A job of one map, whose result is its keys with their outputs."""
    unit = (lambda batch: [*map(fn, batch)]) if "batch_size" in options else fn
    return Bench(lz, lambda job: [*job.map("s", unit, items, **options).items()], restless=restless)


def throw(error):
    raise error


def flaky(times):
    """A function that fails on its first calls, so that the job runs again from the top."""
    left = [times]

    def call(value=None):
        left[0] -= 1
        if left[0] >= 0:
            raise ValueError("not yet")
        return value

    return call
