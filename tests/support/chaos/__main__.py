"""Jobs of every kind on several hosts, under seeded random faults, checked against the promises."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import minio_program, postgres_programs

from chaos.checker import check
from chaos.history import History
from chaos.hosts import FAKETIME, ROOT, SUPPORT
from chaos.network import IN_NAMESPACES, can_make_namespaces
from chaos.report import Figures
from chaos.without_fix import PATCHES
from lazaretto.local import programs

STORES = ["s3", "postgres"]


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=500, help="in all, shared among the runs")
    add("--seed", type=int, nargs="+", default=[1], help="there is a run for each, on each store")
    add("--store", choices=STORES, nargs="+", default=STORES)
    add("--relays", action="store_true", help="use relays on loopback, and no namespaces")
    add("--rate", type=float, default=2, help="faults a second, in each run")
    add("--hosts", type=int, default=4, help="in each run")
    add("--at-once", type=int, default=2, help="how many runs go side by side")
    add("--patience", type=float, default=240, help="seconds to wait for jobs that seem stuck")
    add("--scenario", choices=PATCHES, help="set faults in place of random ones")
    add("--without-fix", action="store_true", help="take out what keeps the scenario's promise")
    add("--folder", type=Path, help="for the traces and logs; by default a new temporary one")
    add("--check", type=Path, nargs="+", metavar="RUN", help="only check these runs' folders again")
    options = parser.parse_args(arguments)
    if options.without_fix and not options.scenario:
        parser.error("--without-fix needs a --scenario")
    return options


class Runs:
    """Starts each run as a process, which ends all that it has started when its input closes."""

    def __init__(self, options, scratch):
        self._options = options
        self._scratch = scratch
        self._processes = []
        self._is_closed = False
        self._relays = options.relays or not can_make_namespaces()
        if self._relays and not options.relays:
            print("Namespaces need root, iproute2 and nftables, so relays are used.")
        if not FAKETIME:
            print("libfaketime is not installed, so no clock is skewed.")
        # Nothing can be fetched from inside a namespace.
        programs.redis_server(print)
        if "s3" in options.store:
            minio_program()
        self._postgres = postgres_programs(scratch) if "postgres" in options.store else None

    def run(self, folder, seed, store, faults):
        """Returns whether it came to its end."""
        if self._is_closed:
            return False
        folder.mkdir(parents=True)
        given = {"folder": str(folder), "seed": seed, "store": store, "faults": faults}
        given |= {"relays": self._relays, "postgres": str(self._postgres)}
        for name in ("rate", "hosts", "patience", "scenario", "without_fix"):
            given[name] = getattr(self._options, name)
        command = [sys.executable, "-m", "chaos.run", json.dumps(given)]
        environment = {"PYTHONPATH": f"{ROOT}{os.pathsep}{SUPPORT}", "TMPDIR": str(self._scratch)}
        with open(folder / "run.log", "wb") as log:
            process = subprocess.Popen(
                command if self._relays else [*IN_NAMESPACES, *command],
                env=os.environ | environment,
                cwd=self._scratch,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(process)
        return process.wait() == 0

    def close(self):
        self._is_closed = True
        for process in self._processes:
            process.stdin.close()
        for process in self._processes:
            process.wait()


def judge(folder):
    history = History.read(folder)
    violations = check(history)
    for violation in violations:
        print(f"{folder.name}: {violation}", flush=True)
    if not violations:
        shutil.rmtree(folder / "data", ignore_errors=True)  # MinIO's. The logs have been copied.
    return Figures.of(history, violations)


def run_all(options):
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="lazaretto-chaos-"))).resolve()
    print(f"The traces and logs are in {folder}", flush=True)
    wanted = [(seed, store) for seed in options.seed for store in options.store]
    shares = Counter(number % len(wanted) for number in range(options.faults))

    def one(number):
        seed, store = wanted[number]
        own = folder / f"{store}-{seed}"
        if not runs.run(own, seed, store, shares[number]):
            print(f"{own.name}: the run broke off. See {own / 'run.log'}", flush=True)
            return Figures(broken_off=1)
        figures = judge(own)
        print(f"{own.name}: {figures.headline()}", flush=True)
        return figures

    with tempfile.TemporaryDirectory(prefix="lazaretto-servers-") as scratch:
        os.chmod(scratch, 0o755)  # PostgreSQL runs as another user.
        runs = Runs(options, Path(scratch))
        with ThreadPoolExecutor(options.at_once) as pool:
            try:
                return [*pool.map(one, range(len(wanted)))]
            finally:
                runs.close()


def main(arguments=None):
    options = parse(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = time.monotonic()
    total = sum([*map(judge, options.check)] if options.check else run_all(options), Figures())
    print(total.table(), f"{total.headline()}, in {time.monotonic() - began:.0f} s", sep="\n")
    return int(bool(total.violations or total.broken_off))


if __name__ == "__main__":
    sys.exit(main())
