"""`lazaretto redo`."""

import click

from lazaretto.cli.context import (
    Context,
    changing,
    confirm,
    id_argument,
    with_context,
)
from lazaretto.cli.output import print_json, say, tell
from lazaretto.operations.jobs import start_redo
from lazaretto.tasks.earlier_work.redo_plan import PlannedRedo
from lazaretto.tasks.earlier_work.redo_preview import sentences


@click.command()
@id_argument()
@click.option(
    "--stage",
    metavar="NAME",
    help="Run this whole stage again or, with --key, only those units of it.",
)
@click.option(
    "--key",
    "keys",
    multiple=True,
    help="Run the unit with this key again. Repeat the option for more units.",
)
@changing
@with_context
def redo(
    context: Context,
    job_id: str,
    stage: str | None,
    keys: tuple[str, ...],
    reason: str,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run only some units of an ended job again, as a new job.

    By default those are the units that were skipped or never finished. Whatever depends on them
    runs too, and all other outputs are copied. The new job's id is printed. With --dry-run you see
    how many units would run, and what they cost last time.

    \b
        lazaretto redo 7f3a --dry-run
        lazaretto redo 7f3a --stage enrich --key 17 --key 40
    """
    planned = PlannedRedo(context.client.catalog.view(job_id), stage, keys)
    preview = planned.preview()
    if dry_run and as_json:
        print_json({"id": None, "dry_run": True, **preview.model_dump()})
        return
    for sentence in sentences(preview):
        (say if dry_run else tell)(sentence)
    if dry_run:
        return
    confirm("This will start the redo.", yes=yes)
    new = start_redo(context.client, planned, reason)
    if as_json:
        print_json({"id": new})
        return
    say(new)
    context.tell_if_no_worker()
