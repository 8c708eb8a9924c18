"""One run. `python -m chaos` starts it, in namespaces of its own unless it is to use relays."""

import json
import os
import random
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from servers import BUCKET, Minio, Postgres, Redis, isolate_environment

from chaos import scenarios
from chaos.app import build
from chaos.backups import BucketBackup, TableBackup
from chaos.faults import Faults
from chaos.hosts import Host
from chaos.network import OFFICE, Namespaces, Relays
from chaos.operators import ENDED, OUTAGES, Operators
from chaos.plain_tasks import is_task_log
from chaos.relay import Relay, postgres_error, s3_error
from chaos.trace import TraceReader, trace
from chaos.writes import copy_log
from lazaretto.storage.backends.base import all_names
from lazaretto.storage.backends.urls import open_store

SLOTS = 3
JOBS_FOR_EACH_HOST = 5
# S3 refuses a signature that is 15 minutes off.
LARGEST_SKEW = {"s3": 600, "postgres": 3600}


class Run:
    """Owns the servers, the hosts and the operators. It leaves a trace and a copy of each log."""

    def __init__(self, options, cleanup):
        self.options = options
        self.folder = Path(options["folder"])
        self.random = random.Random(options["seed"])
        self.hosts = []
        self._cleanup = cleanup
        self._reader = TraceReader(self.folder / "trace")
        self._sent = set()
        self._receivers = {}
        self._stored = set()
        for name in ("logs", "flags"):
            (self.folder / name).mkdir()
        trace("began", **options)
        self._network = Relays() if options["relays"] else Namespaces()
        self._start_servers()
        settings = self._settings_of(OFFICE)[0]
        os.environ["AWS_ENDPOINT_URL"] = settings["endpoint"]
        self.app = build(settings)
        self.operators = Operators(self.app, random.Random(f"operators {options['seed']}"))
        self._store = open_store(settings["store"])
        largest_skew = LARGEST_SKEW[options["store"]]
        self.faults = Faults(
            self.hosts, self._network, self.redis, self._backup_for, self.random, largest_skew
        )

    def _start_servers(self):
        options = ("--proto-max-bulk-len", "1mb", *self._network.redis_options)
        self.redis = Redis(self.folder / "redis", *options)
        self._cleanup.callback(self.redis.kill)
        if self.options["store"] == "s3":
            server = Minio(self.folder)
            self._cleanup.callback(server.kill)
            store_relay = Relay(server.port, s3_error)
            self._backup_for = partial(BucketBackup, server, "chaos")
        else:
            server = Postgres("max_connections=400", programs_in=Path(self.options["postgres"]))
            self._cleanup.callback(server.stop)
            store_relay = Relay(server.port, postgres_error)
            self._backup_for = partial(TableBackup, server)
        self._network.connect(self.redis.port, store_relay)

    def _settings_of(self, name):
        servers, command_prefix = self._network.add_host(name)
        settings = {"redis": f"redis://{servers['redis']}/0"}
        settings["endpoint"] = f"http://{servers['store']}"
        settings["store"] = f"s3://{BUCKET}/chaos"
        if self.options["store"] == "postgres":
            settings["store"] = f"postgresql://test@{servers['store']}/postgres?sslmode=disable"
        return settings, command_prefix

    def add_hosts(self, count, slots=SLOTS):
        for _ in range(count):
            name = f"host{len(self.hosts) + 1}"
            self.hosts.append(host := Host(name, self.folder, *self._settings_of(name), slots))
            self._cleanup.callback(host.close)
            host.start()
        self.wait_until(lambda: all(host.is_up for host in self.hosts) or self.traced("exited"))
        assert not self.traced("exited"), "A worker could not start. See its log."
        return self.hosts[-count:]

    def pass_time(self, seconds):
        deadline = time.monotonic() + seconds
        while True:
            self.faults.tend()
            for host in self.hosts:
                host.tend()
            if (left := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(left, 0.05))

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, f"gave up waiting for {condition}"
            self.pass_time(0.1)
        return found

    def traced(self, what, **facts):
        events = TraceReader(self.folder / "trace").news()
        return [each for each in events if each["what"] == what and facts.items() <= each.items()]

    def live_jobs(self):
        return {each for each in all_names(self._store, "live") if not is_task_log(each)}

    def random_faults(self):
        total = self.options["faults"]
        self.app.lazaretto.jobs.recent()  # The first to use PostgreSQL names its keys in Redis.
        self.add_hosts(self.options["hosts"])
        self.operators.meddle = True
        at_once = JOBS_FOR_EACH_HOST * len(self.hosts)
        self.operators.keep_sending(lambda: len(self.live_jobs()), at_once)
        self.operators.keep_attending()
        began = time.monotonic()
        due = began
        while self.faults.counts.total() < total:
            self.pass_time(max(due - time.monotonic(), 0.02))
            if self.faults.apply_any():
                # After a time with no worker up, only a few faults are made up for.
                due = max(due, time.monotonic() - 3) + self.random.expovariate(self.options["rate"])
        trace("faults_over", seconds=time.monotonic() - began)

    def settle(self):
        """With no more faults, wait for as long as the work that is left keeps shrinking."""
        self.operators.meddle = False
        self.faults.end_all()
        ever_left = set()
        done = set()
        deadline = 0
        quiet_rounds = 0
        while quiet_rounds < 3:
            self.pass_time(0.5)
            with suppress(*OUTAGES):
                left = self._work_left()
                ever_left |= left
                if not deadline or ever_left - left - done:
                    done |= ever_left - left
                    deadline = time.monotonic() + self.options["patience"]
                quiet_rounds = 0 if left else quiet_rounds + 1
            if deadline and time.monotonic() > deadline:
                return

    def _work_left(self):
        for event in self._reader.news():
            if event["what"] == "received":
                self._receivers[event["job"]] = event["worker"]
            elif event["what"] == "written":
                self._stored.add(event["log"])
            elif event["what"] in ("sending", "task_sent"):
                self._sent.add(event["job"])
        workers = {host.worker for host in self.hosts}
        held = {job for job, worker in self._receivers.items() if worker in workers}
        is_held = any(b'"plain.' in each for each in self.redis.client.hvals("unacked"))
        has_reports = any(self.folder.glob("host*/tmp/*/failed/*"))
        queued = {"celery"} if self.redis.client.llen("celery") or is_held or has_reports else set()
        return self.live_jobs() | (held - self._stored) | {*self._listed()} | queued

    def _listed(self):
        """The state of each job that the lists show as unfinished."""
        lz = self.app.lazaretto
        listed = {job.id: job.state for job in lz.jobs.recent() if job.state not in ENDED}
        parked = (entry for entry in lz.quarantine.list() if entry.status != "skipped")
        return listed | {entry.job_id: "quarantined" for entry in parked}

    def record_the_end(self):
        self.operators.stop()
        for host in self.hosts:
            host.freeze()
        messages = [*self.redis.client.hvals("unacked")]
        messages += self.redis.client.lrange("celery", 0, -1)
        in_broker = [job for job in self._sent if any(job.encode() in each for each in messages)]
        trace("end", listed=self._listed(), in_broker=in_broker)
        for job_id in {*all_names(self._store, "jobs"), *self._stored}:
            copy_log(self._store, job_id)


def end_with_parent():
    """The parent holds our input open, and so closes it however it ends."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main():
    options = json.loads(sys.argv[1])
    isolate_environment()
    os.environ["CHAOS_FOLDER"] = options["folder"]
    os.environ["CHAOS_WITHOUT_FIX"] = options["scenario"] if options["without_fix"] else ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=end_with_parent, daemon=True).start()
    # The relays share this process with the operators, and must not wait long for their turn.
    sys.setswitchinterval(0.001)
    with ExitStack() as cleanup:
        run = Run(options, cleanup)
        try:
            if options["scenario"]:
                getattr(scenarios, options["scenario"])(run)
            else:
                run.random_faults()
            run.settle()
            run.record_the_end()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)


if __name__ == "__main__":
    main()
