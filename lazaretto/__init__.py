"""Celery jobs that resume at the next unit after any crash, and a quarantine for poison inputs."""

from lazaretto import sources
from lazaretto.app import Lazaretto, shared_job
from lazaretto.errors import Fail, LazarettoError, Poison, RetryLater, UnitFailed
from lazaretto.quarantine.alerts import job_quarantined
from lazaretto.tasks.job import Job
from lazaretto.tasks.options import Cost, Governance
from lazaretto.tasks.outputs import Outputs
from lazaretto.tasks.unit import current_unit

__all__ = [
    "Cost",
    "Fail",
    "Governance",
    "Job",
    "Lazaretto",
    "LazarettoError",
    "Outputs",
    "Poison",
    "RetryLater",
    "UnitFailed",
    "current_unit",
    "job_quarantined",
    "shared_job",
    "sources",
]
