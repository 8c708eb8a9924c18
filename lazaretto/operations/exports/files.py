"""Makes files of outputs and of failed units: what a command prints, and a page downloads."""

import marshal
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

from lazaretto.errors import UsageError
from lazaretto.formatting.text import as_json, csv_lines
from lazaretto.operations.exports.failures import FailedUnit

# As many as a spreadsheet takes.
_MOST_COLUMNS = 16_384
_GROUP_BYTES = 2**18


class OutputTable:
    """The rows of `Jobs.outputs`, which can be read any number of times, one reading at a time.

    They wait in a file: memory may be too small, and a running job's log would give other rows
    each time. With `flat`, each field of an output that is an object has a column.

    Attributes:
        columns: their names, with fields in the order in which they first appear.
    """

    def __init__(self, rows: Iterable[dict[str, Any]], file: IO[bytes], *, flat: bool) -> None:
        self._file = file
        self._flat = flat
        self._sizes: list[int] = []
        group: list[bytes] = []
        size = 0
        fields: dict[str, None] = {}
        has_whole_outputs = not flat
        for row in rows:
            output = row["output"]
            group.append(data := marshal.dumps((row["unit"], row["key"], output)))
            if (size := size + len(data)) >= _GROUP_BYTES:
                self._keep(group, size)
                group, size = [], 0
            if not (flat and isinstance(output, dict)):
                has_whole_outputs = True
            elif not output.keys() <= fields.keys():
                fields |= dict.fromkeys(output)
                _check_width(len(fields), row["unit"])
        self._keep(group, size)
        own = ["unit", "key", "output"] if has_whole_outputs else ["unit", "key"]
        self._renamed = {name: _free_name(name, fields) for name in own if name in fields}
        self.columns = own + [self._renamed.get(name, name) for name in fields]

    def _keep(self, group: list[bytes], size: int) -> None:
        pickle.dump(group, self._file)
        self._sizes.append(size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield the rows. Each lacks the columns for which its output has no field."""
        return chain.from_iterable(rows for rows, _ in self.groups())

    def groups(self) -> Iterator[tuple[list[dict[str, Any]], int]]:
        """Yield the rows some at a time, with about how many bytes those have."""
        self._file.seek(0)
        for size in self._sizes:
            yield [self._row(*marshal.loads(data)) for data in pickle.load(self._file)], size

    def _row(self, unit: int, key: str, output: Any) -> dict[str, Any]:
        if not (self._flat and isinstance(output, dict)):
            output = {"output": output}
        elif self._renamed:
            output = {self._renamed.get(name, name): value for name, value in output.items()}
        return {"unit": unit, "key": key, **output}


@contextmanager
def output_table(rows: Iterable[dict[str, Any]], *, flat: bool) -> Iterator[OutputTable]:
    with tempfile.TemporaryFile() as file:
        yield OutputTable(rows, file, flat=flat)


def _free_name(name: str, fields: dict[str, None]) -> str:
    while name in fields:
        name = f"output.{name}"
    return name


def _check_width(fields: int, unit: int) -> None:
    if fields + 2 > _MOST_COLUMNS:
        raise UsageError(
            f"The outputs up to unit {unit} have {fields:,} different fields, and a table may have "
            f"{_MOST_COLUMNS:,} columns. Ask for a file that keeps each output in one column."
        )


def output_lines(
    rows: Iterable[dict[str, Any]], form: str, *, flat: bool, terminal: bool = False
) -> Iterator[str]:
    """Yield outputs as lines of "csv" or "jsonl". With `flat`, all rows are read first."""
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
