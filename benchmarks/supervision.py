"""What supervision costs: a worker's CPU and Redis commands, and Redis's load at 1,000 workers."""

import gc
import logging
import multiprocessing
import random
import resource
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from measuring import sized
from rig import run_parts, spread
from servers import Server

from lazaretto.celery_internals.tasks import never_await_results
from lazaretto.storage.backends.urls import open_store
from lazaretto.storage.cache.workers import Lease
from lazaretto.worker.periodic import repeat
from lazaretto.worker.supervisor.heartbeat import Heartbeat
from lazaretto.worker.supervisor.supervisor import Supervisor
from lazaretto.worker.wiring import connect

SECONDS, SLOTS = sized(20, 10, 0.5), 8
SETTLING = sized(12, 12, 1)


def cpu_seconds(pid):
    """To the nanosecond, and of all the threads of the process and its children."""
    processes = [head := psutil.Process(pid), *head.children(recursive=True)]
    return sum(time.clock_gettime(~each.pid << 3 | 2) for each in processes)


def commands(redis):
    """Those inside scripts and transactions count too."""
    stats = redis.client.info("commandstats")
    return Counter({name.removeprefix("cmdstat_"): each["calls"] for name, each in stats.items()})


def load(pid, redis):
    """The percent of a core that a process uses, and the commands a second that Redis gets."""
    cpu, before = cpu_seconds(pid), commands(redis)
    time.sleep(SECONDS)
    sent = (commands(redis) - before).total() - 1
    return (cpu_seconds(pid) - cpu) / SECONDS * 100, sent / SECONDS


def stock_celery(rig):
    rig.others.append(worker := Server())
    command = [sys.executable, "-m", "celery", "-b", rig.redis.url, "worker", "-c", SLOTS]
    worker.launch([*command, "--without-mingle", "--without-gossip"], rig.folder / "stock.log")
    return worker


def one_worker(make):
    """All three run through the same seconds, each on a Redis of its own."""
    stock, idle, busy = (make("minio") for _ in range(3))
    workers = {
        "stock Celery, idle": (stock_celery(stock), stock),
        "idle": (idle.start_worker(slots=SLOTS).ready(), idle),
        "with eight sleeping units": (busy.start_worker(slots=SLOTS).ready(), busy),
    }
    for _ in range(SLOTS):
        busy.start(1, pace=3600)
    busy.wait_for_unit(1, times=SLOTS)
    time.sleep(SETTLING)
    with ThreadPoolExecutor(3) as threads:
        rounds = [
            [*threads.map(lambda each: load(each[0].process.pid, each[1].redis), workers.values())]
            for _ in range(3)
        ]
    for name, samples in zip(workers, zip(*rounds, strict=True), strict=True):
        cpu, sent = zip(*samples, strict=True)
        print(f"| {name} | {spread(cpu)}% of a core | {spread(sent)} commands a second |")


def simulate(rig, numbers, has_jobs, all_started):
    """The real heartbeats and supervisors of many workers, as threads of this process."""
    logging.disable()
    never_await_results()
    threading.stack_size(2**19)
    # Or all hosts would copy their memory, and make their S3 clients, in the midst of the run.
    gc.disable()
    (store := open_store(rig.given["store"])).get("settings/probe")
    for number in numbers:
        wiring = connect(rig.shop.app, rig.lz._settings, store)
        held = [f"job-{number}-{slot}" for slot in range(SLOTS * has_jobs)]
        lease = Lease(id=f"lease-{number}", worker=f"w{number}", pool="prefork", held=held)
        heartbeat = Heartbeat(wiring.dispatcher, lambda lease=lease: lease)
        heartbeat.beat()
        repeat(lambda heartbeat=heartbeat: time.sleep(heartbeat.beat()), 0)
        Supervisor(wiring.dispatcher, wiring.settings, heartbeat, lease.worker).start()
        if held:
            owners = wiring.dispatcher.cache.key("owners")
            rig.redis.client.hset(owners, mapping=dict.fromkeys(held, lease.id))
            repeat(lambda d=wiring.dispatcher, held=held: as_a_monitor_of_runs(d, held), 0)
        time.sleep(random.uniform(0, SETTLING / 3))
    all_started.wait()
    threading.Event().wait()


def as_a_monitor_of_runs(dispatcher, job_ids):
    """What it asks of Redis in half a second."""
    dispatcher.cache.try_lock("bell", 1)
    for _ in range(2):
        dispatcher.stop_requests.take(job_ids)
        time.sleep(0.25)


def fleet(make, size, has_jobs):
    rig = make("minio")
    rig.dispatcher.rebuild.begin([])
    shares = [range(first, first + 20) for first in range(0, size, 20)]
    context = multiprocessing.get_context("fork")
    all_started = context.Barrier(len(shares) + 1)
    hosts = [
        context.Process(target=simulate, args=(rig, each, has_jobs, all_started)) for each in shares
    ]
    for host in hosts:
        host.start()
    try:
        all_started.wait(600)
        time.sleep(SETTLING)
        cpu, sent = load(rig.redis.process.pid, rig.redis)
        living = len(rig.dispatcher.leases.living())
    finally:
        for host in hosts:
            host.kill()
            host.join()
    kind = "each with eight jobs" if has_jobs else "idle"
    found = f"{sent:.0f} commands a second | Redis: {cpu:.1f}% of a core | {living} leases alive"
    print(f"| {size} workers, {kind} | {found} |", flush=True)


def fleets(make):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for size in sized((100, 1000), [100], [20]):
        fleet(make, size, has_jobs=False)
    # The threads of the last may need more than the machine's cores. Leases then run out.
    for size in sized((100, 500, 1000), [100], [20]):
        fleet(make, size, has_jobs=True)


if __name__ == "__main__":
    run_parts(one_worker, fleets)
