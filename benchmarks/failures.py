"""What everyday failures, a shared limit and a far store cost. Arguments name the parts to run."""

import asyncio
import random
import time
from bisect import bisect_left
from functools import partial

import psutil
from measuring import milliseconds, scaled, sized
from rig import interleaved, report, run_parts, spread
from servers import wait_for

from lazaretto.model import rules

CALLS = scaled(1600)
ROWS = scaled(50_000)


async def plain_loop():
    """The same calls and the same waits. A call that waits leaves its place to another."""
    places = asyncio.Semaphore(32)

    async def call(number):
        async with places:
            await asyncio.sleep(0.2)
        if number % 20 == 0:
            await asyncio.sleep(rules.backoff(1, 0, random.random()))
            async with places:
                await asyncio.sleep(0.2)

    await asyncio.gather(*map(call, range(1, CALLS + 1)))


def flaky_calls(make):
    rig = make("proxy", delay=0.03)
    del rig.given["retry_backoff_seconds"]
    rig.with_workers()
    runs = []

    def ours():
        job = rig.send("flaky", CALLS)
        seconds = milliseconds(lambda: job.get(600)) / 1000
        runs.append(len(rig.traced("run", job)))
        return seconds

    found = interleaved(
        3, plain=lambda: milliseconds(lambda: asyncio.run(plain_loop())) / 1000, ours=ours
    )
    report(
        f"{CALLS:,} flaky calls / a plain loop, s", found["ours"], found["plain"], "at most 1.35"
    )
    print(f"| runs of the job function | {spread(runs)} | 1 |", flush=True)


