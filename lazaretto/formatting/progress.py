"""How far a job has come, in words."""

from lazaretto.formatting.text import duration
from lazaretto.model.summary import Progress

_BLOCKS = "▁▂▃▄▅▆▇█"


def count(done: int, total: int | None) -> str:
    return f"{done} of {total}" if total is not None else f"{done} done" if done else ""


def counts(progress: Progress) -> str:
    """Say how far a job is, with its stage and what a running unit has said of itself."""
    if progress.stage is None:
        return f"{progress.units_done} done" if progress.units_done else ""
    text = ": ".join(filter(None, [progress.stage, count(progress.done, progress.total)]))
    if progress.unit_total:
        text += f", and {progress.with_fraction - progress.done:.0%} of the running unit"
    return text


def percent(progress: Progress) -> float | None:
    """Return how much of the stage is done, or None if its size is not known."""
    if progress.total:
        return min(100, round(100 * progress.with_fraction / progress.total, 1))
    return None


def rate(units_per_second: float) -> str:
    """Return a rate in the shortest unit of time that has a whole unit."""
    name = "s" if units_per_second >= 1 else "min" if units_per_second >= 1 / 60 else "h"
    units = units_per_second * {"s": 1, "min": 60, "h": 3600}[name]
    return f"{units:,.0f} units/{name}" if units >= 10 else f"{units:.2g} units/{name}"


def time_left(seconds: float) -> str:
    return f"about {duration(max(1, round(seconds)))}"


def dollars(usd: float) -> str:
    return f"${usd:,.4f}" if usd else ""


def sparkline(values: list[float]) -> str:
    most = max(values, default=0)
    return "".join(_BLOCKS[round(7 * value / most)] for value in values) if most else ""
