"""The unit loop."""

from lazaretto.model.events import Checkpoint, Settled
from lazaretto.tasks.calling import Caller
from lazaretto.tasks.feed import Feed
from lazaretto.tasks.run import Run


def run_stage(run: Run, stage: str, feed: Feed, caller: Caller, *, single: bool) -> None:
    """Settle every unit after the cursor, then seal the stage: with its one unit, if `single`."""

    def save(units: list[Settled], *, sealed: bool) -> None:
        total = feed.cursor.unit if sealed else feed.total
        run.append(
            Checkpoint(stage=stage, units=units, cursor=feed.cursor, total=total, sealed=sealed)
        )
        run.witness.progressed()

    for pending in feed:
        run.before_unit(pending.place)
        save([caller.settle(pending)], sealed=single)
        if single:
            return
    save([], sealed=True)
