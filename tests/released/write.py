"""Writes this release's store, with a job in every state: python tests/released/write.py

Run it once for each release. A store that is committed is never written again.
"""

import io
import sys
import tarfile
import tomllib
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from lazaretto.model import events as ev
from lazaretto.model import rules
from lazaretto.operations.client import Client
from lazaretto.operations.upkeep.limits import LimitCalls
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.storage.backends.memory import MemoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.run.hooks import Hooks, SkippingClock
from lazaretto.values.arguments import stored_call
from lazaretto.worker.in_process import InProcessWorker

HERE = Path(__file__).parent


class InterruptingAtAWait(SkippingClock):
    def sleep(self, seconds):
        if seconds > 60:
            raise KeyboardInterrupt
        super().sleep(seconds)


class BesideOtherJobs(Hooks):
    is_alone = False


def write_jobs(store, code):
    client = Client.on_store(store).with_code(code.app).acting_as("operator")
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


def write_jobs_0_2(store, code):
    client = Client.on_store(store).with_code(code.app).acting_as("operator")
    jobs = client.jobs
    runner = InProcessWorker(client.catalog, code.app, clock=InterruptingAtAWait())
    code.faults.update(code.FAULTS)
    code.faults["new-refused", "flaky", 1] = code.poison_after(lambda: jobs.pause("new-refused"))

    def start(name, *, paid=True):
        call = stored_call(code.newer._definition.fn, [code.Dog(name="Odie")], {}, as_json=True)
        client.catalog.create(ev.Created(id=name, task="newer", call=call), "client", "1")
        if paid:
            jobs.send(name, "paid", 500)
        with suppress(KeyboardInterrupt):
            runner.drive(name)

    start("new-succeeded")
    start("new-unpaid", paid=False)
    for name in ("inside", "in-step", "unknown", "retried", "patched", "over-budget", "refused"):
        start(f"new-{name}")
    for name in ("new-inside", "new-in-step", "new-unknown"):
        lose_worker(client, name)
    start("new-suspect")
    lose_worker(client, "new-suspect")
    suspect = Log(store, "new-suspect", "worker").load()
    code.newer._definition.run_here(suspect, BesideOtherJobs())
    client.quarantine.release("retry", client.quarantine.list(job="new-retried"), spread=0)
    client.quarantine.patch("new-patched", {"n": 2}, partial=True)
    jobs.resume("new-over-budget", budget=5)
    runner.drive(jobs.redo("new-succeeded", "flaky", keys=["2"]))
    LimitCalls(client.acting_as("operator")).set("provider", rate="5/s")


def lose_worker(client, name):
    log = Log(client.catalog.store, name, "supervisor").load()
    log.update(lambda state: rules.worker_lost(state, 0, was_stopping=False))
    client.catalog.update_markers(log.state)


def load(name):
    """Under a bare name, so that no stack in the store has a path of this machine."""
    sys.modules[f"released.{name}"] = module = ModuleType(f"released.{name}")
    exec(compile((HERE / f"{name}.py").read_text(), f"{name}.py", "exec"), vars(module))
    return module


if __name__ == "__main__":
    store = MemoryStore()
    write_jobs(store, load("jobs"))
    write_jobs_0_2(store, load("jobs_0_2"))
    version = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    with tarfile.open(HERE / f"{version}.tar.gz", "x:gz") as archive:
        for key, data in sorted(store.objects()):
            (member := tarfile.TarInfo(key)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
