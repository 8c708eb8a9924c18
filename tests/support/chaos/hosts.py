"""A machine with one worker on it, which is started again whenever it has ended."""

import json
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from servers import Server

from chaos.trace import trace

SUPPORT = Path(__file__).parents[1]
ROOT = SUPPORT.parents[1]
FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
# A worker that is asked to stop is killed after so long, as an orchestrator would do it.
GRACE_SECONDS = 30
# Any Celery worker gives up if one of its pool processes is killed while it starts.
KILLED_AT_BOOT = "Could not start worker processes"


class Host(Server):
    """It has its own way to the servers, its own temporary folder and its own wall clock.

    Attributes:
        worker: the name of its present worker. Each has a new one.
    """

    def __init__(self, name, folder, settings, command_prefix, slots):
        self.name = name
        self.folder = folder / name
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir(parents=True)
        self.worker = None
        self.is_frozen = False
        self.skew = 0
        self._settings = settings
        self._command_prefix = command_prefix
        self._slots = slots
        self._started = 0
        self._told_to_stop_at = None
        self.set_skew(0)

    def start(self):
        self._started += 1
        self.worker = f"{self._started}@{self.name}"
        self._told_to_stop_at = None
        options = ["-n", self.worker, "-c", self._slots, "-l", "INFO"]
        options += ["--without-mingle", "--without-gossip"]
        environment = {
            "CHAOS_SETTINGS": json.dumps(self._settings),
            "CHAOS_WORKER": self.worker,
            "CHAOS_HOST": str(self.folder),
            "PYTHONPATH": f"{ROOT}{os.pathsep}{SUPPORT}",
            "AWS_ENDPOINT_URL": self._settings["endpoint"],
            "TMPDIR": str(self.temporary),
            "PYTHONDONTWRITEBYTECODE": "",
        }
        if FAKETIME:
            environment |= {
                "LD_PRELOAD": str(FAKETIME),
                "FAKETIME_TIMESTAMP_FILE": str(self.folder / "skew"),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                # With that fix, each thread that waits for the GIL would spin.
                "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            }
        command = [*self._command_prefix, sys.executable, "-m", "chaos.worker", *options]
        self.launch(command, self._log, **environment)

    @property
    def _log(self):
        return self.folder / f"{self.worker}.log"

    @property
    def is_alive(self):
        return self.process.poll() is None

    @property
    def is_up(self):
        """Whether its worker has started, and has not been told to stop."""
        is_ready = (self.folder / f"ready-{self.worker}").exists()
        return is_ready and self.is_alive and not self._told_to_stop_at

    def tend(self):
        if not self.is_alive:
            output = self._log.read_text(errors="replace")
            excused = bool(self._told_to_stop_at) or KILLED_AT_BOOT in output
            trace("exited", worker=self.worker, code=self.process.returncode, asked=excused)
            self._remove_shared_memory()
            self.start()
        elif self._told_to_stop_at and time.monotonic() > self._told_to_stop_at + GRACE_SECONDS:
            trace("fault", kind="kill_after_grace", worker=self.worker, does="kill")
            self.kill()

    def stop(self, number, *, whole_group):
        self._told_to_stop_at = time.monotonic()
        if whole_group:
            self.signal(number)
        else:
            self.process.send_signal(number)

    def freeze(self):
        self.is_frozen = True
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.is_frozen = False
        self.signal(signal.SIGCONT)

    def children(self, *, of_pool):
        """The pool's processes, or else the monitor."""
        with suppress(psutil.Error):
            return [
                child
                for child in psutil.Process(self.process.pid).children()
                if child.status() != psutil.STATUS_ZOMBIE
                and (self.folder / f"pool-{self.worker}-{child.pid}").exists() == of_pool
            ]
        return []

    def set_skew(self, seconds):
        self.skew = seconds
        (new := self.folder / "skew.new").write_text(f"{seconds:+d}\n")
        new.rename(self.folder / "skew")

    def empty_temporary_folder(self):
        for path in self.temporary.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def close(self):
        if self.process:
            self.signal(signal.SIGKILL)
            self.process.wait()
            self._remove_shared_memory()
        for path in (*self.folder.glob("pool-*"), *self.folder.glob("ready-*")):
            path.unlink()

    def _remove_shared_memory(self):
        """libfaketime leaves it behind when it is killed."""
        for name in ("faketime_shm", "sem.faketime_sem"):
            Path(f"/dev/shm/{name}_{self.process.pid}").unlink(missing_ok=True)
