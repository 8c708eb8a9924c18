"""Events for Sentry. Since its version 3, an ERROR in the log is no longer one."""

import sys
from typing import Any

from lazaretto.evidence import stacks
from lazaretto.telemetry.incident import Crash, Incident


def is_active() -> bool:
    """Whether `sentry_sdk.init` has been called in this process. Version 1 hears the log."""
    get_client = getattr(sys.modules.get("sentry_sdk"), "get_client", None)
    return bool(get_client and get_client().is_active())


def report(incident: Incident, error: BaseException) -> None:
    """Sentry drops a second event for the same exception, such as it may make of our log line."""
    if not incident.is_error:
        return
    sdk = sys.modules["sentry_sdk"]

    def with_recorded_stack(event: Any, hint: Any) -> Any:
        frames = [
            {"filename": file, "abs_path": file, "lineno": line, "function": function}
            for file, line, function in stacks.frames_in(incident.stack)
        ]
        if frames:
            event["exception"]["values"][-1]["stacktrace"] = {"frames": frames}
        return event

    with sdk.new_scope() as scope:
        for name, value in incident.tags.items():
            scope.set_tag(name, value)
        scope.set_extra("lazaretto", incident.sentence)
        # One issue there is one group in the quarantine queue.
        scope.fingerprint = ["lazaretto", incident.fingerprint]
        if isinstance(error, Crash):
            scope.add_event_processor(with_recorded_stack)
        sdk.capture_exception(error)


def flush(seconds: float) -> None:
    sys.modules["sentry_sdk"].flush(seconds)
