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
from lazaretto.model.events import Action, Cause
from lazaretto.model.summary import QuarantineEntry
from lazaretto.quarantine.reports import GroupReport, next_commands
from lazaretto.quarantine.selection import EntryList, Selection
from lazaretto.quarantine.triage import Triage
from lazaretto.storage.naming import job_key

_ERRORS_SHOWN = 5


@click.group()
def quarantine() -> None:
    """Inspect and release parked jobs, failed units and failed tasks.

    The quarantine has an entry for each failure that has parked a job, for each unit that was
    deferred or skipped, and for each failure of a plain task that quarantine_tasks watches. Entries
    with the same fingerprint usually come from the same bug.

    \b
        lazaretto quarantine list --group
        lazaretto quarantine show 7f3a
        lazaretto quarantine retry --fingerprint 9c41
    """


@quarantine.command("list")
@click.option("--group", is_flag=True, help="Show one row for each fingerprint, with its errors.")
@click.option("--task", metavar="NAME", help="Only entries of the task with this full name.")
@click.option("--stage", metavar="NAME", help="Only entries in this stage.")
@click.option("--cause", type=click.Choice(get_args(Cause)), help="Only entries with this cause.")
@click.option("--fingerprint", help="Only entries whose fingerprint starts with this.")
@click.option("--job", metavar="TEXT", help="Only entries with this text in their job's id.")
@click.option(
    "--search",
    metavar="WORDS",
    help="Only entries with each of these words in their task, stage or job's id.",
)
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Show at most N rows.")
@click.option(
    "--offset",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Leave out the first N rows.",
)
@json_option
@with_context
def list_(
    context: Context, /, group: bool, limit: int | None, offset: int, as_json: bool, **where: Any
) -> None:
    """List the entries in quarantine, oldest first."""
    entries = EntryList(context.client.channel, Selection(**where))
    found: list[Any] = (entries.page_of_groups if group else entries.page)(offset, limit)
    if as_json:
        print_json(found)
        return
    if not found:
        tell("Nothing in quarantine matches." if any(where.values()) else "Quarantine is empty.")
        if where["task"] or where["stage"]:
            tell("--task and --stage take whole names. For a part of a name, use --search.")
        return
    triage = Triage(context.client.catalog)
    noted, problem = triage.flags(found)
    if group:
        _show_groups(found, noted, None if where["fingerprint"] else _ERRORS_SHOWN)
    else:
        _show_entries(found, noted, {} if problem else triage.pending(found))
    if problem:
        tell(problem)


def _show_entries(
    entries: list[QuarantineEntry], noted: set[str], pending: dict[str, Action]
) -> None:
    ids = short_ids(entry.job_id for entry in entries)
    masker = Masker()
    table(
        ("JOB", "TASK", "STAGE", "UNIT", "KEY", "CAUSE", "ATTEMPTS", "STATUS", "SINCE", "NOTE"),
        (
            (
                ids[e.job_id],
                e.task,
                e.stage,
                e.unit,
                masker.text(e.key or ""),
                e.cause,
                e.attempts,
                f"{pending[e.token].action} pending" if e.token in pending else e.status,
                when(e.at),
                "note" if e.fingerprint in noted else "",
            )
            for e in entries
        ),
    )


def _show_groups(groups: list[GroupReport], noted: set[str], most: int | None) -> None:
    table(
        ("FINGERPRINT", "COUNT", "TASK", "STAGE", "CAUSE", "ERRORS", "NOTE"),
        (
            (
                g.fingerprint,
                g.count,
                g.task,
                g.stage,
                g.cause,
                _errors(g, most),
                "note" if g.fingerprint in noted else "",
            )
            for g in groups
        ),
    )
    if any(g.examined < g.count or len(g.errors[:most]) < len(g.errors) for g in groups):
        tell("For every error of a group, add its --fingerprint.")


def _errors(group: GroupReport, most: int | None) -> str:
    shown = group.errors[:most]
    parts = [f"{e.detail} ({e.count})" if len(group.errors) > 1 else e.detail for e in shown]
    if others := len(group.errors) - len(shown):
        parts.append(f"and {others} more")
    if group.examined < group.count:
        parts.append(f"in the {group.examined} oldest and newest")
    return "; ".join(parts)


@quarantine.command()
@id_argument()
@entry_options
@json_option
@with_context
def show(context: Context, /, job_id: str, as_json: bool, **choice: Any) -> None:
    """Show why a job is in quarantine.

    It prints the unit's input, each failed attempt, any notes, the job's log, and the commands that
    you can run next.
    """
    entry = context.quarantine.show(job_id, **choice)
    if as_json:
        print_json(entry)
        return
    views.show_entry(entry)
    say()
    views.show_log(context.jobs.log(entry.task_log or entry.job_id, skim=True), fold=True)
    say()
    say("Next", bold=True)
    for line in next_commands(entry, context.command):
        say(f"  {line}")
    if entry.part == "unit" and entry.cause != "outcome_unknown":
        then = "`redo` runs it again" if entry.status == "skipped" else "`retry` continues the job"
        say(f"Once you have fixed the code, `replay` tries the unit here, and {then}.")
    if entry.task_log:
        say("Once you have fixed the code, `replay` tries the task here, and `retry` sends it.")


@quarantine.command()
@id_argument()
@entry_options
@click.option("--pdb", is_flag=True, help="Stop in the debugger at the unit's first line.")
@json_option
@with_context
def replay(context: Context, /, job_id: str, pdb: bool, as_json: bool, **choice: Any) -> None:
    """Run only the failed unit or plain task again, on this machine.

    It needs the job's code, so name your app with -A. Nothing is written to the log and the entry
    stays in quarantine, but the unit has its real effects. Exits with 1 if it still fails.
    """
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
    """Write a test that reproduces the failure.

    FOLDER gets the job's log, the unit's input, a post-mortem and a pytest file that needs no
    servers. It must be new or empty, and is by default "poison-" and the start of the job's id.
    The data in it is real, and secrets are not masked. This needs the job's code, so name your app
    with -A.
    """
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
    """Store a note on a job's failure.

    TEXT is shown from then on with every entry that has the same fingerprint. You can add a note
    after the entry has been released too. A --reason is added to the text.
    """
    text = f"{text} ({reason})" if reason else text
    kept = context.quarantine.note(job_id, text, **choice, dry_run=dry_run)
    if as_json:
        print_json(kept)
    else:
        say(f"{'Would be kept' if dry_run else 'Kept'} with fingerprint {kept.fingerprint}.")


for command in RELEASES:
    quarantine.add_command(command)
