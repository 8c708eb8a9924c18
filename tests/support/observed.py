"""The shop with the real Sentry and OpenTelemetry, which send all that they have to the trace.

`TOOLS_AT` names the Celery signal at which they are set up. Without it, that is at import.
"""

import os

import shop
from celery import signals
from faults import trace, value_error


def set_up(**_):
    import sentry_sdk
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
    from opentelemetry.trace import set_tracer_provider
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration

    class Events(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                trace("sentry", event={name: event.get(name) for name in ("exception", "tags")})

    class Spans(SpanExporter):
        def export(self, spans):
            for span in spans:
                trace(
                    "span",
                    name=span.name,
                    trace=span.context.trace_id,
                    failed=not span.status.is_ok,
                    about=dict(span.attributes),
                    events=[dict(event.attributes) for event in span.events],
                )

    # As version 2 does by default, this makes an event of each ERROR in the log too.
    integrations = [CeleryIntegration(), LoggingIntegration(event_level="ERROR")]
    sentry_sdk.init(
        "http://key@127.0.0.1:1/1",
        transport=Events,
        integrations=integrations if os.environ.get("SENTRY_HEARS_LOG") else integrations[:1],
        auto_enabling_integrations=False,
    )
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(Spans()))
    set_tracer_provider(provider)
    CeleryInstrumentor().instrument()


def build(**given):
    built = shop.build(**given)
    built.plain = built.app.task(shared=False, name="plain")(value_error)
    if signal := os.environ.get("TOOLS_AT"):
        getattr(signals, signal).connect(set_up)
    elif "SHOP" in os.environ:  # but not in the test's own process
        set_up()
    return built
