"""Importing the user's app, from `-A` or from a file."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from celery import Celery
from celery.app.utils import find_app

from lazaretto.app import Lazaretto
from lazaretto.errors import ConfigError, LazarettoError, UsageError
from lazaretto.worker.task import JobTask


def load(target: str) -> Lazaretto:
    """Import an app, by what `celery -A` takes or by the path of a Python file."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        app = _app_in(import_file(target)) if target.endswith(".py") else _find_app(target)
    except LazarettoError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at {f.filename}:{f.lineno}" for f in frames if f.name == "<module>"]
        raise ConfigError(
            f"{target} cannot be imported: {type(error).__name__}: {error}{''.join(lines[-1:])}."
        ) from None
    return _lazaretto_of(app, target)


def _find_app(target: str) -> Any:
    try:
        return find_app(target)
    except AttributeError:
        if target not in sys.modules:
            raise
        return _app_in(sys.modules[target])  # as after `lz = Lazaretto(Celery())`


def _lazaretto_of(app: Any, target: str) -> Lazaretto:
    app = app.app if isinstance(app, Lazaretto) else app
    if isinstance(app, Celery):
        app.loader.import_default_modules()
    if not isinstance(found := getattr(app, "lazaretto", None), Lazaretto):
        raise ConfigError(f"{target} has no Lazaretto. Add lz = Lazaretto(app) beside its app.")
    return found


def import_file(name: str) -> ModuleType:
    path = Path(name).resolve()
    if not path.is_file():
        raise ConfigError(f"There is no file {name}.")
    # Under the name that a worker would use, since a task's name is made from it.
    root = path.parent
    parts = [path.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    module = importlib.import_module(".".join(parts))
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ConfigError(f"{name} has the name of another Python module. Rename the file.")
    return module


def _app_in(module: ModuleType) -> Any:
    found = (each for each in vars(module).values() if isinstance(each, Lazaretto | JobTask))
    return next((each.app for each in found), None)


def find_job(lz: Lazaretto, name: str) -> JobTask[..., Any]:
    """Find a job by its task's name, or by its function's name if only one job has that."""
    jobs = {each.name: each for each in lz.app.tasks.values() if isinstance(each, JobTask)}
    named = [job for job in jobs.values() if job.name.rpartition(".")[2] == name]
    named = named or [job for job in jobs.values() if job._definition.fn.__name__ == name]
    if name in jobs or len(named) == 1:
        return jobs.get(name) or named[0]
    raise UsageError(f"There is no job {name}. The app has: {', '.join(sorted(jobs)) or 'none'}.")
