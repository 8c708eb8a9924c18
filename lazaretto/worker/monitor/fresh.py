"""A monitor in a fresh interpreter, where forking is not safe. It imports the app for itself."""

import importlib
import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celery import Celery

from lazaretto.settings import Settings
from lazaretto.storage.cache.workers import Lease
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.monitor.process import ignore_deploys, run_monitor
from lazaretto.worker.reporting import label_lines

# Set in such a monitor, so that a script which starts a worker on import cannot start one there.
IS_MONITOR = "LAZARETTO_IS_MONITOR"
_PROGRAM = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
pickle.load(sys.stdin.buffer).run()
"""


@dataclass(frozen=True)
class AppLocation:
    """The modules that have the app as a global, with its name in each; or else the script."""

    # Celery looks in the working folder first, but has that on `sys.path` only while it imports.
    path: list[str]
    names: dict[str, str]
    script: str | None

    @classmethod
    def of(cls, app: Celery) -> "AppLocation | None":
        names = {
            module_name: name
            for module_name, module in [*sys.modules.items()]
            # Not `vars`, which would make a lazy module load.
            for name, value in [*_globals_of(module).items()]
            if value is app and module_name.partition(".")[0] not in ("celery", "__mp_main__")
        }
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        path = [os.getcwd(), *sys.path]
        if importable := {module: name for module, name in names.items() if module != "__main__"}:
            return cls(path, importable, None)
        return cls(path, names, script) if names and script else None

    def load(self) -> Any:
        if self.script:
            return runpy.run_path(self.script, run_name="__mp_main__")[self.names["__main__"]]
        # All of them, since any may be the one that configures it.
        found = [getattr(importlib.import_module(m), name, None) for m, name in self.names.items()]
        return next(each for each in found if isinstance(each, Celery))


def _globals_of(module: object) -> dict[str, Any]:
    with suppress(AttributeError):
        return dict(object.__getattribute__(module, "__dict__"))
    return {}


@dataclass(frozen=True)
class FreshMonitor:
    """What the main process hands to the new one."""

    location: AppLocation
    # Celery's settings that were changed after import, each pickled.
    changes: dict[str, bytes]
    settings: Settings
    folder: str
    lease: Lease
    main_pid: int
    loglevel: int | None
    logfile: str | None

    def start(self) -> "subprocess.Popen[bytes]":
        # By its input, because the settings may hold passwords.
        with tempfile.TemporaryFile() as handed_over:
            pickle.dump(self.location.path, handed_over)
            pickle.dump(self, handed_over)
            handed_over.seek(0)
            command = [sys.executable, "-c", _PROGRAM]
            return subprocess.Popen(command, stdin=handed_over, env=os.environ | {IS_MONITOR: "1"})

    def run(self) -> None:
        ignore_deploys()
        app = self.location.load()
        app.set_current()
        app.set_default()
        for name, value in self.changes.items():
            with suppress(Exception):  # of a class that only the worker has
                app.conf[name] = pickle.loads(value)
        app.lazaretto._arguments = self.settings.model_dump()
        app.loader.init_worker()
        app.finalize()
        app.log.setup(self.loglevel, self.logfile, hostname=self.lease.worker)
        label_lines()
        run_monitor(app.lazaretto._wiring, WorkerFolder(self.folder), self.lease, self.main_pid)
        os._exit(0)  # Its threads never end.


def changed_settings(app: Celery) -> dict[str, bytes]:
    changes = {}
    for name, value in app.conf.changes.items():
        with suppress(Exception):  # such as a lambda, which importing the app brings back
            changes[name] = pickle.dumps(value)
    return changes
