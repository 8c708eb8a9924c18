"""Opens and closes a run's rows in the user's database, so that the log misses no commit.

The log names a run's rows before they exist. Whoever finds such a name closes those rows, which
ends that run's commits, and copies what the log lacks. Only then are the rows deleted, and the name
taken back. A run does that for the run before it, and for itself as it leaves the stage.
"""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from lazaretto.errors import CorruptLog, LookBeforeRetry, UsageError
from lazaretto.model import events as ev
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.ownership import Suspended
from lazaretto.tasks.run.run import Run
from lazaretto.tasks.transactions.committing import Committer
from lazaretto.tasks.transactions.databases import open_database
from lazaretto.tasks.transactions.receipts import copy_to_log
from lazaretto.tasks.transactions.table import Table
from lazaretto.tasks.units.buffer import SourceFacts
from lazaretto.tasks.units.calling import Caller

# So many commits may wait for one write to the log. Those of batches are larger and slower.
_SLOTS = 400
_SLOTS_FOR_BATCHES = 100


def catch_up(run: Run, stage: str, options: StageOptions) -> None:
    """Bring the log up to what an earlier run has committed in a stage that the job has come to.

    The run ends here if that is all that it was for.
    """
    if stage in run.state.uncopied and run.hooks.commits:
        with run.at(ev.Place(part="setup", stage=stage), options):
            if not options.transaction:
                raise UsageError(
                    f'Stage "{stage}" had transaction=, and its database may have finished units '
                    "that the log lacks. Put the option back, and retry."
                )
            with _table(stage, options) as table:
                table.find()
                _close(run, stage, table, options)
    if run.only_catches_up and not run.state.must_catch_up:
        run.suspend(ev.Requeued(why="its log now has all that it has committed"))
    if options.transaction and run.state.failure_index.holding and run.hooks.commits:
        run.suspend(ev.Parked(why="its last attempt has committed nothing"))


@contextmanager
def committing(
    run: Run, caller: Caller, source: SourceFacts, options: StageOptions
) -> Iterator[None]:
    """Have the calls in the block run in transactions, if the stage has `transaction=`."""
    if not options.transaction:
        yield
        return
    stage = caller.stage
    place = ev.Place(part="setup", stage=stage)
    with _table(stage, options) as table:
        name = uuid.uuid4().hex if run.hooks.commits else None
        slots = _SLOTS_FOR_BATCHES if options.batch_size else _SLOTS
        slots = 1 if caller.is_step else slots + options.concurrency
        caller.transactions = Committer(run, table, name, slots, source, options)
        if not name:
            yield
            return
        opened = ev.Commits(stage=stage, name=name, made_from=caller.made_from)
        try:
            with run.at(place, options):
                _open(run, opened, table, slots)
            yield
        except Suspended:
            _close_if_possible(run, opened, table, options)
            raise
        run.checkpoints.save()
        with run.at(place, options):
            _close(run, stage, table, options)


@contextmanager
def _table(stage: str, options: StageOptions) -> Iterator[Table]:
    with closing(open_database(stage, options.transaction, options.concurrency)) as database:
        yield Table(database)


def _open(run: Run, opened: ev.Commits, table: Table, slots: int) -> None:
    table.find()
    run.checkpoints.save()
    run.owned.append(opened)
    table.add_rows(opened.name, run.state.id, slots)
    # A run that has taken the job meanwhile may have looked for these rows before they existed.
    run.log.catch_up()
    if not run.owned.is_ours:
        table.delete_rows(opened.name)
        run.owned.suspend(None)


def _close(run: Run, stage: str, table: Table, options: StageOptions) -> bool:
    """Return whether the log has lacked any unit."""
    found = run.state.uncopied[stage]
    receipts = table.close_rows(found.opened.name)
    is_restarted = run.state.restarts.get(stage, 0) > found.seq
    was_behind = not is_restarted and copy_to_log(run, found.opened, receipts, options)
    table.delete_rows(found.opened.name)
    run.owned.append(ev.Commits(stage=stage))
    return was_behind


def _close_if_possible(run: Run, opened: ev.Commits, table: Table, options: StageOptions) -> None:
    """Close the rows of a run that is about to end. If that fails, the next run does it."""
    owned = run.owned
    is_orderly = owned.final_record is not None and not isinstance(owned.final_record, CorruptLog)
    if not (is_orderly and owned.is_ours and opened.stage in run.state.uncopied):
        return
    with suppress(Exception, Suspended), owned.still_writing():
        run.checkpoints.save()
        if _close(run, opened.stage, table, options) and isinstance(run.error, LookBeforeRetry):
            owned.final_record = ev.Requeued(why="a commit that was not answered had gone through")
