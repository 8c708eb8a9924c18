"""A stage's outputs as a Parquet file. This needs pyarrow."""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lazaretto.formatting.text import as_text
from lazaretto.operations.exports.files import OutputTable

# A row group is made in memory, and ends at the first of these.
_GROUP_ROWS = 50_000
_GROUP_BYTES = 8 * 2**20
_GROUP_CELLS = 2_000_000
# Each nested field is a column in the file. Objects with more have data for their names.
_MOST_FIELDS = 1000
# Readers refuse a schema that is nested very deeply.
_DEEPEST = 20
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_WORDS = {
    bool: "booleans",
    int: "numbers",
    float: "numbers",
    str: "text",
    list: "lists",
    dict: "objects",
}


def write_parquet(table: OutputTable, out: IO[bytes]) -> dict[str, str]:
    """Write the file, and return the columns that had to be JSON text, each with the reason."""
    columns = {name: _Column() for name in table.columns}
    columns["unit"].add([0])
    for rows, _ in table.groups():
        for name in set().union(*rows):
            columns[name].add([row.get(name) for row in rows])
    schema = pa.schema([(name, column.settle()) for name, column in columns.items()])
    width = sum(column.width for column in columns.values())
    # Not straight to `out`: after an error pyarrow still writes a footer, and the file looks whole.
    with tempfile.TemporaryFile() as file:
        with pq.ParquetWriter(file, schema) as writer:
            for rows in _groups(table, min(_GROUP_ROWS, _GROUP_CELLS // width)):
                cells = {name: column.cells(rows, name) for name, column in columns.items()}
                writer.write_table(pa.table(cells, schema))
        file.seek(0)
        shutil.copyfileobj(file, out)
    return {name: column.misfit for name, column in columns.items() if column.misfit}


def _groups(table: OutputTable, most_rows: int) -> Iterator[list[dict[str, Any]]]:
    rows: list[dict[str, Any]] = []
    held = 0
    for more, size in table.groups():
        rows += more
        held += size
        while len(rows) >= most_rows or held >= _GROUP_BYTES:
            yield rows[:most_rows]
            rows = rows[most_rows:]
            held = 0
    if rows:
        yield rows


class _Misfit(Exception):
    """No Parquet type holds all of a column's values. It says what the column has."""


class _Shape:
    """What has been found at one place in a column's values."""

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        # An object's fields, or under "" a list's items.
        self.parts: dict[str, _Shape] = {}
        self.too_long_for_float = False

    def arrow_type(self) -> Any:
        if len(words := sorted({_WORDS[kind] for kind in self.kinds})) > 1:
            raise _Misfit(f"both {words[0]} and {words[1]}")
        if list in self.kinds:
            return pa.list_(self.parts[""].arrow_type())
        if dict in self.kinds:
            if not self.parts:
                raise _Misfit("an object with no fields")
            return pa.struct([(name, part.arrow_type()) for name, part in self.parts.items()])
        if float in self.kinds:
            if self.too_long_for_float:
                raise _Misfit("both fractions and whole numbers that a float would round")
            return _SCALARS[float]
        # Not every reader takes the type that has nothing but nulls.
        return _SCALARS[next(iter(self.kinds), str)]


class _Column:
    """Finds the type that holds all of a column's values. Pyarrow's own guess sees one batch.

    Attributes:
        misfit: why there is none, so that the column is JSON text.
        width: about how many columns it takes in the file.
    """

    def __init__(self) -> None:
        self._shape = _Shape()
        self._type = pa.string()
        self.misfit = ""
        self.width = 1

    def add(self, values: list[Any]) -> None:
        try:
            if not self.misfit:
                self._add(self._shape, values, 0)
        except _Misfit as misfit:
            self._give_up(misfit)

    def settle(self) -> Any:
        """Return the column's type, once all values have been added."""
        try:
            if not self.misfit:
                self._type = self._shape.arrow_type()
        except _Misfit as misfit:
            self._give_up(misfit)
        return self._type

    def cells(self, rows: list[dict[str, Any]], name: str) -> Any:
        values = [row.get(name) for row in rows]
        if self.misfit:
            values = [None if value is None else as_text(value) for value in values]
        return pa.array(values, self._type)

    def _give_up(self, misfit: _Misfit) -> None:
        self.misfit = str(misfit)
        self.width = 1

    def _add(self, shape: _Shape, values: list[Any], depth: int) -> None:
        kinds = {*map(type, values)} - {type(None)}
        shape.kinds |= kinds
        if int in kinds:
            numbers = [each for each in values if type(each) is int]
            least, most = min(numbers), max(numbers)
            if least < -(2**63) or most >= 2**63:
                raise _Misfit("a whole number that does not fit 64 bits")
            shape.too_long_for_float |= max(-least, most) > 2**53
        if list in kinds:
            items = [item for each in values if type(each) is list for item in each]
            self._add(self._part(shape, "", depth), items, depth + 1)
        if dict in kinds:
            fields = defaultdict(list)
            for name, value in (f for each in values if type(each) is dict for f in each.items()):
                fields[name].append(value)
            for name, found in fields.items():
                self._add(self._part(shape, name, depth), found, depth + 1)

    def _part(self, shape: _Shape, name: str, depth: int) -> _Shape:
        if name not in shape.parts:
            if depth >= _DEEPEST:
                raise _Misfit(f"values nested more than {_DEEPEST} deep")
            if self.width > _MOST_FIELDS:
                raise _Misfit(f"more than {_MOST_FIELDS:,} different fields")
            self.width += 1
            shape.parts[name] = _Shape()
        return shape.parts[name]
