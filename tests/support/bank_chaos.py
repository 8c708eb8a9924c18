"""Backfills under random kills, freezes and cut connections: `make chaos-transactions`.

Each job credits the accounts of a table of its own. At its end every balance must be 1, its result
must name every account once, and our table must have none of its rows.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import bank as app
import cutter
import psutil
import servers
import warm
from cluster import Cluster

from lazaretto.errors import Refused

ACCOUNTS = 1500
MODES = [
    *({}, {"checkpoint": "auto"}, {"batch_size": 20}, {"concurrency": 4}),
    *({"concurrency": 2, "batch_size": 5}, {"shards": 2}, {"shards": 2, "checkpoint": "auto"}),
]
AT_A_COMMIT = (cutter.LOSE_COMMIT, cutter.LOSE_ANSWER, cutter.LEAVE_OPEN)
# How often each fault comes, against the others.
FAULTS = {
    **dict.fromkeys(AT_A_COMMIT, 3),
    **dict.fromkeys(("kill a process", "kill before a commit", "kill after a commit"), 3),
    "cut connections": 3,
    "stall a process": 2,
    "kill a worker": 1,
    "freeze a worker": 1,
    "freeze in a commit": 1,
    "cancel and redo": 0.5,
}


class BankChaos:
    """Keeps three jobs going on two workers, and strikes only while one has a transaction open."""

    def __init__(self, cluster, bank, seed):
        cluster.module = app
        cluster.given["lease_seconds"] = 2
        self.cluster, self.bank, self.random = cluster, bank, random.Random(seed)
        self.cutter = cutter.Cutter(bank.engine.url.port)
        self.faults, self.checked, self.wrong = Counter(), 0, []
        self._tables, self._made = {}, 0
        self._workers = [cluster.start_worker(slots=2) for _ in range(2)]
        self._thaws = []

    def run(self, count):
        """Make `count` faults, let the jobs finish, and return what is wrong."""
        with closing(self.cutter):
            while self.faults.total() < count:
                self._see_to_jobs(wanted=3)
                [name] = self.random.choices([*FAULTS], FAULTS.values())
                self.faults[name] += self._strike(name)
                time.sleep(self.random.uniform(0, 0.2))
            servers.wait_for(lambda: self._see_to_jobs(wanted=0) or not self._tables, 600)
            servers.wait_for(lambda: not [*self.cluster.dispatcher.catalog.ids("live")])
        left = self.bank.our_rows()
        return self.wrong + [f"{left} rows are left in our table"] * bool(left)

    def _see_to_jobs(self, wanted):
        for at, pids in [*self._thaws]:
            if at < time.monotonic():
                self._thaws.remove((at, pids))
                _signal(pids, signal.SIGCONT)
        self._workers = [
            w if w.alive else self.cluster.start_worker(slots=2) for w in self._workers
        ]
        for job_id, table in [*self._tables.items()]:
            state = self.cluster.shop.app.AsyncResult(job_id).state
            if state == "QUARANTINED":
                self._release(job_id)
            elif state == "SUCCESS":
                self._check(job_id, table)
        while len(self._tables) < wanted:
            self._start_job()

    def _start_job(self):
        self._made += 1
        self.bank.open_accounts(ACCOUNTS, table := f"accounts{self._made}")
        options = self.random.choice(MODES) | {
            "via": self.random.choice(["engine", "url", "session", "django"]),
            "where": self.random.choice([None, "id > 0", "balance = 0"]),
            "max_attempts": self.random.choice([1, 3]),
        }
        url = self.bank.at_port(self.cutter.port)
        job = self.cluster.shop.credit.delay(url, ACCOUNTS, table=table, **options)
        self._tables[job.id] = table

    def _release(self, job_id):
        """Retry what our own faults have parked. Anything else is a finding."""
        for entry in self.cluster.lz.jobs.show(job_id).quarantine:
            is_ours = entry.cause in ("signal", "worker_lost") or "Operational" in entry.detail
            assert is_ours or entry.part == "source", entry
            assert entry.cause != "source_changed", entry
            with suppress(Refused):
                self.cluster.lz.quarantine.retry(job_id)

    def _check(self, job_id, table):
        del self._tables[job_id]
        self.checked += 1
        if (balances := Counter(self.bank.balances(table))) != {1: ACCOUNTS}:
            self.wrong.append(f"job {job_id} has left the balances {dict(balances)}")
        if sorted(self.cluster.lz.jobs.show(job_id).result) != [*range(1, ACCOUNTS + 1)]:
            self.wrong.append(f"job {job_id} does not have each output once")

    def _strike(self, name):
        """Make a fault at the next commit or a moment after it. False if no commit comes."""
        struck, once = threading.Event(), threading.Lock()
        victim = []

        def at_commit(port):
            if not once.acquire(blocking=False):
                return None
            victim.extend(self._process_at(port))
            if name in ("kill before a commit", "kill after a commit"):
                _signal(victim[:1], signal.SIGKILL)
            elif name == "freeze in a commit":
                self._freeze(victim, self.random.uniform(1, 6))
            struck.set()
            if name == "freeze in a commit":
                time.sleep(self.random.uniform(0, 6))
            lost = cutter.LOSE_COMMIT if name == "kill before a commit" else None
            return name if name in AT_A_COMMIT else lost

        self.cutter.at_commit = at_commit
        if not struck.wait(0.5) and once.acquire(blocking=False):
            return False
        struck.wait()
        time.sleep(self.random.uniform(0, 0.02))
        if name == "cut connections":
            self.cutter.cut_all()
        elif name in ("kill a process", "kill a worker"):
            _signal(victim if name == "kill a worker" else victim[:1], signal.SIGKILL)
        elif name == "freeze a worker":
            self._freeze(victim, self.random.uniform(1, 6))
        elif name == "stall a process":
            self._freeze(victim[:1], self.random.uniform(0.1, 1))
        elif name == "cancel and redo":
            return self._cancel_and_redo()
        return True

    def _process_at(self, port):
        """Return the id of the process that has this port, and then those of its whole worker."""
        for worker in self._workers:
            with suppress(psutil.Error):
                main = psutil.Process(worker.process.pid)
                for child in (children := main.children()):
                    if any(each.laddr.port == port for each in child.net_connections()):
                        return [each.pid for each in (child, main, *children)]
        return []

    def _freeze(self, pids, seconds):
        _signal(pids, signal.SIGSTOP)
        self._thaws.append((time.monotonic() + seconds, pids))

    def _cancel_and_redo(self):
        jobs = self.cluster.lz.jobs
        job_id = self.random.choice([*self._tables])
        if jobs.show(job_id).redo_of:
            return False
        with suppress(Refused):
            jobs.cancel(job_id)
        servers.wait_for(
            lambda: (
                self._see_to_jobs(wanted=0) or jobs.show(job_id).state in ("cancelled", "succeeded")
            )
        )
        if jobs.show(job_id).state == "cancelled":
            self._tables[jobs.redo(job_id)] = self._tables.pop(job_id)
        return True


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--on", choices=["postgres", "pgbouncer", "mysql"], default="postgres")
    given = parser.parse_args()
    servers.isolate_environment()
    warm.enable()
    folder = Path(tempfile.mkdtemp(prefix="lazaretto-bank-"))
    print(f"The workers' output is kept in {folder}.", flush=True)
    with ExitStack() as undo:
        undo.callback((minio := servers.Minio(folder)).kill)
        if given.on == "mysql":
            (folder / "mysql").mkdir()
            undo.callback((server := servers.MySql(folder / "mysql")).kill)
        else:
            undo.callback((server := servers.Postgres()).stop)
        if given.on == "pgbouncer":
            server = servers.PgBouncer(server, servers.needed_program("pgbouncer"), sessions=40)
            undo.callback(server.kill)
        bank = app.Bank(server.url.replace("postgresql:", "postgresql+psycopg:"))
        chaos = BankChaos(undo.enter_context(closing(Cluster(folder, minio.url))), bank, given.seed)
        wrong = chaos.run(given.faults)
    print(f"{chaos.faults.total()} faults: {dict(chaos.faults)}")
    print(
        f"{chaos.checked} jobs of {ACCOUNTS} accounts each; {len(wrong)} findings", *wrong, sep="\n"
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
