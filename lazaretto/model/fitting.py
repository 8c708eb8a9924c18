"""Whether stored work still fits the item that a unit has now."""

from typing import Literal

# Begins the digest of a value of which only a part could be seen.
PARTIAL = "?"
# How a unit is keyed where there is no `key=`: only by its place, or by a key of the source's own.
BY_POSITION = "position"
BY_SOURCE = "source"

Fit = Literal["same", "other", "unknown"]


def fit(was: str, now: str, *, may_vary: bool = False) -> Fit:
    """Compare the digest that work was made from with that of today's item.

    An item `may_vary`, as a signed URL does, if its key says which it is and nothing has happened
    that would explain a change. A digest is empty where a log has none.
    """
    if may_vary:
        return "same"
    if was and now and was != now:
        return "other"
    return "same" if was and now and not was.startswith(PARTIAL) else "unknown"
