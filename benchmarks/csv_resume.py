"""A CSV file of 1,000,000 rows against one of 100,000: time to resume, and memory.

A real job reads each in batches, on a directory store, and is parked near its end. A resume is
timed from opening the log to the first unit.
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from measuring import compare, scaled

from lazaretto import Poison, sources
from lazaretto.model import events as ev
from lazaretto.quarantine.dry_run import DryRun
from lazaretto.storage.backends.directory import DirectoryStore
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.options import JobOptions
from lazaretto.tasks.run.hooks import Hooks


def unit(rows):
    if rows[-1]["name"] == "last":
        raise Poison


def job_on(path):
    def job(job):
        job.map("read", unit, sources.csv(path), batch_size=1000)

    return Definition(job, JobOptions())


def run_until_parked(path):
    log = Log(DirectoryStore(Path(tempfile.mkdtemp(dir=path.parent, prefix=path.stem))), "job", "")
    log.append(ev.Created(id="job", task="bench"))
    while not log.state.parked:
        job_on(path).run_here(log, Hooks())


def peak_mebibytes(path):
    return float(subprocess.check_output([sys.executable, __file__, path]))


def resume_milliseconds(path):
    store = DirectoryStore(
        next(each for each in path.parent.glob(f"{path.stem}*") if each.is_dir())
    )
    place = Log(store, "job", "").view().state.parked[0].place
    began = time.perf_counter()
    dry_run = DryRun(job_on(path), Log(store, "job", ""), place)
    dry_run.only_find = True
    dry_run.perform()
    assert dry_run.args[0]["name"] == "last"
    return (time.perf_counter() - began) * 1000


def main():
    with tempfile.TemporaryDirectory() as scratch:
        small, large = scaled(100_000), scaled(1_000_000)
        paths = {Path(scratch, "small.csv"): small, Path(scratch, "large.csv"): large}
        for path, count in paths.items():
            with path.open("w") as file:
                file.write("id,name,note\n")
                file.writelines(f'{n},name {n},"a note, of some length"\n' for n in range(1, count))
                file.write(f"{count},last,\n")
        print(f"| CSV rows | {small:,} | {large:,} | ratio |")
        compare("peak memory", "MiB", *(partial(peak_mebibytes, path) for path in paths), rounds=2)
        timers = (partial(resume_milliseconds, path) for path in paths)
        compare("resuming at the last row", "ms", *timers, rounds=41)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_until_parked(Path(sys.argv[1]))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    else:
        main()
