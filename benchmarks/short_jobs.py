"""What a job of one step costs, and how soon the command line starts.

The first argument is the peers' Python. Any others name the parts to run.
"""

import os
import subprocess
import sys
import time
import uuid
from functools import partial

from cluster import CELERY, LAZARETTO
from measuring import milliseconds, sized
from rig import interleaved, peer, report, run_parts
from round_trips import counting_round_trips
from servers import Postgres, wait_for

JOBS = sized(300, 300, 20)


def queued_jobs(make):
    server = Postgres(syncs=True)
    try:
        rig = make("directory")
        url = rig.use_postgres(server).partition("?")[0]
        rig.start_settled_worker("--loglevel", "WARNING", "--include", "bench_jobs", slots=2)
        store = rig.dispatcher.catalog.store

        def queued(send):
            return (
                milliseconds(lambda: [each.get(600) for each in [*map(send, range(JOBS))]]) / JOBS
            )

        def with_requests(_):
            home = uuid.uuid4().hex
            for name in ("marker", "1"):
                store.create(f"bare/{home}/{name}", b"x" * 300)
            return rig.send("bare_requests", home)

        queued(rig.shop.one_step.delay)
        ms = interleaved(
            7,
            dbos=partial(peer, "dbos_queue", url, JOBS),
            jobs=partial(queued, rig.shop.one_step.delay),
            plain=partial(queued, partial(rig.send, "one_unit")),
            bare=partial(queued, with_requests),
        )
    finally:
        server.stop()
    report(f"DBOS's queue / {JOBS} one-step jobs, ms each", ms["dbos"], ms["jobs"], "at least 1")
    report("DBOS's queue / plain Celery tasks that do nothing", ms["dbos"], ms["plain"], "")
    report("DBOS's queue / the same with a job's store requests", ms["dbos"], ms["bare"], "")


def requests(make):
    """Those of the caller and the worker that name the job, with Celery's own."""
    rig = make("proxy")
    with counting_round_trips(rig) as trips:
        rig.start_settled_worker()
        for _ in range(2):  # The first connects, and loads scripts.
            trips.clear()
            job = rig.shop.one_step.delay(1)
            wait_for(lambda job=job: job.id in rig.dispatcher.index.recent_ids())
            time.sleep(0.5)
        in_store = sum(job.id in path for _, path in rig.proxy.requests)
        print(f"| requests to the store for one job | {in_store} | at most 9 |")
        print(f"| round trips to Redis for it | {trips.of_job(job.id)} | at most 14 |", flush=True)


def commands(make):
    rig = make("minio").with_workers()
    job = rig.shop.one_step.delay(1)
    job.get(60)

    def run(*command):
        environment = os.environ | rig.environment
        return milliseconds(
            lambda: subprocess.run(command, env=environment, check=True, capture_output=True)
        )

    ours = partial(run, *LAZARETTO, "-A", "shop_app")
    ms = interleaved(
        9,
        celery=partial(run, *CELERY, "result", job.id),
        jobs=partial(ours, "jobs"),
        show=partial(ours, "show", job.id),
    )
    for name in ("jobs", "show"):
        report(f"lazaretto {name} / celery result, ms", ms[name], ms["celery"], "at most 1.2")


if __name__ == "__main__":
    run_parts(queued_jobs, requests, commands, names=sys.argv[2:])
