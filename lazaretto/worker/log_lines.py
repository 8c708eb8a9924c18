"""Saying on every log line of a job which job, stage and unit it is from."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lazaretto.formatting.text import plain
from lazaretto.model.events import Place
from lazaretto.tasks.unit import running

# Those that a Celery worker gives handlers of their own.
LOGGERS = (None, "celery.task", "celery.redirected")

_job: ContextVar[tuple[str, Callable[[], Place | None]]] = ContextVar("lazaretto_job")


def about(job_id: str | None, place: Place | None = None) -> dict[str, Any]:
    """For `extra=`, where the line names these itself."""
    return {"job_id": job_id, "stage": place and place.stage, "unit": place and place.unit}


def bare_message(record: logging.LogRecord) -> str:
    return getattr(record, "lazaretto_message", None) or record.getMessage()


def label_lines() -> None:
    """Lines from outside any job are left as they are, but for fields that are None."""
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
        unit = running.get(None)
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
