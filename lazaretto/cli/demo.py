"""`lazaretto demo`: a real kill and a real segfault, told from the job's log."""

import math
import os
import signal
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click

from lazaretto.cli import views
from lazaretto.cli.context import json_option
from lazaretto.cli.following import at_rest, follow
from lazaretto.cli.jobs import new_job
from lazaretto.cli.output import block, print_json, say, tell
from lazaretto.errors import LazarettoError
from lazaretto.evidence.masking import storable
from lazaretto.formatting.text import as_text
from lazaretto.local.home import Home
from lazaretto.local.stack import LocalStack
from lazaretto.model.summary import Summary, summarize
from lazaretto.operations.client import Client
from lazaretto.storage.backends.urls import open_store

_MOST_FILES = 600
_OWN_JOB = """\
from celery import Celery
from lazaretto import Job, Lazaretto, sources

lz = Lazaretto(Celery("mine"))

def count_words(path) -> int:
    return len(path.read_text().split())

@lz.job
def index(job: Job, folder: str) -> int:
    return sum(job.map("count", count_words, sources.files(folder, "**/*.txt")))
"""


@click.command()
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False))
@json_option
def demo(folder: str | None, as_json: bool) -> None:
    """See a job survive a killed worker and a segfault.

    The job measures how well up to 600 files in FOLDER compress, and changes none of them. By
    default it reads Python's standard library. The demo starts its own Redis and worker, and needs
    no app.
    """
    root = os.path.abspath(folder or sysconfig.get_path("stdlib"))
    names = list(islice(_files(root, "" if folder else ".py"), _MOST_FILES))
    if not names:
        raise click.UsageError(f"{root} has no readable files.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="lazaretto-demo-") as scratch:
        outcome = _Demo(Home.create(Path(scratch)), root, names, loud=not as_json).play()
    if as_json:
        print_json(outcome)
    elif outcome["passed"]:
        say("To run a job of your own, save this as mine.py:", bold=True)
        block(_OWN_JOB)
        say("and type: lazaretto run mine.py:index FOLDER", bold=True)
    sys.exit(0 if outcome["passed"] else 1)


def _files(root: str, suffix: str) -> Iterator[str]:
    for here, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"site-packages", "__pycache__", ".git"})
        for path in (os.path.join(here, name) for name in sorted(names) if name.endswith(suffix)):
            if os.path.isfile(path) and os.access(path, os.R_OK) and path == storable(path):
                yield os.path.relpath(path, root)


class _Demo:
    """One run of the demo. With `loud`, it prints each step."""

    def __init__(self, home: Home, root: str, names: list[str], *, loud: bool) -> None:
        self._home = home
        self._root = root
        self._names = names
        self._loud = loud
        self._client = Client.on_store(open_store(home.store_url))
        self._jobs = self._client.jobs
        self._told = 0

    def play(self) -> dict[str, Any]:
        from lazaretto.local import demo_job

        units = [*self._names]
        killed = self._home.path / "killed"
        kill_at = math.floor(len(units) * 0.6) + 1
        units.insert(max(kill_at, math.floor(len(units) * 0.85)), demo_job.PLANTED)
        created = new_job(demo_job.compress, [self._root, units, kill_at, str(killed)])
        self._client.submit(created)
        self._log = self._client.catalog.view(created.id)

        with LocalStack(self._home, f"{demo_job.__name__}:app", tell) as self._stack:
            self._heading(f"1. A job compresses {len(self._names)} files in {self._root}")
            self._stack.start_worker()
            self._until(lambda state: state.claimed and state.progress.units_done >= kill_at - 1)
            pid = self._stack.kill_worker()
            killed.touch()
            saved = self._log.view().state.units_done
            self._heading(f"2. SIGKILL to its whole worker (process {pid}); another one starts")
            self._stack.start_worker()
            told = self._told
            self._until(at_rest)
            after = self._jobs.log(created.id, after=told)
            resumed_at = next(r["units"][0]["unit"] for r in after if r.get("units"))
            self._say(
                f"The last checkpoint was unit {saved}; the new worker began at {resumed_at}."
            )

            self._heading("3. One planted unit segfaults every time, so the job is in quarantine")
            queue = self._client.acting_as("demo").quarantine
            entry = queue.show(created.id)
            if self._loud:
                views.show_entry(entry)
            self._heading("4. The unit is skipped, and the job goes on from there")
            queue.skip(created.id, reason="planted by the demo")
            self._log.view()
            self._until(at_rest)

        result = self._jobs.show(created.id).result
        expected = demo_job.add_up([demo_job.measure(self._root, name) for name in self._names])
        self._heading("5. The result, beside that of a plain loop")
        self._say(f"The job:      {as_text(result)}")
        self._say(f"A plain loop: {as_text(expected)}")
        self._say("They are equal." if result == expected else "THEY DIFFER.")
        self._say()
        return {
            "passed": result == expected and resumed_at == saved + 1,
            "last_checkpoint": saved,
            "resumed_at": resumed_at,
            "parked": entry,
            "result": result,
            "expected": expected,
        }

    def _until(self, reached: Callable[[Summary], bool]) -> None:
        follow(self._log, lambda state: reached(state) or at_rest(state), self._stack.tend)
        records = list(self._jobs.log(self._log.state.id, after=self._told))
        self._told += len(records)
        if self._loud:
            views.show_log(records, fold=True)
        if not reached(summarize(self._log.state)):
            raise LazarettoError(f"The demo stopped early: its job is {self._log.state.name}.")

    def _heading(self, text: str) -> None:
        self._say()
        self._say(text, bold=True)

    def _say(self, text: str = "", **style: Any) -> None:
        if self._loud:
            say(text, **style)
