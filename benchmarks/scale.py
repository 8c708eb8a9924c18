"""What stays the same as jobs grow, and what shards gain."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from measuring import milliseconds
from rig import interleaved, report, rigs, spread
from servers import BUCKET, wait_for

from lazaretto.model import events as ev
from lazaretto.tasks.dispatch import create


def one_death(rig, done, **options):
    """Seconds from the child's death to the unit's next start, and the requests between."""
    job = rig.send("dying", done, **options)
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


def stored(rig, unit, units, **options):
    job = rig.send("timed", unit, units, **options)
    result = job.get(3600)
    time.sleep(1)
    pages = rig.minio.client.get_paginator("list_objects_v2")
    pages = pages.paginate(Bucket=BUCKET, Prefix=f"{rig.prefix}/logs/{job.id}/")
    size = sum(found["Size"] for page in pages for found in page["Contents"])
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


def shards(make):
    rig = make("minio").with_workers(2)

    def seconds(count):
        return milliseconds(lambda: rig.timed("compute", 200, shards=count)) / 1000

    found = interleaved(3, one=partial(seconds, 1), two=partial(seconds, 2))
    report("CPU-bound seconds, one worker / two shards", found["one"], found["two"], "at least 1.8")


def idle(make):
    """Half are parked, and half queued for a queue that no worker takes from."""
    place, evidence = ev.Place(part="code"), ev.Evidence(detail="")
    failure = ev.Failure(
        place=place, cause="exit", evidence=evidence, fingerprint="f", verdict="park"
    )
    rates = {}
    for count in (100, 10_000):
        rig = make("proxy")
        services = rig.lz._services

        def add(number, services=services):
            log = create(
                services.catalog, ev.Created(id=f"j{number}", task="timed", queue="q"), "b"
            )
            if number % 2:
                log.append(failure)
            services.dispatcher.settle(log)

        with ThreadPoolExecutor(4) as threads:
            [*threads.map(add, range(count))]
        rig.with_workers()
        index, agenda = services.dispatcher.index, services.dispatcher.agenda
        wait_for(lambda: agenda.complete() and not index.news(1), 3600)  # noqa: B023
        rates[count] = rig
    time.sleep(30)
    before = {count: len(rig.proxy.requests) for count, rig in rates.items()}
    time.sleep(120)
    for count, rig in rates.items():
        rate = (len(rig.proxy.requests) - before[count]) / 2
        print(f"| {count} idle jobs | {rate} requests a minute |")


if __name__ == "__main__":
    for part in (resumes, growth, shards, idle):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with rigs() as make:
                part(make)
