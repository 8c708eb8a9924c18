"""The job that `lazaretto demo` runs: how well does each file compress?"""

import ctypes
import lzma
import resource
import time
from functools import partial
from pathlib import Path

from celery import Celery

from lazaretto.app import Lazaretto
from lazaretto.tasks.job import Job
from lazaretto.tasks.unit import current_unit

PLANTED = "<planted crash>"

app = Celery("demo")
lz = Lazaretto(app)


def measure(folder: str, name: str) -> tuple[int, int]:
    """The size of a file's first megabyte, plain and compressed."""
    with Path(folder, name).open("rb") as file:
        data = file.read(2**20)
    return len(data), len(lzma.compress(data))


def _unit(folder: str, kill_at: int, killed: str, name: str) -> tuple[int, int]:
    # Held, so that the kill lands inside this unit however fast the machine is.
    while current_unit().number == kill_at and not Path(killed).exists():
        time.sleep(0.05)
    if name == PLANTED:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return measure(folder, name)


def add_up(sizes: list[tuple[int, int]]) -> dict[str, int]:
    plain, packed = (sum(column) for column in zip(*sizes, strict=True))
    return {"files": len(sizes), "bytes": plain, "compressed": packed}


@lz.job(name="demo.compress")
def compress(job: Job, folder: str, names: list[str], kill_at: int, killed: str) -> dict[str, int]:
    sizes = job.map("compress", partial(_unit, folder, kill_at, killed), names, key=str)
    return job.step("add", add_up, list(sizes))
