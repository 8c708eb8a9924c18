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

    def kill_pool_process_or_warden(self):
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
        return list(self.cluster.lz._services.catalog.ids("live"))

    def run(self, count):
        kinds = [self.kill_pool_process_or_warden] * 5 + [self.kill_worker] * 2
        kinds += [self.kill_main_process, self.deploy, self.cold_deploy, self.terminate_group]
        kinds += [self.freeze_worker, self.freeze_redis, self.restart_redis_empty]
        kinds += [self.store_down, self.store_flaky]
        for _ in range(count):
            with suppress(LazarettoError):
                for _ in range(JOBS_AT_ONCE - len(self.unfinished())):
                    job = self.cluster.start(UNITS, pace=0.05)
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

    def repeats(self, job):
        """Each start of a unit must be by a process that had claimed the job before that unit."""
        allowed, owner, saved = Counter(), None, 0
        for record in self.cluster.records(job):
            if record["kind"] == "claimed":
                owner = record["owner"]["pid"]
            elif record["kind"] == "checkpoint" and record["stage"] == "square":
                if not record.get("units"):
                    continue
                saved = record["cursor"]["unit"]
            else:
                continue
            allowed[owner, saved + 1] += 1
        started = Counter((each["pid"], each["n"]) for each in self.cluster.traced("unit", job))
        return [f"{job.id} ran unit {n} after its checkpoint" for _, n in started - allowed]

    def summary(self):
        charged = Counter(
            failure["cause"]
            for job in self.jobs
            for failure in self.cluster.records(job, "failure")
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
