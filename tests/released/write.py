"""Writes this release's store, with a job in every state: python tests/released/write.py

Run it once for each release. A store that is committed is never written again.
"""

import importlib.metadata
import io
import tarfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from lazaretto.model import events as ev
from lazaretto.operations.client import Client
from lazaretto.operations.retention import Collector
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.tasks.run.clock import SkippingClock
from lazaretto.worker.in_process import InProcessWorker

HERE = Path(__file__).parent


class InterruptingAtAWait(SkippingClock):
    def sleep(self, seconds):
        if seconds > 60:
            raise KeyboardInterrupt
        super().sleep(seconds)


def write(code):
    client = Client.on_store(MemoryStore()).with_code(code.app).acting_as("operator")
    jobs = client.jobs
    runner = InProcessWorker(client.catalog, code.app, clock=InterruptingAtAWait())
    code.faults.update(code.FAULTS)

    def start(name, *, run=True):
        call = ev.Call(args=[270 if name == "running" else 3])
        client.catalog.create(ev.Created(id=name, task="everything", call=call), "client", "1")
        with suppress(KeyboardInterrupt):
            runner.drive(name) if run else None

    def finish(name):
        start(name)
        client.reviews.answer(name, True)
        runner.drive(name)

    finish("deleted")
    Collector(client.catalog, client.channel, 0, "operator", governed=True).collect(["deleted"])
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
    client.quarantine.note("quarantined", "Seen before.")
    return client.catalog.store.objects()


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
