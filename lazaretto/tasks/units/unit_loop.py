"""The unit loop."""

from contextlib import closing

from lazaretto.model import rules
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.units.batching import batches
from lazaretto.tasks.units.buffer import CheckpointBuffer
from lazaretto.tasks.units.calling import Caller
from lazaretto.tasks.units.concurrent_runner import Crew
from lazaretto.tasks.units.feed import Feed
from lazaretto.tasks.units.runners import Brisk, Exact, Lane


def run_stage(run: Run, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """Settle every unit that the feed has, then seal the stage."""
    ledger = CheckpointBuffer(run, feed.stage, options, feed)
    exact = Exact(run, caller, ledger, options)
    usual = _lane_for(options)(run, caller, ledger, options)
    with closing(usual), run.winding_up_by(usual.wind_up):
        for batch in batches(feed, options.batch_size or 1):
            if batch[0].alone and not batch[0].saved:
                usual.finish()
                ledger.save()
                exact.take(batch)
            else:
                usual.take(batch)
        usual.finish()
    _seal(run, feed, ledger, options)


def _seal(run: Run, feed: Feed, ledger: CheckpointBuffer, options: StageOptions) -> None:
    ledger.passed, ledger.position = feed.reached, feed.position
    if parked := rules.unsealable(
        run.state, feed.stage, options.policy(0, feed.reached, run.poisoned_elsewhere)
    ):
        ledger.save()
        run.suspend(parked)
    feed.total = feed.reached
    run.save(ledger.close(sealed=True))


def run_step(run: Run, feed: Feed, caller: Caller, options: StageOptions) -> None:
    """A step is sealed with its one unit, and if it is cheap, saved with whatever comes next."""
    ledger = CheckpointBuffer(run, feed.stage, options, feed)
    for pending in feed:
        Exact(run, caller, ledger, options).settle([pending])
        if pending.late or run.state.failures_at(pending.place).fate:
            ledger.save()
        else:
            return run.save_in_time(ledger.close(sealed=True), options, now=pending.alone)
    return _seal(run, feed, ledger, options)


def _lane_for(options: StageOptions) -> type[Lane]:
    if options.concurrency > 1:
        return Crew
    return Brisk if options.shares_checkpoints else Exact
