"""`outputs` as Parquet and with `--flat`, read back by pyarrow and `csv.reader`."""

import codecs
import csv
import io
import json
import os
import pty
import subprocess
import sys
from decimal import Decimal
from functools import reduce
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from cluster import LAZARETTO
from inline import mapping, poisoned

from lazaretto.cli.context import Context
from lazaretto.cli.exports import outputs
from lazaretto.errors import UsageError
from lazaretto.operations.exports.files import output_table
from lazaretto.operations.exports.parquet import write_parquet


@pytest.fixture
def export(lz):
    """Runs a stage that returns `values`, and gives a way to call the command on it."""

    def export(values, unit=lambda value: value):
        bench = mapping(lz, unit, values)
        bench.run()
        context = Context(None)
        context.client = bench.client

        def call(*options):
            done = CliRunner().invoke(
                outputs, ["job", "s", *options], obj=context, catch_exceptions=False
            )
            assert done.exit_code == 0, done.stderr
            return done

        return call

    return export


def as_table(done):
    return pq.read_table(pa.BufferReader(done.stdout_bytes))


def as_cells(done):
    return [*csv.reader(io.StringIO(done.stdout_bytes.decode("utf-8-sig")))]


def as_lines(done):
    return [*map(json.loads, done.stdout.splitlines())]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([None, 2**63 - 1, -(2**63)], "int64"),
        ([1, 0.5, 1e300], "double"),
        ([True, None], "bool"),
        (["=1", "é", ""], "string"),
        ([None], "string"),
        ([[], None, [1, None]], "list<element: int64>"),
        ([{"a": None}, None, {"a": [{"": 1}]}], "struct<a: list<element: struct<: int64>>>"),
    ],
)
def test_parquet_has_the_rows_of_jsonl(export, values, kind):
    call = export(values)
    done = call("--format", "parquet")
    assert as_table(done).to_pylist() == as_lines(call())
    assert [*map(str, as_table(done).schema.types)] == ["int64", "string", kind]
    assert not done.stderr


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([1, "1", None], "both numbers and text"),
        ([True, 1], "both booleans and numbers"),
        ([{"a": [1]}, {"a": {"": 1}}], "both lists and objects"),
        ([1, 2**63, -(10**40)], "64 bits"),
        ([2**53 + 1, 0.5], "a float would round"),
        ([{"a": {}}], "no fields"),
        ([{str(n): n for n in range(1001)}], "1,000 different fields"),
        ([reduce(lambda inner, _: [inner], range(60), 1)], "20 deep"),
    ],
)
def test_a_column_that_fits_no_type_is_json_text(export, values, reason):
    done = export(values)("--format", "parquet")
    cells = as_table(done)["output"].to_pylist()
    assert cells == [None if value is None else json.dumps(value) for value in values]
    assert "The column 'output' is written as JSON text" in done.stderr and reason in done.stderr


def test_flat_has_a_column_for_each_field_of_any_row(export):
    call = export([{"b": 1, "in": {"x": [1]}}, {}, {"=late": "@x", "b": -2}])
    assert as_lines(call("--flat")) == [
        {"unit": 1, "key": "1", "b": 1, "in": {"x": [1]}},
        {"unit": 2, "key": "2"},
        {"unit": 3, "key": "3", "b": -2, "=late": "@x"},
    ]
    assert call("--flat", "--format", "csv", "--json").stdout == call("--flat").stdout
    assert as_cells(call("--flat", "--format", "csv")) == [
        ["unit", "key", "b", "in", "'=late"],
        ["1", "1", "1", '{"x": [1]}', ""],
        ["2", "2", "", "", ""],
        ["3", "3", "-2", "", "'@x"],
    ]
    assert as_table(call("--flat", "--format", "parquet")).to_pydict() == {
        "unit": [1, 2, 3],
        "key": ["1", "2", "3"],
        "b": [1, None, -2],
        "in": [{"x": [1]}, None, None],
        "=late": [None, None, "@x"],
    }


