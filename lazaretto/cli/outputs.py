"""The command that exports a stage's outputs."""

import sys
from collections.abc import Iterable
from typing import Any

import click

from lazaretto.cli.context import Context, id_argument, json_option, with_context
from lazaretto.cli.output import print_file, tell
from lazaretto.errors import UsageError
from lazaretto.operations.files import output_lines
from lazaretto.operations.output_table import output_table
from lazaretto.operations.stage_outputs import StageOutputs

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
    from lazaretto.operations.parquet_export import write_parquet  # it imports pyarrow

    with output_table(rows, flat=flat) as table:
        misfits = write_parquet(table, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    for name, reason in misfits.items():
        tell(f"The column {name!r} is written as JSON text, since it has {reason}.")
