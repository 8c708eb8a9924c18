"""Which units share a call."""

from collections.abc import Iterable, Iterator

from lazaretto.tasks.units.pending import Pending


def batches(feed: Iterable[Pending], size: int) -> Iterator[list[Pending]]:
    """Lists of up to `size`. A unit that needs care, or is done already, has one to itself."""
    return ([pending] for pending in feed) if size == 1 else _several(feed, size)


def _several(feed: Iterable[Pending], size: int) -> Iterator[list[Pending]]:
    batch: list[Pending] = []
    for pending in feed:
        is_reused = pending.earlier and pending.earlier.is_reused
        if pending.alone or pending.has_history or pending.saved or is_reused:
            yield from [batch, [pending]] if batch else [[pending]]
            batch = []
        else:
            batch.append(pending)
            if len(batch) == size:
                yield batch
                batch = []
    if batch:
        yield batch