@pytest.mark.parametrize(
    ("values", "rows"),
    [
        ([{"unit": "kg", "key": 5}], [{"output.unit": "kg", "output.key": 5}]),
        ([{"key": 1}, {"output.key": 2}], [{"output.output.key": 1}, {"output.key": 2}]),
        ([{"output": 1}], [{"output": 1}]),
        ([{"output": 1}, 2], [{"output.output": 1}, {"output": 2}]),
        ([[1], None], [{"output": [1]}, {"output": None}]),
    ],
)
def test_no_field_takes_the_place_of_another_column(export, values, rows):
    call = export(values)
    rows = [{"unit": n, "key": str(n)} | row for n, row in enumerate(rows, 1)]
    assert as_lines(call("--flat")) == rows
    table = as_table(call("--flat", "--format", "parquet"))
    assert table.to_pylist() == [dict.fromkeys(table.column_names) | row for row in rows]
    assert as_cells(call("--flat", "--format", "csv"))[0] == table.column_names


def test_a_stage_with_no_outputs_still_has_columns(export):
    call = export([])
    assert as_table(call("--format", "parquet")).column_names == ["unit", "key", "output"]
    assert as_table(call("--format", "parquet", "--flat")).to_pydict() == {"unit": [], "key": []}
    assert as_cells(call("--format", "csv", "--flat")) == [["unit", "key"]]
    assert call("--flat").stdout == ""


def test_an_unfinished_stage_is_said_to_be_so_outside_the_file(export):
    done = export([1, 0], lambda n: n or poisoned())("--format", "parquet")
    assert as_table(done)["output"].to_pylist() == [1]
    assert "Some outputs are missing" in done.stderr


def test_what_cannot_be_exported_says_the_way_out(export, monkeypatch):
    call = export([dict.fromkeys(map(str, range(20_000)))])
    with pytest.raises(UsageError, match="each output in one column"):
        call("--flat", "--format", "csv")
    with pytest.raises(UsageError, match="Leave one out"):
        call("--format", "parquet", "--json")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UsageError, match=r"lazaretto\[parquet\]"):
        call("--format", "parquet")


def test_parquet_goes_through_a_pipe_and_not_to_a_terminal(shared):
    job = shared.start(3)
    job.get(60)
    command = [*LAZARETTO, "-A", "shop_app", "outputs", job.id, "square", "--format", "parquet"]
    environment = os.environ | shared.environment
    piped = subprocess.check_output(command, env=environment)
    lines = as_lines(shared.cli("outputs", job.id, "square"))
    assert pq.read_table(pa.BufferReader(piped)).to_pylist() == lines

    ours, theirs = pty.openpty()
    with open(ours), open(theirs) as terminal:
        done = subprocess.run(command, env=environment, stdout=terminal, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert b"> outputs.parquet" in done.stderr


@pytest.mark.long
def test_a_million_rows_are_never_in_memory_and_the_last_counts_for_the_types(tmp_path):
    def rows():
        for n in range(1, 10**6):
            yield {"unit": n, "key": str(n), "output": {"n": n}}
        yield {"unit": 10**6, "key": "last", "output": {"n": 0.5, "late": True}}
        objects.append(sys.getallocatedblocks())

    def counting(*args):
        objects.append(sys.getallocatedblocks())
        write_table(*args)

    objects = [sys.getallocatedblocks()]
    write_table = pq.ParquetWriter.write_table
    with (
        patch.object(pq.ParquetWriter, "write_table", counting),
        output_table(rows(), flat=True) as table,
        open(tmp_path / "out", "wb") as file,
    ):
        write_parquet(table, file)
    assert max(objects) - objects[0] < 10**6
    assert pq.read_table(tmp_path / "out").slice(10**6 - 2).to_pylist() == [
        {"unit": 10**6 - 1, "key": "999999", "n": 10**6 - 1, "late": None},
        {"unit": 10**6, "key": "last", "n": 0.5, "late": True},
    ]


def test_a_negative_number_is_no_formula_and_excel_gets_its_mark(export):
    values = [Decimal("-40.00"), Decimal("-1E+3"), -2.5, "-2+3", "+41 31", "-A1", "Zoë"]
    done = export(values)("--format", "csv")
    assert done.stdout_bytes.startswith(codecs.BOM_UTF8)
    cells = [row[2] for row in as_cells(done)[1:]]
    assert cells == ["-40.00", "-1E+3", "-2.5", "'-2+3", "'+41 31", "'-A1", "Zoë"]


def test_json_lines_are_strict_json(export):
    done = export([float("nan"), {"a": [float("-inf"), "NaN"]}])()
    lines = [json.loads(line, parse_constant=pytest.fail) for line in done.stdout.splitlines()]
    assert [line["output"] for line in lines] == [None, {"a": ["-Infinity", "NaN"]}]
