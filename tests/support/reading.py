"""For the tests that read a job's outputs and failures."""

import csv
import io
from contextlib import contextmanager
from unittest.mock import patch

from click.testing import CliRunner

from lazaretto.cli.context import Context
from lazaretto.cli.main import lazaretto as command_line


def command(bench, name, *args):
    """Call one command on a bench's store."""
    context = Context(None)
    context.client = bench.client
    return CliRunner().invoke(command_line.commands[name], args, obj=context)


def csv_rows(data):
    return [*csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))]


@contextmanager
def keys_read(store):
    """The key of every object that is asked for in the block."""
    asked = []
    get = store.get
    with patch.object(store, "get", lambda key: asked.append(key) or get(key)):
        yield asked
