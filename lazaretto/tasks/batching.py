"""Which units share a call and a checkpoint."""

from collections.abc import Iterable, Iterator

from lazaretto.model.events import Place, Released
from lazaretto.tasks.feed import Pending
from lazaretto.tasks.run import Run


def batches(run: Run, feed: Iterable[Pending], size: int) -> Iterator[list[Pending]]:
    """Lists of up to `size`. A unit that has failed, or may be why a batch did, goes alone."""
    batch: list[Pending] = []
    for pending in feed:
        alone = size == 1 or _needs_care(run, pending)
        if alone and batch:
            yield _unless_suspect(run, batch)
            batch = []
        batch.append(pending)
        if alone or len(batch) == size:
            yield _unless_suspect(run, batch)
            batch = []
    if batch:
        yield _unless_suspect(run, batch)


def place_of(batch: list[Pending]) -> Place:
    first = batch[0].place
    return first if len(batch) == 1 else first.model_copy(update={"last": batch[-1].place.unit})


def _needs_care(run: Run, pending: Pending) -> bool:
    place = pending.place
    split = (place.unit or 0) <= run.state.splits.get(place.stage or "", 0)
    return bool(split or pending.entry.fault or run.state.trouble(place).failures)


def _unless_suspect(run: Run, batch: list[Pending]) -> list[Pending]:
    """After a worker's death, the batch that it was probably on is not risked whole again."""
    if run.state.suspect and len(batch) > 1:
        place = place_of(batch)
        run.suspend(Released(why=f"{place} run one at a time, for care", split=place))
    return batch
