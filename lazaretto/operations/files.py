"""Outputs and failed units as the lines of a file: what a command prints, and a page downloads."""

from collections.abc import Iterable, Iterator
from typing import Any

from lazaretto.formatting.text import as_json, csv_lines
from lazaretto.operations.failures import FailedUnit
from lazaretto.operations.output_table import output_table


def output_lines(
    rows: Iterable[dict[str, Any]], form: str, *, flat: bool, terminal: bool = False
) -> Iterator[str]:
    """`form` is "csv" or "jsonl". With `flat`, all rows are read before the first line comes."""
    if flat:
        with output_table(rows, flat=True) as table:
            yield from _lines(table.columns, table, form, terminal)
    else:
        yield from _lines(["unit", "key", "output"], rows, form, terminal)


def failure_lines(
    units: Iterable[FailedUnit], form: str, *, terminal: bool = False
) -> Iterator[str]:
    return _lines([*FailedUnit._fields], (unit._asdict() for unit in units), form, terminal)


def _lines(
    columns: list[str], rows: Iterable[dict[str, Any]], form: str, terminal: bool
) -> Iterator[str]:
    if form == "csv":
        return csv_lines(columns, rows, terminal=terminal)
    return (f"{as_json(row)}\n" for row in rows)
