"""`lazaretto quarantine ...`"""

from typing import Any, get_args

import click

from lazaretto.cli import views
from lazaretto.cli.context import Context, changing, id_argument, json_option, with_context
from lazaretto.cli.output import note, print_json, say, short_ids, table, when
from lazaretto.model.events import Cause
from lazaretto.quarantine.reports import Released

unit_option = click.option("--unit", type=int, help="Which of the job's parked units.")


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
        note("Nothing in quarantine matches." if any(where.values()) else "Quarantine is empty.")
    elif group:
        rows = [(g.fingerprint, g.count, g.task, g.stage, g.cause, g.detail[:200]) for g in found]
        table(("FINGERPRINT", "COUNT", "TASK", "STAGE", "CAUSE", "OLDEST"), rows)
    else:
        table(
            ("JOB", "TASK", "STAGE", "UNIT", "KEY", "CAUSE", "TRIES", "PARKED"),
            (
                (ids[e.job_id], e.task, e.stage, e.unit, e.key, e.cause, e.attempts, when(e.at))
                for e in found
            ),
        )


@quarantine.command()
@id_argument()
@unit_option
@json_option
@with_context
def show(context: Context, /, job_id: str, unit: int | None, as_json: bool) -> None:
    """Show why a job is parked: its input, its attempts and its log."""
    entry = context.quarantine.show(job_id, unit=unit)
    if as_json:
        print_json(entry)
        return
    views.show_entry(entry)
    say()
    views.show_log(context.jobs.log(entry.job_id), fold=True)
    say()
    say("Next", bold=True)
    for verb in ("retry", "skip") if entry.part == "unit" else ("retry",):
        say(f"  {context.command} quarantine {verb} {views.pick(entry, [])}")


@quarantine.command()
@id_argument()
@unit_option
@click.option("--queue", help="Send the job to this queue from now on.")
@changing
@with_context
def retry(context: Context, /, job_id: str, yes: bool, as_json: bool, **options: Any) -> None:
    """Give the parked unit fresh attempts."""
    _report(context.quarantine.retry(job_id, **options), as_json)


@quarantine.command()
@id_argument()
@unit_option
@changing
@with_context
def skip(context: Context, /, job_id: str, yes: bool, as_json: bool, **options: Any) -> None:
    """Go on without the parked unit."""
    _report(context.quarantine.skip(job_id, **options), as_json)


def _report(released: Released, as_json: bool) -> None:
    if as_json:
        print_json(released)
    else:
        say(f"Job {released.job_id}: {released.action}. It is {released.state}.")
