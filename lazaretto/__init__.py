"""Celery jobs that resume at the next unit after any crash, and a quarantine for poison inputs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lazaretto import sources
    from lazaretto.app import Lazaretto, shared_job
    from lazaretto.errors import Fail, LazarettoError, Poison, RetryLater, UnitFailed
    from lazaretto.signals import job_quarantined, unit_failed
    from lazaretto.tasks.job import Job
    from lazaretto.tasks.options import Cost, Governance, Limit
    from lazaretto.tasks.outputs import Outputs
    from lazaretto.tasks.unit import current_unit

__all__ = [
    "Cost",
    "Fail",
    "Governance",
    "Job",
    "Lazaretto",
    "LazarettoError",
    "Limit",
    "Outputs",
    "Poison",
    "RetryLater",
    "UnitFailed",
    "current_unit",
    "job_quarantined",
    "shared_job",
    "sources",
    "unit_failed",
]

# Each name is imported when it is first used. Every `celery` command and every pytest run imports
# this package through an entry point, and most of them need none of it.
_DEFINED_IN = {
    "Cost": "tasks.options",
    "Fail": "errors",
    "Governance": "tasks.options",
    "Job": "tasks.job",
    "Lazaretto": "app",
    "LazarettoError": "errors",
    "Limit": "tasks.options",
    "Outputs": "tasks.outputs",
    "Poison": "errors",
    "RetryLater": "errors",
    "UnitFailed": "errors",
    "current_unit": "tasks.unit",
    "job_quarantined": "signals",
    "shared_job": "app",
    "unit_failed": "signals",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in ("errors", "sources"):
            return importlib.import_module(f"lazaretto.{name}")
        if name not in _DEFINED_IN:
            raise AttributeError(f"module 'lazaretto' has no attribute {name!r}")
        module = importlib.import_module(f"lazaretto.{_DEFINED_IN[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
