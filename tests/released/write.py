"""Writes this release's store, with a job in every state: python tests/released/write.py

Run it once for each release. A store that is committed is never written again.
"""

import importlib.metadata
import io
import tarfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from lazaretto.dispatch.dispatcher import create
from lazaretto.model import events as ev
from lazaretto.operations.jobs import Jobs
from lazaretto.operations.retention import Collector
from lazaretto.operations.reviews import Reviews
from lazaretto.quarantine.queue import Quarantine
from lazaretto.tasks.services import Services
from lazaretto.worker.in_process import InProcessWorker

HERE = Path(__file__).parent


def interrupt_at_a_wait(seconds):
    if seconds > 60:
        raise KeyboardInterrupt


def write(code):
    services = Services.in_memory(code.app)
    jobs, runner = Jobs(services, "operator"), InProcessWorker(services)
    runner.sleep = interrupt_at_a_wait
    code.faults.update(code.FAULTS)

    def start(name, *, run=True):
        call = ev.Call(args=[270 if name == "running" else 3])
        create(services.catalog, ev.Created(id=name, task="everything", call=call), "client", "1")
        with suppress(KeyboardInterrupt):
            runner.drive(name) if run else None

    def finish(name):
        start(name)
        Reviews(services, "operator").answer(name, True)
        runner.drive(name)

    finish("deleted")
    Collector(services, 0, "operator", governed=True).collect(["deleted"])
    finish("succeeded")
    for name in (
        "quarantined",
        "deferred",
        "failed",
        "waiting",
        "running",
        "reviewed",
        "cancelled",
        "paused",
    ):
        start(name)
    start("queued", run=False)
    jobs.pause("paused")
    jobs.cancel("cancelled")
    runner.drive("cancelled")
    jobs.fork("succeeded", "auto", unit=20)
    Quarantine(services, "operator").note("quarantined", "Seen before.")
    return services.store.objects()


if __name__ == "__main__":
    names = {"__name__": "jobs"}
    # Under a bare name, so that no stack in the store has a path of this machine.
    exec(compile((HERE / "jobs.py").read_text(), "jobs.py", "exec"), names)
    with tarfile.open(
        HERE / f"{importlib.metadata.version('lazaretto')}.tar.gz", "x:gz"
    ) as archive:
        for key, data in sorted(write(SimpleNamespace(**names))):
            (member := tarfile.TarInfo(key)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
