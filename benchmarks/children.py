"""`delegate_map` with its first child parked: the cost of a child, and another job's resume.

Usage: children.py [SMALL LARGE]. The store is PostgreSQL, and every call of it is counted.
"""

import sys
import time
from datetime import datetime

import crowd_shop
from measuring import scaled
from rig import rigs
from servers import Postgres, wait_for

SIZES = [*map(int, sys.argv[1:])] or [scaled(500), scaled(10_000)]
PATIENCE = 3600


def resume_seconds(rig):
    """From the end of another job's backoff to its next claim."""
    job = rig.shop.stumble.delay()
    wait_for(lambda: len(rig.traced("stumble", job)) == 2, PATIENCE)
    [failure] = rig.records(job, "failure")
    claim = rig.records(job, "claimed")[1]
    passed = datetime.fromisoformat(str(claim["at"])) - datetime.fromisoformat(str(failure["at"]))
    return passed.total_seconds() - failure["wait"]["seconds"]


def measure(rig, count):
    before = crowd_shop.requests(rig)
    commands = rig.redis.client.info()["total_commands_processed"]
    began = time.monotonic()
    job = rig.shop.parent.delay(count, {0: "parked"})
    [entry] = wait_for(rig.lz.quarantine.list, PATIENCE)
    late = resume_seconds(rig)
    while len(rig.traced("child")) < count:
        time.sleep(count / 5000)
    rig.set("fixed")
    rig.lz.quarantine.retry(entry.job_id)
    assert job.get(PATIENCE) == count * (count - 1)
    seconds = time.monotonic() - began
    commands = rig.redis.client.info()["total_commands_processed"] - commands
    after = crowd_shop.requests(rig)
    for name in ("flag-fixed", "trace"):
        (rig.folder / name).unlink()
    return {
        "store requests a child": (after.count - before.count) / count,
        "bytes read a child": (after.bytes - before.bytes) / count,
        "Redis commands a child": commands / count,
        "ms a child": seconds * 1000 / count,
        "seconds from the end of another job's backoff to its claim": late,
    }


postgres = Postgres()
try:
    with rigs() as make:
        rig = make("directory")
        rig.module = crowd_shop
        rig.given["retry_backoff_seconds"] = 1
        rig.use_postgres(postgres)
        rig.start_worker(slots=2).ready()
        small, large = (measure(rig, count) for count in SIZES)
finally:
    postgres.stop()
print(f"| | {SIZES[0]:,} children | {SIZES[1]:,} | ratio |")
for what in small:
    print(f"| {what} | {small[what]:.4g} | {large[what]:.4g} | {large[what] / small[what]:.2f} |")
