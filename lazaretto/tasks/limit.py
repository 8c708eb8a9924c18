"""`Limit`: a rate or concurrency limit that jobs share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lazaretto.errors import UsageError
from lazaretto.model.limits import checked_concurrent, checked_name, per_second


@dataclass(frozen=True)
class Limit:
    """A rate or concurrency limit, shared by all jobs and workers that use its name.

    Pass it to a job or a stage as `limit=`. Each call of the stage's function then waits until the
    limit allows it. The wait uses no attempt, and does not count towards `unit_timeout`.
    `lazaretto limits set` changes a limit while jobs are running.

    Attributes:
        name: Identifies the limit. Name what it protects, such as `"openai"`.
        rate: How many calls may start per second, minute or hour: `"40/s"`, `"90000/min"` or
            `"5/h"`.
        concurrent: How many calls may run at once.
        weight: `weight(item)` returns how much a unit counts towards `rate`, such as its number of
            tokens. By default each call counts as 1.

    Raises:
        UsageError: Neither `rate` nor `concurrent` is given, or a value is invalid.

    Example:
        ```python
        API = Limit("geocoder", rate="40/s", concurrent=16)
        job.map("geocode", geocode, addresses, concurrency=16, limit=API)
        ```
    """

    name: str
    rate: str | None = None
    _: KW_ONLY
    concurrent: int | None = None
    weight: Callable[[Any], float] | None = None

    def __post_init__(self) -> None:
        checked_name(self.name)
        subject = f'The limit "{self.name}"'
        if self.rate is None and self.concurrent is None:
            raise UsageError(f'{subject} limits nothing. Give it rate="40/s", or concurrent=8.')
        if self.rate is not None:
            per_second(self.rate)
        if self.concurrent is not None:
            checked_concurrent(self.concurrent)
        if self.weight is not None and not (callable(self.weight) and self.rate):
            raise UsageError(
                f"{subject} has a wrong weight=. It must be a function of the item, and needs a "
                'rate to count towards, as in rate="90000/min", weight=count_tokens.'
            )
