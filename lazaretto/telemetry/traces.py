"""Spans for OpenTelemetry, inside those that its Celery instrumentation makes for each run."""

import hashlib
import sys
import time
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lazaretto.telemetry.incident import Crash, Incident

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

_NAME = "lazaretto"


def is_active() -> bool:
    """Whether this process has set a tracer provider."""
    if not (trace := sys.modules.get("opentelemetry.trace")):
        return False
    idle = trace.ProxyTracerProvider, trace.NoOpTracerProvider
    return not isinstance(trace.get_tracer_provider(), idle)


def carrier_of(headers: Mapping[str, Any]) -> dict[str, str]:
    """Of a job's stored headers, those that may name its trace."""
    from opentelemetry import propagate

    wanted = {name.lower() for name in propagate.get_global_textmap().fields}
    found = {name: value for name, value in headers.items() if name.lower() in wanted}
    return {name: value for name, value in found.items() if isinstance(value, str)}


def give_trace(request: MutableMapping[str, Any], root_id: str) -> None:
    """For a job that was sent from outside any trace, or each of its runs would start one."""
    from opentelemetry import propagate

    if not _names_trace(propagate.extract(carrier := carrier_of(request))):
        propagate.inject(request, _context_of(carrier, root_id))


def _names_trace(context: "Context") -> bool:
    from opentelemetry import trace

    return trace.get_current_span(context).get_span_context().is_valid


def _context_of(carrier: Mapping[str, str], root_id: str) -> "Context":
    """The trace that the job was sent in, or else one that follows from its id."""
    from opentelemetry import propagate, trace

    context = propagate.extract(carrier)
    if _names_trace(context):
        return context
    digest = hashlib.sha256(root_id.encode(errors="replace")).digest()
    trace_id = int.from_bytes(digest[:16])
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    is_sampled = (
        not sampler or sampler.should_sample(context, trace_id, _NAME).decision.is_sampled()
    )
    flags = trace.TraceFlags(int(is_sampled))
    parent = trace.SpanContext(trace_id, int.from_bytes(digest[16:24]), True, flags)
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), context)


@contextmanager
def in_trace_of(headers: Mapping[str, Any], root_id: str) -> Iterator[None]:
    """For sending a job's message again, which would start a trace of its own in a supervisor."""
    if not is_active():
        yield
        return
    from opentelemetry import context

    token = context.attach(_context_of(carrier_of(headers), root_id))
    try:
        yield
    finally:
        context.detach(token)


class StageSpans:
    """The spans of one run, on the thread that runs the job.

    A failure that ends the run is stored only once its stage has been left, so the span of a
    stage that did not finish stays open until `close`.
    """

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._is_active = is_active()
        self._open: Span | None = None

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if not self._is_active:
            yield
            return
        from opentelemetry import trace

        self.close()
        attributes = {"lazaretto.job_id": self._job_id, "lazaretto.stage": name}
        self._open = trace.get_tracer(_NAME).start_span(f"stage/{name}", attributes=attributes)
        with trace.use_span(self._open, record_exception=False, set_status_on_exception=False):
            yield
        self.close()

    def close(self) -> None:
        if self._open:
            self._open.end()
            self._open = None

    def record(self, incident: Incident, error: BaseException, *, ends_run: bool) -> None:
        if not self._is_active:
            return
        from opentelemetry import trace

        # The run's own span, once the stage has been left.
        current = trace.get_current_span()
        _record(self._open or current, incident, error)
        if ends_run or incident.is_error:
            for span in (self._open or current, current):
                span.set_status(trace.StatusCode.ERROR, incident.sentence)


def report(incident: Incident, error: BaseException) -> None:
    """From outside the run. Its own spans may have died with it, so this makes one."""
    from opentelemetry import trace

    span = trace.get_tracer(_NAME).start_span(
        f"stage/{incident.stage}" if incident.stage else f"job/{incident.task}",
        _context_of(incident.carrier, incident.carrier.get("root_id", incident.job_id)),
        attributes=incident.tags,
        start_time=time.time_ns() - int(incident.seconds * 1e9),
    )
    _record(span, incident, error)
    span.set_status(trace.StatusCode.ERROR, incident.sentence)
    span.end()


def flush(seconds: float) -> None:
    from opentelemetry import trace

    if force_flush := getattr(trace.get_tracer_provider(), "force_flush", None):
        force_flush(int(seconds * 1000))


def _record(span: "Span", incident: Incident, error: BaseException) -> None:
    exception = {
        "exception.type": incident.cause if isinstance(error, Crash) else type(error).__name__,
        "exception.message": incident.detail,
        "exception.stacktrace": incident.stack,
    }
    span.add_event("exception", exception | incident.tags)
