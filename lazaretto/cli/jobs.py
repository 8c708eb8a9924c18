"""Commands on any job."""

import sys
import uuid
from typing import Any

import click

from lazaretto.cli import following, views
from lazaretto.cli.context import (
    Context,
    changing,
    id_argument,
    json_option,
    parse_arguments,
    pilot_option,
    with_context,
)
from lazaretto.cli.output import print_json, say, tell
from lazaretto.cli.views import show_job, show_jobs
from lazaretto.errors import UsageError
from lazaretto.evidence.masking import storable
from lazaretto.local.targets import find_job
from lazaretto.model.events import Created
from lazaretto.model.search import Search
from lazaretto.model.state import JOB_STATES, State
from lazaretto.operations.jobs import find_jobs, with_results
from lazaretto.operations.reports.job import JobView
from lazaretto.values.arguments import with_their_numbers, without_job
from lazaretto.worker.task import JobTask

_SHOWN = 100
TAKES_ARGUMENTS = {"ignore_unknown_options": True}


with_pilot = pilot_option(
    "Pause after N units of the job's first map, with a forecast for the rest."
)


def new_job(
    task: JobTask[..., Any], args: list[Any], reason: str = "", pilot: int | None = None
) -> Created:
    try:
        args = with_their_numbers(task._definition.fn, args)
        return task._describe(args, {}, str(uuid.uuid4()), {"pilot": pilot}).model_copy(
            update={"why": storable(reason)}
        )
    except TypeError as error:
        names = ", ".join(without_job(task._definition.fn).parameters) or "none"
        raise UsageError(
            f"The arguments do not fit {task.name}: {error}. Its first parameter is for the job "
            f"itself, and its others are: {names}."
        ) from None


@click.command(context_settings=TAKES_ARGUMENTS)
@click.argument("task")
@click.argument("args", metavar="[ARG]...", nargs=-1)
@with_pilot
@changing
@with_context
def enqueue(
    context: Context,
    task: str,
    args: tuple[str, ...],
    pilot: int | None,
    reason: str,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Start a job and print its id.

    TASK is the name of the job's task or function. Each ARG is a positional argument: JSON if it
    parses as JSON, and otherwise text.

    \b
        lazaretto -A tasks enqueue resize photos/ 800
    """
    created = new_job(find_job(context.code(), task), parse_arguments(args), reason, pilot)
    if dry_run:
        print_json({"task": created.task, "args": created.call.args, "dry_run": True})
        return
    context.client.submit(created)
    if as_json:
        print_json(context.jobs.show(created.id))
        return
    say(created.id)
    context.tell_if_no_worker()


@click.command()
@id_argument()
@json_option
@with_context
def watch(context: Context, job_id: str, as_json: bool) -> None:
    """Show a job's progress until it ends or is parked.

    Exits with 0 if the job succeeds, 1 if it fails or is cancelled, and 3 if it is parked or has
    finished a pilot. Ctrl-C stops the watching, and not the job.
    """
    log = context.client.catalog.view(job_id)
    if context.home and not following.at_rest(context.client.catalog.summary(log.state)):
        context.tell_if_no_worker()
    following.follow(log, channel=context.client.channel)
    following.finish(JobView(context.client, log.state.id), context.command, as_json)


@click.command()
@click.option("--state", type=click.Choice(JOB_STATES), help="Only jobs in this state.")
@click.option(
    "--search", default="", help="Only jobs with all these words in their id, task or arguments."
)
@click.option("--task", default="", help="Only jobs with all these words in their task's name.")
@click.option(
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    help=f"Only the newest N jobs, or all for 0. By default {_SHOWN} in a terminal, and all in a "
    "pipe or with --json.",
)
@json_option
@with_context
def jobs(
    context: Context, state: State | None, search: str, task: str, limit: int | None, as_json: bool
) -> None:
    """List jobs, oldest first."""
    if limit is None and sys.stdout.isatty() and not as_json:
        limit = _SHOWN
    found = find_jobs(context.client, Search(search, task, state), limit=limit or None)
    if as_json:
        print_json(with_results(context.client, found.jobs[::-1]))
    elif found.jobs:
        show_jobs(found.jobs[::-1])
    else:
        tell(f"No {state + ' ' if state else ''}jobs{' match' if search or task else ''}.")
    if found.has_more:
        tell(f"These are the newest {limit}. For all, add --limit 0.")
    if found.notice:
        tell(f"{found.notice} To read them all, add --limit 0.")


@click.command()
@id_argument()
@click.option(
    "--at",
    type=int,
    metavar="SEQ",
    help="Show the job as it was after the record with this number in its log.",
)
@json_option
@with_context
def show(context: Context, job_id: str, at: int | None, as_json: bool) -> None:
    """Show a job's arguments, state, stages and result."""
    view = JobView(context.client, job_id, at)
    if as_json:
        print_json(view.report)
    else:
        show_job(view, context.command)


@click.command()
@id_argument()
@click.option(
    "--full",
    is_flag=True,
    help="Give each checkpoint its own line, instead of one line for a series.",
)
@json_option
@with_context
def log(context: Context, job_id: str, full: bool, as_json: bool) -> None:
    """Print a job's log, oldest record first.

    With --json, every record is printed in full, one to a line.
    """
    if as_json:
        for record in context.jobs.log(job_id):
            print_json(record)
    else:
        views.show_log(context.jobs.log(job_id, skim=not full), fold=not full)
