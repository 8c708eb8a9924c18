"""The command that lists a job's failed units."""

import sys
from itertools import chain

import click

from lazaretto.cli.context import Context, id_argument, json_option, with_context
from lazaretto.cli.output import print_file, print_json, tell
from lazaretto.operations.failures import failed_units
from lazaretto.operations.files import failure_lines


@click.command()
@id_argument()
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"]),
    help="The format to print. By default csv.",
)
@json_option
@with_context
def failures(context: Context, job_id: str, form: str | None, as_json: bool) -> None:
    """Print a job's failed units, with their inputs and errors.

    There is a row for each unit that has failed and has no output, in the job, its shards and its
    child jobs. Secrets are masked.

    \b
        lazaretto failures 7f3a > failed.csv
    """
    log = context.client.catalog.view(job_id)
    rest = failed_units(log, context.client.definitions)
    first = next(rest, None)
    units = chain([first] if first else [], rest)
    if as_json and not form:
        print_json([unit._asdict() for unit in units])
    else:
        form = "jsonl" if as_json else form or "csv"
        print_file(failure_lines(units, form, terminal=sys.stdout.isatty()))
    if not first:
        tell(f"Job {log.state.id} has no failed units.")
