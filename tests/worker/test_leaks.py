"""What a job leaves behind, in a worker's processes and in Redis, does not add up."""

import os
from contextlib import suppress
from pathlib import Path

import bulky
import pytest
from cases import long
from faults import fault, poison, segfault, value_error
from servers import wait_for


def held_by(process):
    """Its descriptors and mappings of slots and stacks."""
    names = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            names.append(os.readlink(link))
    return [name for name in names if any(f"/{part}" in name for part in ("runs/", "stacks/"))]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
@pytest.mark.parametrize(
    ("pool", "without_gc"), [("prefork", "1"), long("prefork", ""), long("threads", "1")]
)
def test_no_process_keeps_the_slot_of_a_run_that_is_over(cluster, pool, without_gc):
    cluster.module = bulky
    worker = cluster.start_worker("--pool", pool, SHOP_WITHOUT_GC=without_gc)
    jobs = [cluster.start(2, {1: fault(segfault, times=1)})] if pool == "prefork" else []
    for options in ({}, {"concurrency": 2}, {"checkpoint": "auto"}, {"awaited": True}) * 2:
        jobs.append(cluster.start(2, {2: fault(value_error, times=1)}, pace=0.03, **options))
    for job in jobs:
        cluster.delivered(job)
    cluster.parked(cluster.start(1, {1: fault(poison)}))
    processes = [worker.process, *worker.children()]
    with suppress(AssertionError):
        wait_for(lambda: not any(map(held_by, processes)), 10)
    assert [len(held_by(each)) for each in processes] == [0] * len(processes)


@pytest.mark.long
def test_redis_keeps_nothing_of_jobs_that_have_been_deleted(shared):
    client = shared.redis.client
    prefix = shared.dispatcher.cache.key()
    jobs = [shared.shop.hostile.delay(f"stage {letter}") for letter in "abc"]
    jobs.append(shared.start(2, {1: fault(poison)}, on_poison="skip"))
    fingerprints = wait_for(lambda: len(found := shared.lz.quarantine.list()) == 4 and found)
    traces = {each.fingerprint for each in fingerprints} | {job.id for job in jobs}
    assert len(traces) == 8
    shared.set("fixed")
    wait_for(lambda: not shared.dispatcher.index.news(1))
    shared.clear()
    readers = {b"string": client.get, b"hash": client.hgetall, b"set": client.smembers}
    readers |= {b"zset": lambda key: client.zrange(key, 0, -1)}

    def left():
        lasting = [key for key in client.keys(f"{prefix}*") if client.ttl(key) == -1]
        contents = {key: readers.get(client.type(key), repr)(key) for key in lasting}
        return [
            key
            for key, content in contents.items()
            if b"bookmark" not in key and any(each in f"{key} {content}" for each in traces)
        ]

    with suppress(AssertionError):
        wait_for(lambda: not left(), 15)
    assert left() == []
