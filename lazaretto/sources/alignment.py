"""Finding the place to go on from in a positional source that has changed."""

from collections.abc import Iterable


def realign(marks: Iterable[str], count: int, last: str) -> tuple[int, str]:
    """How many items to pass over now, and what differs, in words.

    `count` items were finished, and `last` marks the last of them. If that one is still there,
    the place is after it; and else after as many items as before.
    """
    best = None
    total = 0
    for total, mark in enumerate(marks, 1):
        if mark == last and (best is None or abs(total - count) < abs(best - count)):
            best = total
        if best is not None and total - count >= abs(best - count):
            break
    done = f"{count} items were finished"
    if best == count:
        return best, f"{done}, and one before the last of them is different now."
    if best is not None:
        return best, f"{done}, and the last of them is now item {best}."
    if total < count:
        return total, f"{done}, but the source now has only {total}."
    return count, f"{done}, and the last of them is different now, or gone."
