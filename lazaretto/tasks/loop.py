"""The unit loop."""

from lazaretto.model import rules
from lazaretto.model.events import Checkpoint
from lazaretto.tasks.batching import batches
from lazaretto.tasks.calling import Caller
from lazaretto.tasks.feed import Feed
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run import Run


def run_stage(run: Run, stage: str, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """Settle every unit that the feed has, then seal the stage."""
    streak = after_plain = 0
    for batch in batches(run, feed, options.batch_size or 1):
        run.before_unit(batch[0].place)
        units, cursor = caller.settle(batch), batch[-1].cursor
        plain = units[-1].outcome == "done" and units[-1].unit == cursor.unit
        streak = streak + 1 if plain and run.state.seq == after_plain else 0
        # A step is sealed with its one unit, which saves it a second write.
        sealed = caller.is_step and plain
        run.append(
            Checkpoint(
                stage=stage,
                units=units,
                cursor=cursor,
                total=feed.total,
                sealed=sealed,
                streak=streak,
            )
        )
        after_plain = run.state.seq if plain else 0
        run.witness.progressed()
        if sealed:
            return
    total = feed.cursor.unit
    if parked := rules.unsealable(run.state, stage, options.policy(0, total)):
        run.suspend(parked)
    run.append(Checkpoint(stage=stage, cursor=feed.cursor, total=total, sealed=True))
    run.witness.progressed()
