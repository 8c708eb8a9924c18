"""A job run here and now, as `task_always_eager`, `.apply()` and a plain call ask for.

There is no worker and no quarantine, and the log lives in memory.
"""

import os
import time
from typing import Any

from lazaretto.errors import UnitFailed
from lazaretto.model import events as ev
from lazaretto.storage.log import Log
from lazaretto.storage.memory import MemoryStore
from lazaretto.tasks.definition import Definition
from lazaretto.tasks.delivery import error_for_celery
from lazaretto.tasks.masking import Masker
from lazaretto.tasks.run import Run
from lazaretto.tasks.witness import Witness


def run_eagerly(definition: Definition, created: ev.Created) -> Any:
    """The job's result, as JSON data."""
    log = Log(MemoryStore(), created.id, by="eager")
    log.append(created)
    owner = ev.Owner(lease="", run="", worker="eager", pid=os.getpid())
    while not log.state.ending:
        log.append(ev.Claimed(owner=owner))
        run = Run(log, definition.options, 0, Witness(), Masker(definition.options.redact))
        run.attempt(lambda: definition.call(run, created.call))  # noqa: B023
        run.conclude()
        if log.state.phase == "quarantined":
            trouble = min(log.state.parked, key=lambda each: each.fate != "park")
            raise UnitFailed(f"Job {created.id}, {trouble.place}: {trouble.detail}") from run.error
        if log.state.wait:
            time.sleep(log.state.wait.seconds or 0)
    if log.state.ending.outcome != "succeeded":
        raise error_for_celery(log.state.ending)
    return log.history.value(log.state.ending.result, log.state.seq)
