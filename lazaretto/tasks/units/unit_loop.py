"""The unit loop. A unit goes one way: from the feed, through a call, to the buffer and the log."""

from contextlib import closing

from lazaretto.model import rules
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.batching import batches
from lazaretto.tasks.units.buffer import CheckpointBuffer, SourceFacts
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.direct_calls import settle
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.scheduler import Scheduler


def run_map(run: Run, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """Run every unit that the feed has, then finish the stage."""
    buffer = buffer_for(run, feed.stage, options, feed)
    if run.state.intents:
        run.suspend(rules.cut_short(run.state, "its run ended before it had an outcome"))
    scheduler = Scheduler(run, caller, buffer, options)
    with closing(feed):
        with closing(scheduler), run.winding_up_by(scheduler.wind_up):
            for batch in batches(feed, options.batch_size or 1):
                scheduler.take(batch)
            scheduler.finish()
        _seal(run, feed, buffer, options)


def run_step(run: Run, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """Run a step's one unit and finish the stage. A cheap step is saved with what comes next."""
    buffer = buffer_for(run, feed.stage, options, feed)
    for pending in feed:
        if pending.saved:  # A redo leaves it skipped.
            buffer.add(pending, pending.saved)
            break
        buffer.add_call(settle(run, caller, pending, options))
        if not (pending.late or run.state.failures_at(pending.place).fate):
            run.checkpoints.save_in_time(buffer.take(sealed=True), options, now=pending.alone)
            return
        buffer.save()
    _seal(run, feed, buffer, options)


def buffer_for(
    run: Run, stage: str, options: StageOptions, source: SourceFacts
) -> CheckpointBuffer:
    return CheckpointBuffer(run.checkpoints, stage, options, source, run.options.governance)


def _seal(run: Run, feed: Feed, buffer: CheckpointBuffer, options: StageOptions) -> None:
    buffer.move_cursor(feed.reached, feed.cursor)
    if parked := rules.unsealable(run.state, feed.stage, run.tracker.policy(options, feed.reached)):
        # A shard's cursor may have passed others' units, which help to find its own again.
        if run.state.is_shard:
            run.checkpoints.save(buffer.take())
        buffer.save()
        run.suspend(parked)
    buffer.seal()
