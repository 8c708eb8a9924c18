"""The command that exports a stage's outputs."""

import sys
from collections.abc import Iterable
from typing import Any

import click

from lazaretto.cli.context import Context, id_argument, json_option, with_context
from lazaretto.cli.output import print_csv, print_json, tell
from lazaretto.errors import UsageError
from lazaretto.operations.output_table import output_table

Rows = Iterable[dict[str, Any]]


@click.command()
@id_argument()
@click.argument("stage")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "csv", "parquet"]),
    default="jsonl",
    help="Redirect parquet to a file.",
)
@click.option("--flat", is_flag=True, help="Give each field of the output a column of its own.")
@json_option
@with_context
def outputs(
    context: Context, job_id: str, stage: str, form: str, flat: bool, as_json: bool
) -> None:
    """Print a stage's outputs so far, one {unit, key, output} a line."""
    if form == "parquet":
        _check_parquet(as_json)
    elif as_json:
        form = "jsonl"
    rows = context.jobs.outputs(job_id, stage)
    # Now, since a stage that finishes during a long export has more outputs than these.
    job = context.jobs.show(job_id)
    if form == "parquet":
        _print_parquet(rows, flat)
    elif flat:
        with output_table(rows, flat=True) as table:
            _print_text(table, table.columns, form)
    else:
        _print_text(rows, ["unit", "key", "output"], form)
    for each in (each for each in job.stages if each.name == stage):
        if each.skipped or not each.finished:
            so_far = "" if each.finished else f"the stage is unfinished ({job.state}), and "
            tell(f"These are not all: {so_far}{len(each.skipped)} were skipped.")


def _print_text(rows: Rows, columns: list[str], form: str) -> None:
    if form == "csv":
        print_csv(columns, (map(row.get, columns) for row in rows))
    else:
        for row in rows:
            print_json(row)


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
    from lazaretto.operations.parquet_export import write_parquet  # it imports pyarrow

    with output_table(rows, flat=flat) as table:
        misfits = write_parquet(table, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    for name, reason in misfits.items():
        tell(f"The column {name!r} is written as JSON text, since it has {reason}.")
