"""The Celery signals that Lazaretto sends."""

from celery.utils.dispatch import Signal

# Receivers get `sender`, the task's name, and `entry`, as in `lz.quarantine.list()`.
job_quarantined = Signal(name="job_quarantined", providing_args={"entry"})

# Sent after each attempt that is charged to a unit, by the process that has stored it. Receivers
# get `sender`, the task's name; `unit`, as `current_unit()` was in that attempt; `cause`, as in a
# quarantine entry; and `exception`, which is None after a crash.
unit_failed = Signal(name="unit_failed", providing_args={"unit", "cause", "exception"})
