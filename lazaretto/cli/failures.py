"""The command that lists a job's failed units."""

import sys
from itertools import chain

import click

from lazaretto.cli.context import Context, id_argument, json_option, with_context
from lazaretto.cli.output import print_file, print_json, tell
from lazaretto.errors import UsageError
from lazaretto.formatting.text import plain
from lazaretto.operations.failed_rows import failed_rows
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
@click.option(
    "--rows",
    is_flag=True,
    help="Print the failed rows whole and unmasked, in their source's own columns and format.",
)
@click.option("--stage", metavar="NAME", help="Only the units of this stage.")
@json_option
@with_context
def failures(
    context: Context, job_id: str, form: str | None, rows: bool, stage: str | None, as_json: bool
) -> None:
    """Print a job's failed units, with their inputs and errors.

    There is a row for each unit that has failed and has no output, in the job, its shards and its
    child jobs. Inputs are masked and shortened. With --rows they are read from the source instead,
    each with its error in one more column, and the same job can read the file once it is corrected.

    \b
        lazaretto failures 7f3a > failed.csv
        lazaretto failures 7f3a --rows > rejected.csv
    """
    log = context.client.catalog.view(job_id)
    if rows:
        _print_rows(context, log.state.id, stage, "jsonl" if as_json else form)
        return
    every = failed_units(log, context.client.definitions)
    rest = (unit for unit in every if stage in (None, unit.stage))
    first = next(rest, None)
    units = chain([first] if first else [], rest)
    if as_json and not form:
        print_json([unit._asdict() for unit in units])
    else:
        form = "jsonl" if as_json else form or "csv"
        print_file(failure_lines(units, form, terminal=sys.stdout.isatty()))
    if not first:
        tell(f"Job {log.state.id} has no failed units.")


def _print_rows(context: Context, job_id: str, stage: str | None, form: str | None) -> None:
    client = context.client_with_code()
    found = failed_rows(client.catalog.view(job_id), client.definitions, stage, form)
    if not found:
        tell(f"Job {job_id} has no failed rows.")
    elif not sys.stdout.isatty():
        click.echo(found.content, nl=False)
    elif found.form == "parquet":
        raise UsageError("These rows are Parquet. Redirect them to a file: add > rejected.parquet")
    else:
        text = found.content.decode("utf-8-sig").replace("\r\n", "\n")
        click.echo(plain(text, lines=True), nl=False)
