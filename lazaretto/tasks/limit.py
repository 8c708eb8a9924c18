"""A limit, as a job's author declares it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from lazaretto.errors import UsageError
from lazaretto.model.limits import checked_concurrent, checked_name, per_second


@dataclass(frozen=True)
class Limit:
    """A bound on calls that all jobs, shards and workers of a store share by its name.

    Give it to a job or a stage as `limit=`. Waiting for it uses no attempt, and is off the unit's
    clock. `lazaretto limits set` changes it while jobs run.

    Attributes:
        name: what it protects, such as "openai".
        rate: how many calls may start in a second, a minute or an hour: "40/s", "90000/min", "5/h".
        concurrent: how many calls may be under way at once.
        weight: `weight(item)` is what a unit counts towards the rate, such as its tokens.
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
            raise UsageError(f'{subject} bounds nothing. Give it rate="40/s", or concurrent=8.')
        if self.rate is not None:
            per_second(self.rate)
        if self.concurrent is not None:
            checked_concurrent(self.concurrent)
        if self.weight is not None and not (callable(self.weight) and self.rate):
            raise UsageError(
                f"{subject} has a wrong weight=. That is a function of the item, and what it "
                'returns counts towards a rate, as in rate="90000/min", weight=count_tokens.'
            )