def skipped_rows(make):
    rig = make("proxy").with_workers()

    def requests(every, **options):
        job = rig.send("bad_rows", ROWS, every, checkpoint="auto", on_poison="skip", **options)
        job.get(600)
        wait_for(lambda: not rig.dispatcher.index.news(1))
        return sum(job.id in path for _, path in rig.proxy.requests), len(rig.traced("read", job))

    clean, _ = requests(0)
    for name, options in {
        "Poison": {},
        "an exception, max_attempts=1": {"poison": False, "max_attempts": 1},
        "an exception, three attempts": {"poison": False},
    }.items():
        count, reads = requests(100, **options)
        each = (count - clean) / (ROWS // 100)
        print(f"| rows skipped by {name} | {each:.2f} requests each | source read {reads} times |")


def many_poisoned(make):
    rig = make("directory").with_workers()

    def costs(count):
        count = scaled(count)
        job = rig.send("bad_rows", 2 * count, 2, checkpoint="auto", on_poison="defer")
        running = milliseconds(lambda: wait_for(lambda: job.state == "QUARANTINED", 3600))
        wait_for(lambda: not rig.dispatcher.index.news(1), 600)
        listing = milliseconds(lambda: rig.cli("quarantine", "list", "--json"))
        rig.set(job.id)
        releasing = milliseconds(lambda: rig.cli("quarantine", "retry", "--all", "--yes"))
        rerunning = milliseconds(lambda: job.get(3600))
        return [each / count for each in (running, listing, releasing, rerunning)]

    found = interleaved(3, small=partial(costs, 1000), large=partial(costs, 10_000))
    small, large = ([*zip(*found[name], strict=True)] for name in ("small", "large"))
    for index, name in enumerate(("running", "listing", "retry --all", "running them again")):
        report(
            f"{name}: ms each, 10,000 / 1,000 poisoned", large[index], small[index], "at most 1.5"
        )


def one_bad_row(make):
    rig = make("directory").with_workers()
    counts = []
    for bad in (1, 137, 250, 333, 500):
        job = rig.send("bad_batch", 500, bad)
        job.get(600)
        counts.append(len(rig.traced("batch", job)))
    print(
        f"| calls for one bad row in a batch of 500 | {spread(counts)} | at most 22 |", flush=True
    )


def lost_worker(make):
    rig = make("minio").with_workers()
    job = rig.send("lost_in_a_batch", 20, 500)
    wait_for(lambda: not rig.workers[0].alive)
    rig.with_workers()
    job.get(600)
    calls = len(rig.traced("batch", job))
    print(f"| calls for 20 batches of 500, with a lost worker | {calls} | at most 45 |", flush=True)


def flaky_steps(make):
    rig = make("directory").with_workers()
    for steps in (sized(500, 500, 40), sized(1000, 1000, 80)):
        (job := rig.send("flaky_steps", steps)).get(600)
        calls = len(rig.traced("step", job))
        print(f"| job.step calls for {steps}, of which 1 in 20 fails once | {calls} | linear |")


def many_skipped(make):
    """Each size has a new worker, so that a process's peak is that of one job."""

    def costs(count):
        rig = make("directory").with_workers()
        rig.timed("nothing", 1)
        worker = psutil.Process(rig.workers[0].process.pid)
        monitor, pool = worker.children()
        processes = {"main": worker, "monitor": monitor, "pool": pool}
        before = {name: each.memory_info().rss for name, each in processes.items()}
        peaks = dict(before)
        began = time.perf_counter()
        job = rig.send("bad_rows", 2 * count, 2, checkpoint="auto", on_poison="skip")
        while (
            rig.dispatcher.index.unfinished_ids() or not job.ready() or rig.dispatcher.index.news(1)
        ):
            time.sleep(0.1)
            peaks = {n: max(peaks[n], each.memory_info().rss) for n, each in processes.items()}
        found = {"ms": (time.perf_counter() - began) * 1000}
        found |= {
            f"KiB in the {name} process": (peaks[name] - before[name]) / 1024 for name in peaks
        }
        found["KiB in Redis"] = rig.redis.client.info("memory")["used_memory_peak"] / 1024
        rig.close()
        return {name: each / count for name, each in found.items()}

    few, many = sized((10_000, 100_000), (1000, 10_000), (20, 200))
    small, large = costs(few), costs(many)
    for name in small:
        both = f"{large[name]:.3g} | {small[name]:.3g}"
        print(f"| {name} for each of {many:,} and of {few:,} skipped rows | {both} | within 1.3 |")


def shared_limit(make):
    rig = make("minio").with_workers(2)
    jobs = [rig.send("limited", scaled(400), concurrency) for concurrency in (4, 32)]
    for job in jobs:
        job.get(600)
    times = sorted(each["at"] for each in rig.traced("unit"))
    busiest = max(bisect_left(times, at + 2) - index for index, at in enumerate(times))
    used = (len(times) - 1) / (times[-1] - times[0]) / 40
    halfway = [each["job"] for each in rig.traced("unit")][: len(times) // 2]
    print(f"| 40/s over two workers: the busiest 2 s | {busiest / 80:.3f} | at most 1.15 |")
    print(f"| the share of it that was used | {used:.3f} | at least 0.9 |")
    print(
        f"| the share of the job with 4 at once | {halfway.count(jobs[0].id) / len(halfway):.2f} |"
    )


FAR = sized(0.4, 0.4, 0.02)


def trips(rig, job_id, start, end=float("inf")):
    """The longest chain of the job's requests in which each began after the last was answered."""
    requests = zip(rig.proxy.times, rig.proxy.requests, strict=False)
    count = 0
    answered = start
    for at in sorted(at for at, (_, path) in requests if job_id in path and at < end):
        if at >= answered:
            count += 1
            answered = at + FAR
    return count


def round_trips(make):
    rig = make("proxy").with_workers()
    rig.timed("nothing", 1)

    def far(delay):
        rig.proxy.fault = lambda method, path: time.sleep(delay)

    def one_unit():
        far(FAR)
        began = time.time()
        job = rig.shop.one_unit.delay()
        sent = time.time()
        job.get(60)
        time.sleep(6 * FAR)  # for all that follows the result
        sending = trips(rig, job.id, began, sent - FAR / 2)
        return sending, trips(rig, job.id, began) - sending

    def resume():
        far(0)
        job = rig.send("dying", 58)
        wait_for(lambda: rig.units(job))
        far(FAR)
        rig.set(job.id)
        job.get(600)
        return trips(
            rig, job.id, rig.traced("death", job)[0]["at"], rig.traced("unit", job)[1]["at"]
        )

    found = interleaved(3, one_unit=one_unit, resume=resume)
    sending, working = zip(*found["one_unit"], strict=True)
    print(f"| round trips: .delay() | {spread(sending)} | at most 2 |")
    print(f"| round trips: a one-unit job on its worker | {spread(working)} | at most 10 |")
    print(f"| round trips: a resume after 60 records | {spread(found['resume'])} | at most 14 |")


if __name__ == "__main__":
    everyday = flaky_calls, flaky_steps, skipped_rows, one_bad_row, lost_worker
    run_parts(*everyday, many_poisoned, many_skipped, shared_limit, round_trips)
