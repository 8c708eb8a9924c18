"""Many jobs on several real workers, under seeded random kills, freezes and outages.

Every job is healthy. Each must end with the result of a clean run, and never be parked.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from cluster import Cluster
from proxy import Proxy
from servers import Minio, isolate_environment, wait_for
from shop import expected

from lazaretto import LazarettoError

WORKERS, JOBS_AT_ONCE, UNITS = 3, 8, 25
# Any Celery worker gives up if one of its pool processes is killed while it starts.
KILLED_AT_BOOT = "Could not start worker processes"
WAYS = ({}, {"checkpoint": "auto"}, {}, {"concurrency": 4}, {}, {"shards": 2})


class Chaos:
    def __init__(self, cluster, proxy, seed):
        self.cluster, self.proxy, self.random = cluster, proxy, random.Random(seed)
        cluster.given["retry_backoff_seconds"] = 0.1
        self.workers = [self.new_worker().ready() for _ in range(WORKERS)]
        self.jobs, self.faults, self.fell_over = [], Counter(), []
        self.told_to_stop = set()

    def new_worker(self):
        return self.cluster.start_worker(slots=2)

    def victim(self):
        return self.random.choice([w for w in self.workers if w.alive] or self.workers)

    def end(self, how):
        worker = self.victim()
        self.told_to_stop.add(worker)
        how(worker)

    def kill_worker(self):
        self.end(lambda worker: worker.kill())

    def kill_main_process(self):
        self.end(lambda worker: worker.process.kill())

    def deploy(self):
        self.end(lambda worker: worker.process.terminate())

    def cold_deploy(self):
        self.end(lambda worker: worker.process.send_signal(signal.SIGQUIT))

    def terminate_group(self):
        self.end(lambda worker: worker.signal(signal.SIGTERM))

    def kill_pool_process_or_monitor(self):
        with suppress(psutil.Error, IndexError):
            self.random.choice(self.victim().children()).kill()

    def freeze_worker(self):
        self.freeze(self.victim(), 5)

    def freeze_redis(self):
        self.freeze(self.cluster.redis, 4)

    def freeze(self, server, longest):
        server.signal(signal.SIGSTOP)
        time.sleep(self.random.uniform(0.5, longest))
        server.signal(signal.SIGCONT)

    def restart_redis_empty(self):
        self.cluster.redis.kill()
        time.sleep(self.random.uniform(0, 1))
        self.cluster.redis.start()

    def store_down(self):
        self.store_fault(["down"])

    def store_flaky(self):
        self.store_fault([None, None, "lose reply", 500, 503])

    def store_fault(self, choices):
        self.proxy.fault = lambda method, path: random.choice(choices)
        time.sleep(self.random.uniform(0.5, 2))
        self.proxy.fault = lambda method, path: None

    def tend(self):
        for index, worker in enumerate(self.workers):
            if not worker.alive:
                if worker not in self.told_to_stop and " ready." in worker.output:
                    self.fell_over.append(worker)
                self.workers[index] = self.new_worker()

    def unfinished(self):
        self.tend()
        return list(self.cluster.dispatcher.catalog.ids("live"))

    def run(self, count):
        kinds = [self.kill_pool_process_or_monitor] * 5 + [self.kill_worker] * 2
        kinds += [self.kill_main_process, self.deploy, self.cold_deploy, self.terminate_group]
        kinds += [self.freeze_worker, self.freeze_redis, self.restart_redis_empty]
        kinds += [self.store_down, self.store_flaky]
        for _ in range(count):
            with suppress(LazarettoError):
                for _ in range(JOBS_AT_ONCE - len(self.unfinished())):
                    way = WAYS[len(self.jobs) % len(WAYS)]
                    job = self.cluster.start(UNITS, pace=0.05 * way.get("concurrency", 1), **way)
                    self.jobs.append(job)
            time.sleep(self.random.uniform(0.2, 1))
            fault = self.random.choice(kinds)
            fault()
            self.faults[fault.__name__] += 1
        with suppress(AssertionError):
            wait_for(lambda: not self.unfinished(), 180)

    def violations(self):
        found = [f"{w.name} fell over" for w in self.fell_over if KILLED_AT_BOOT not in w.output]
        for job in self.jobs:
            report = self.cluster.lz.jobs.show(job.id)
            if (report.state, report.result) != ("succeeded", expected(UNITS)):
                found.append(f"{job.id} is {report.state} with {report.result}")
                continue
            outputs = [row["output"] for row in self.cluster.lz.jobs.outputs(job.id, "square")]
            if outputs != [n * n for n in range(1, UNITS + 1)]:
                found.append(f"{job.id} has wrong outputs")
            found += self.repeats(job)
        return found

    def logs(self, job):
        shards = [i for stage in self.cluster.lz.jobs.show(job.id).stages for i in stage.children]
        return [[*self.cluster.lz.jobs.log(each)] for each in (job.id, *shards)]

    def repeats(self, job):
        """A run may start a unit once, and only if the log did not hold it when the run claimed."""
        claims = []
        for log in self.logs(job):
            saved = set()
            for record in log:
                if record["kind"] == "claimed":
                    claims.append((record["at"].timestamp(), record["owner"]["pid"], {*saved}))
                elif record["kind"] == "checkpoint" and record["stage"] == "square":
                    span = record.get("span", {"first": 1, "last": 0})
                    saved |= {u["unit"] for u in record.get("units", []) + record.get("early", [])}
                    saved |= {*range(span["first"], span["last"] + 1)}
        found = []
        for start in self.cluster.traced("unit", job):
            own = (c for c in claims if c[1] == start["pid"] and c[0] <= start["at"])
            claim = max(own, key=lambda each: each[0], default=None)
            if not claim or start["n"] in claim[2]:
                found.append(f"{job.id} ran unit {start['n']} after its checkpoint")
            else:
                claim[2].add(start["n"])
        return found

    def summary(self):
        charged = Counter(
            failure["cause"]
            for job in self.jobs
            for log in self.logs(job)
            for failure in log
            if failure["kind"] == "failure"
        )
        most = max(each["attempt"] for each in self.cluster.traced("unit"))
        return (
            f"{self.faults.total()} faults: {dict(self.faults)}\n"
            f"{len(self.jobs)} jobs of {UNITS} units, {len(self.cluster.units())} unit starts; "
            f"charged: {dict(charged)}; highest attempt: {most}; "
            f"workers that exited unasked: {len(self.fell_over)}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    isolate_environment()
    folder = Path(tempfile.mkdtemp(prefix="lazaretto-chaos-"))
    print(f"The workers' logs are in {folder}", flush=True)
    minio = Minio(folder)
    proxy = Proxy(minio.port)
    cluster = Cluster(folder, proxy.url)
    try:
        chaos = Chaos(cluster, proxy, options.seed)
        chaos.run(options.faults)
        violations = chaos.violations()
        print(chaos.summary(), *violations, f"{len(violations)} violations", sep="\n", flush=True)
    finally:
        cluster.close()
        minio.kill()
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
