"""`lazaretto redo`."""

import click

from lazaretto.cli.context import Context, changing, confirm, id_argument, with_context
from lazaretto.cli.output import print_json, say, tell
from lazaretto.operations.redo_preview import sentences


@click.command()
@id_argument()
@click.option("--stage", help="Run all of this stage again, or the --key units in it.")
@click.option("--key", "keys", multiple=True, help="Run this unit again. It may be repeated.")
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
    """Start a new job that runs only some units of an ended one again, and print its id.

    By default those are the units that were skipped or never finished. What depends on them runs
    too, and all else is copied.
    """
    jobs = context.jobs
    planned = jobs._plan_redo(job_id, stage, keys)
    preview = planned.preview()
    if dry_run and as_json:
        print_json({"id": None, "dry_run": True, **preview.model_dump()})
        return
    for sentence in sentences(preview):
        (say if dry_run else tell)(sentence)
    if dry_run:
        return
    confirm("This will start the redo.", yes=yes)
    new = jobs._start_redo(planned, reason)
    if as_json:
        print_json({"id": new})
        return
    say(new)
    if context.home:
        tell("It is in the local store, and runs when `lazaretto dev` does.")
