"""What a job of one step costs, and how soon the command line starts.

The first argument is the peers' Python. Any others name the parts to run.
"""

import os
import subprocess
import sys
import time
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
        rig.start_settled_worker("--loglevel", "WARNING", slots=2)

        def ours(task):
            def work():
                for result in [task.delay(number) for number in range(JOBS)]:
                    result.get(600)

            return milliseconds(work) / JOBS

        ours(rig.shop.one_step)
        ms = interleaved(
            7, dbos=partial(peer, "dbos_queue", url, JOBS), jobs=partial(ours, rig.shop.one_step)
        )
    finally:
        server.stop()
    report(f"DBOS's queue / {JOBS} one-step jobs, ms each", ms["dbos"], ms["jobs"], "at least 1")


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
