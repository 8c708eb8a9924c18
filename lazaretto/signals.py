"""The Celery signals that Lazaretto sends."""

from celery.utils.dispatch import Signal

job_quarantined = Signal(name="job_quarantined", providing_args={"entry"})
"""A Celery signal that is sent for each new entry in quarantine.

It is sent in the monitor process of one worker. After a crash, it may be sent twice for an entry.
Receivers get these keyword arguments:

- `sender`: the name of the job's task.
- `entry`: the quarantine entry, as `lz.quarantine.list()` returns it.

Example:
    ```python
    @job_quarantined.connect
    def page_someone(sender, entry, **kwargs):
        pager.send(f"{sender} {entry.job_id}: {entry.detail}")
    ```
"""

unit_failed = Signal(name="unit_failed", providing_args={"unit", "cause", "exception"})
"""A Celery signal that is sent after each failure of a unit that uses an attempt.

It is sent once the failure is stored, by the process that stored it. Receivers get these keyword
arguments:

- `sender`: the name of the job's task.
- `unit`: the unit, with the `job_id`, `stage`, `number`, `key`, `attempt` and `idempotency_key`
  that `current_unit()` had in that attempt.
- `cause`: the kind of failure, such as `"exception"`, `"timeout"` or `"out_of_memory"`.
- `exception`: the exception. After a crash or a timeout it is `None`, and the signal is sent in the
  worker's monitor process.

Example:
    ```python
    @unit_failed.connect
    def count_failure(sender, unit, cause, **kwargs):
        statsd.increment(f"{sender}.{unit.stage}.{cause}")
    ```
"""
