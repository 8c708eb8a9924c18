"""What stays the same as jobs grow, and what shards gain."""

import json
import multiprocessing
import time
from functools import partial

from measuring import milliseconds, scaled, sized
from rig import interleaved, report, run_parts, spread
from servers import BUCKET, wait_for

from lazaretto.celery_internals.tasks import never_await_results
from lazaretto.model import events as ev
from lazaretto.storage.backends.directory import DirectoryStore
from lazaretto.storage.cache.workers import Lease
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor
from lazaretto.worker.wiring import connect


def one_death(rig, done, **options):
    """Seconds from the child's death to the unit's next start, and the requests between."""
    job = rig.send("dying", scaled(done), **options)
    wait_for(lambda: rig.units(job), 3600)
    time.sleep(1)  # for packing, which is not the resume's
    before = len(rig.proxy.times)
    rig.set(job.id)
    job.get(600)
    died, again = rig.traced("death", job)[0]["at"], rig.traced("unit", job)[1]["at"]
    between = zip(rig.proxy.times[before:], rig.proxy.requests[before:], strict=False)
    return again - died, sum(at < again and job.id in path for at, (_, path) in between)


def resumes(make):
    rig = make("proxy").with_workers()
    found = interleaved(
        3,
        each_200=partial(one_death, rig, 200),
        each_20_000=partial(one_death, rig, 20_000),
        auto_200=partial(one_death, rig, 200, checkpoint="auto"),
        auto_1_000_000=partial(one_death, rig, 1_000_000, checkpoint="auto"),
    )
    for name, samples in found.items():
        seconds, requests = zip(*samples, strict=True)
        print(f"| resume, {name} | {spread(seconds)} s | {spread(requests)} requests |", flush=True)


# Of each unit's item. They cannot be compressed, and are no part of its output.
DIGEST_BYTES = 8


def stored(rig, unit, units, **options):
    units = scaled(units)
    job = rig.send("timed", unit, units, **options)
    result = job.get(3600)
    time.sleep(1)
    pages = rig.minio.client.get_paginator("list_objects_v2")
    pages = pages.paginate(Bucket=BUCKET, Prefix=f"{rig.prefix}/logs/{job.id}/")
    size = sum(found["Size"] for page in pages for found in page["Contents"])
    size -= DIGEST_BYTES * units
    outputs = rig.lz.jobs.outputs(job.id, "work")
    plain = sum(len(json.dumps(each["output"], separators=(",", ":"))) for each in outputs)
    return result["seconds"] * 1e6 / units, result["peak"] / 1024, size / plain


def growth(make):
    # A new process for each job, so that its peak memory is that job's.
    rig = make("minio").with_workers(1, "--max-tasks-per-child", 1)
    for unit in ("nothing", "row"):
        found = interleaved(
            5,
            small=partial(stored, rig, unit, 100_000, checkpoint="auto"),
            large=partial(stored, rig, unit, 1_000_000, checkpoint="auto"),
        )
        small, large = ([*zip(*found[name], strict=True)] for name in ("small", "large"))
        report(f"{unit}: microseconds a unit, 1M / 100k", large[0], small[0], "within 20%")
        report(f"{unit}: peak MiB, 1M / 100k", large[1], small[1], "within 20%")
        print(f"| {unit}: stored / JSON | {spread(small[2])} | {spread(large[2])} | at most 2 |")
        print(f"| {unit}, each, 20,000: stored / JSON | {stored(rig, unit, 20_000)[2]:.2f} |")


def spin(_=None):
    return sum(n * n % 7 for n in range(scaled(40_000_000)))


def shards(make):
    rig = make("minio").with_workers(2)

    def seconds(count):
        return milliseconds(lambda: rig.timed("compute", scaled(100), shards=count)) / 1000

    def plain(count):
        with multiprocessing.get_context("spawn").Pool(count) as pool:
            pool.map(abs, range(count))
            return milliseconds(lambda: pool.map(spin, range(2))) / 1000

    found = interleaved(
        5,
        one=partial(seconds, 1),
        two=partial(seconds, 2),
        a=partial(plain, 1),
        b=partial(plain, 2),
    )
    report("CPU-bound seconds, one worker / two shards", found["one"], found["two"], "at least 1.8")
    report("the machine itself, one process / two", found["a"], found["b"], "")


class Counting(DirectoryStore):
    requests = 0

    def __getattribute__(self, name):
        if name in ("create", "get", "delete", "names"):
            self.requests += 1
        return super().__getattribute__(name)


def supervised(rig, count):
    """Half the jobs are parked, and half queued for a queue that no worker takes from."""
    place, evidence = ev.Place(part="code"), ev.Evidence(detail="")
    failure = ev.Failure(
        place=place, cause="exit", evidence=evidence, fingerprint="f", verdict="park"
    )
    wiring = connect(rig.shop.app, rig.lz._settings, Counting(rig.folder / "store"))
    dispatcher = wiring.dispatcher
    dispatcher.rebuild.begin([])
    for number in range(count):
        log = dispatcher.catalog.create(ev.Created(id=f"j{number}", task="timed", queue="q"), "b")
        if number % 2:
            log.append(failure)
        dispatcher.sync(log)
    lease = Lease(id="bench", worker="bench")
    heartbeat = Heartbeat(dispatcher, lambda: lease)
    repeat(heartbeat.beat, 0.1)
    Supervisor(dispatcher, wiring.settings, heartbeat, "bench").start()
    wait_for(lambda: not dispatcher.index.news(1), 600)
    return dispatcher.catalog.store


def count_idle_requests(rig_for):
    never_await_results()
    stores = {count: supervised(rig, count) for count, rig in rig_for.items()}
    before = {count: store.requests for count, store in stores.items()}
    time.sleep(60 * (minutes := sized(2, 1, 0.05)))
    for count, store in stores.items():
        print(f"| {count} idle jobs | {(store.requests - before[count]) / minutes} a minute |")


def idle(make):
    """In a process of its own, so that the supervisors' threads end before their store does."""
    rig_for = {count: make("directory") for count in map(scaled, (100, 10_000))}
    counter = multiprocessing.get_context("fork").Process(
        target=count_idle_requests, args=[rig_for]
    )
    counter.start()
    counter.join()
    assert counter.exitcode == 0


if __name__ == "__main__":
    run_parts(resumes, growth, shards, idle)
