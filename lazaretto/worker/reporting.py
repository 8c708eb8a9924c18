"""Tells an app's log and tools what its jobs do.

Every log line of a job says which job, stage and unit it is from. Each failure that a worker has
stored is reported once, from the process that has stored it.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from lazaretto.errors import LazarettoError
from lazaretto.evidence.masking import MASK
from lazaretto.formatting.text import plain
from lazaretto.model import events as ev
from lazaretto.model.events import Place
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.unit import running_unit
from lazaretto.telemetry import sentry, traces
from lazaretto.telemetry.incident import Incident
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.periodic import repeat

logger = logging.getLogger("lazaretto")

# Those that a Celery worker gives handlers of their own.
LOGGERS = (None, "celery.task", "celery.redirected")

_job: ContextVar[tuple[str, Callable[[], Place | None]]] = ContextVar("lazaretto_job")


def about(job_id: str | None, place: Place | None = None) -> dict[str, Any]:
    """Return the `extra=` for a log line that names its job and place itself."""
    return {"job_id": job_id, "stage": place and place.stage, "unit": place and place.unit}


def bare_message(record: logging.LogRecord) -> str:
    return getattr(record, "lazaretto_message", None) or record.getMessage()


def label_lines() -> None:
    """Have each log line of a job name its job, stage and unit.

    Lines from outside any job are left as they are, but for fields that are None.
    """
    for name in LOGGERS:
        for handler in logging.getLogger(name).handlers:
            handler.addFilter(_label)


@contextmanager
def lines_of(job_id: str, place: Callable[[], Place | None]) -> Iterator[None]:
    label_lines()
    token = _job.set((job_id, place))
    try:
        yield
    finally:
        _job.reset(token)


def _label(record: logging.LogRecord) -> bool:
    fields = about(None)
    job = _job.get(None)
    if job and not hasattr(record, "job_id"):
        unit = running_unit()
        place = job[1]()
        stage = place.stage if place and place.part != "code" else None
        fields = {"job_id": job[0], "stage": stage, "unit": None}
        if unit:
            fields = {"job_id": unit.job_id, "stage": unit.stage, "unit": unit.number}
        try:
            message = vars(record)["lazaretto_message"] = record.getMessage()
        except Exception:
            return True  # for the handler to report, as it would without us
        told = " ".join(f"{n.removesuffix('_id')}={v}" for n, v in fields.items() if v is not None)
        record.msg = f"[{plain(told)}] {message}"
        record.args = None
    for name, value in fields.items():
        vars(record).setdefault(name, value)
    return True


_TOOLS = {"sentry": sentry, "traces": traces}


def report_from_run(
    log: Log, failure: ev.Failure, raised: BaseException | None, spans: traces.StageSpans
) -> None:
    for each in (failure, *failure.beside):
        incident = Incident.of(log.state, each)
        # Other tools would print the exception's own text, with whatever was masked in ours.
        has_secret = MASK in incident.detail or MASK in incident.stack or log.state.masking
        is_shown = each is failure and not has_secret
        error = raised if raised is not None and is_shown else incident.stand_in()
        with _harmless():
            spans.record(incident, error, ends_run=log.state.phase != "running")
            if sentry.is_active():
                sentry.report(incident, error)
        _log(incident, error)


def report_from_outside(log: Log, failure: ev.Failure, folder: WorkerFolder | None) -> None:
    """Report a failure from a monitor or a supervisor, with its recorded stack and no exception."""
    for each in (failure, *failure.beside):
        report(log, Incident.of(log.state, each), folder)


def report(log: Log, incident: Incident, folder: WorkerFolder | None) -> None:
    """Tell the log and each active tool of an incident.

    `folder` is that of this process's worker, if it has one.
    """
    error = incident.stand_in()
    incident = incident.model_copy(update={"carrier": _carrier(log)})
    for name, tool in _TOOLS.items():
        with _harmless():
            if tool.is_active():
                tool.report(incident, error)
            elif folder:
                folder.hand_over(name, incident.model_dump_json())
    _log(incident, error)


def _carrier(log: Log) -> dict[str, str]:
    with suppress(LazarettoError):  # The first record may be the damaged one.
        options = log.created().call.options
        found = options.get("headers", {}) | {"root_id": options.get("root_id") or log.state.id}
        return {name: value for name, value in found.items() if isinstance(value, str)}
    return {}


def report_for_monitor(folder: WorkerFolder) -> None:
    """Report what the monitor hands over, from a process that runs tasks.

    Apps often set their tools up only there.

    The monitor then lacks them, and hands its incidents over through the worker's folder.
    """
    for name, tool in _TOOLS.items():
        if tool.is_active() and not folder.monitor_has(name):
            _take_over(str(folder.path), name)


@cache
def _take_over(path: str, name: str) -> None:
    folder = WorkerFolder(path)
    folder.offer_to_report(name)

    def report_all() -> None:
        for incident in map(Incident.model_validate_json, folder.take_handed_over(name)):
            _TOOLS[name].report(incident, incident.stand_in())
            _TOOLS[name].flush(2)  # The next attempt may crash this process too.

    repeat(report_all, 0.25)


def announce_tools(folder: WorkerFolder) -> None:
    """Say which tools the monitor has, so that no other process looks for its reports to them."""
    for name, tool in _TOOLS.items():
        if tool.is_active():
            folder.note_monitor_has(name)


def flush(seconds: float) -> None:
    """Send what the tools still hold, in a process that ends without Python's exit handlers."""
    deadline = time.monotonic() + seconds
    for tool in _TOOLS.values():
        with _harmless():
            if tool.is_active():
                tool.flush(max(0.1, deadline - time.monotonic()))


def _log(incident: Incident, error: BaseException) -> None:
    level = logging.ERROR if incident.is_error else logging.WARNING
    if not logger.isEnabledFor(level):
        return
    raised = (type(error), error, error.__traceback__) if incident.is_error else None
    extra = incident.fields | {"lazaretto_failure": True}
    record = logger.makeRecord(
        logger.name, level, __file__, 0, "%s", (incident.sentence,), raised, extra=extra
    )
    if raised:  # Formatters print this, which is masked, in place of the exception.
        record.exc_text = plain(incident.stack.rstrip() or incident.detail, lines=True)
    logger.handle(record)


@contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.warning("A failure could not be reported to Sentry or OpenTelemetry.", exc_info=True)
