"""`lazaretto quarantine ...`"""

import shlex
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any, get_args

import click

from lazaretto.cli import views
from lazaretto.cli.actions import RELEASES, entry_options
from lazaretto.cli.context import Context, changing, id_argument, json_option, with_context
from lazaretto.cli.output import block, print_json, say, short_ids, table, tell
from lazaretto.evidence.masking import Masker
from lazaretto.formatting.text import when
from lazaretto.model.events import Cause
from lazaretto.quarantine.advice import next_commands
from lazaretto.storage.naming import job_key


@click.group()
def quarantine() -> None:
    """See and release parked jobs."""


@quarantine.command("list")
@click.option("--group", is_flag=True, help="One row for each fingerprint.")
@click.option("--task", help="Only this task.")
@click.option("--stage", help="Only this stage.")
@click.option("--cause", type=click.Choice(get_args(Cause)), help="Only this cause.")
@click.option("--fingerprint", help="Only this fingerprint.")
@click.option("--limit", type=click.IntRange(min=1), help="At most this many rows.")
@click.option("--offset", type=click.IntRange(min=0), default=0, help="Leave out the first rows.")
@json_option
@with_context
def list_(
    context: Context, /, group: bool, limit: int | None, offset: int, as_json: bool, **where: Any
) -> None:
    """List the queue, oldest first."""
    queue = context.quarantine
    found: list[Any] = (
        queue.groups(**where)[offset:][:limit]
        if group
        else queue.list(offset=offset, limit=limit, **where)
    )
    ids = short_ids(entry.job_id for entry in found)
    if as_json:
        print_json(found)
    elif not found:
        tell("Nothing in quarantine matches." if any(where.values()) else "Quarantine is empty.")
    elif group:
        rows = [(g.fingerprint, g.count, g.task, g.stage, g.cause, g.detail[:200]) for g in found]
        table(("FINGERPRINT", "COUNT", "TASK", "STAGE", "CAUSE", "OLDEST"), rows)
    else:
        table(
            ("JOB", "TASK", "STAGE", "UNIT", "KEY", "CAUSE", "TRIES", "STATUS", "SINCE"),
            (
                (
                    ids[e.job_id],
                    e.task,
                    e.stage,
                    e.unit,
                    Masker().text(e.key or ""),
                    e.cause,
                    e.attempts,
                    e.status,
                    when(e.at),
                )
                for e in found
            ),
        )


@quarantine.command()
@id_argument()
@entry_options
@json_option
@with_context
def show(context: Context, /, job_id: str, as_json: bool, **choice: Any) -> None:
    """Show why a job is parked: its input, its attempts and its log."""
    entry = context.quarantine.show(job_id, **choice)
    if as_json:
        print_json(entry)
        return
    views.show_entry(entry)
    say()
    views.show_log(context.jobs.log(entry.job_id, skim=True), fold=True)
    say()
    say("Next", bold=True)
    for line in next_commands(entry, context.command):
        say(f"  {line}")


@quarantine.command()
@id_argument()
@entry_options
@click.option("--pdb", is_flag=True, help="Stop in the debugger at the unit's first line.")
@json_option
@with_context
def replay(context: Context, /, job_id: str, pdb: bool, as_json: bool, **choice: Any) -> None:
    """Run just the parked unit here, and exit with 1 if it still fails. Writes nothing."""
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        outcome = context.client_with_code().quarantine.replay(job_id, **choice, pdb=pdb)
    if as_json:
        print_json(outcome)
    else:
        block(outcome.stack, indent="")
        say(outcome.detail, fg="green" if outcome.passed else "red", bold=True)
    sys.exit(0 if outcome.passed else 1)


@quarantine.command()
@id_argument()
@click.argument("folder", required=False, type=click.Path(file_okay=False))
@entry_options
@json_option
@with_context
def export(
    context: Context, /, job_id: str, folder: str | None, as_json: bool, **choice: Any
) -> None:
    """Write the log, the input, a post-mortem and a failing test into FOLDER."""
    queue = context.client_with_code().quarantine
    folder = folder or f"poison-{job_key(queue.show(job_id, **choice).job_id).lstrip('~')[:8]}"
    exported = queue.export(job_id, folder, **choice, app=context.code_target)
    if as_json:
        print_json(exported)
        return
    say(f"Written to {exported.folder}. {exported.about_input}")
    say("It holds the job's real data, unmasked. This fails until the bug is fixed:")
    say(f"  pytest {shlex.quote(exported.folder)}")


@quarantine.command("note")
@id_argument()
@click.argument("text")
@entry_options
@changing
@with_context
def note_(
    context: Context,
    /,
    job_id: str,
    text: str,
    reason: str,
    yes: bool,
    dry_run: bool,
    as_json: bool,
    **choice: Any,
) -> None:
    """Keep a post-mortem, to be shown the next time that this failure appears."""
    text = f"{text} ({reason})" if reason else text
    kept = context.quarantine.note(job_id, text, **choice, dry_run=dry_run)
    if as_json:
        print_json(kept)
    else:
        say(f"{'Would be kept' if dry_run else 'Kept'} with fingerprint {kept.fingerprint}.")


for command in RELEASES:
    quarantine.add_command(command)
