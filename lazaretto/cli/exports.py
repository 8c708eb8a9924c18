"""The commands that print a job's outputs and its failed units as files."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import Any

import click

from lazaretto.cli.context import Context, id_argument, json_option, with_context
from lazaretto.cli.output import print_file, print_json, tell
from lazaretto.errors import UsageError
from lazaretto.formatting.text import plain
from lazaretto.operations.exports.failed_rows import failed_rows
from lazaretto.operations.exports.failures import failed_units
from lazaretto.operations.exports.files import failure_lines, output_lines, output_table
from lazaretto.operations.exports.outputs import StageOutputs

Rows = Iterable[dict[str, Any]]


@click.command()
@id_argument()
@click.argument("stage")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "csv", "parquet"]),
    default="jsonl",
    show_default=True,
    help="The format to print. Parquet needs the parquet extra, and must be redirected to a file.",
)
@click.option("--flat", is_flag=True, help="Give each field of the output a column of its own.")
@click.option("--key", help="Only the unit with this key.")
@json_option
@with_context
def outputs(
    context: Context, job_id: str, stage: str, form: str, flat: bool, key: str | None, as_json: bool
) -> None:
    """Print the outputs that a stage has stored so far.

    STAGE is the stage's name. Each row has a unit's number, its key and its output. The job may be
    in any state.

    \b
        lazaretto outputs 7f3a enrich --format csv --flat > enriched.csv
    """
    if form == "parquet":
        _check_parquet(as_json)
    elif as_json:
        form = "jsonl"
    found = StageOutputs(context.client.catalog.view(job_id), stage)
    rows: Rows = found.all() if key is None else [found.with_key(key).row()]
    if form == "parquet":
        _print_parquet(rows, flat)
    else:
        print_file(output_lines(rows, form, flat=flat, terminal=sys.stdout.isatty()))
    if key is None and found.is_known and (found.skipped or not found.is_finished):
        state = context.client.catalog.summary(found.job).state
        so_far = "" if found.is_finished else f"the stage is unfinished ({state}), and "
        tell(f"Some outputs are missing: {so_far}{found.skipped} were skipped.")


def _check_parquet(as_json: bool) -> None:
    if as_json:
        raise UsageError("--json and --format parquet ask for different formats. Leave one out.")
    if sys.stdout.isatty():
        raise UsageError(
            "Parquet is not text, so it cannot be shown at a terminal. Redirect it to a file: add "
            "> outputs.parquet"
        )
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise UsageError(
            "--format parquet needs pyarrow. Install the extra: lazaretto[parquet]."
        ) from None


def _print_parquet(rows: Rows, flat: bool) -> None:
    from lazaretto.operations.exports.parquet import write_parquet  # it imports pyarrow

    with output_table(rows, flat=flat) as table:
        misfits = write_parquet(table, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    for name, reason in misfits.items():
        tell(f"The column {name!r} is written as JSON text, since it has {reason}.")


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
