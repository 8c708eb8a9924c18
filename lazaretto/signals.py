"""The Celery signals that Lazaretto sends."""

from celery.utils.dispatch import Signal

# Receivers get `sender`, the task's name, and `entry`, as in `lz.quarantine.list()`.
job_quarantined = Signal(name="job_quarantined", providing_args={"entry"})
