"""What the command line prints is safe in a pipe, a shell and a spreadsheet."""

import csv
import io
import json
import os
import subprocess

import pytest
from cluster import LAZARETTO


def test_outputs_as_csv_hold_no_formula(shared, tmp_path):
    values = ["=1+1", " @x", "-5", -5, 'a,"b"\n', {"k": "é"}, None]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, values)))
    shared.set("fixed")
    job = shared.shop.from_source.delay("jsonl", [str(tmp_path / "in")])
    job.get(60)
    printed = shared.cli("outputs", job.id, "read", "--format", "csv").stdout
    cells = [row["output"] for row in csv.DictReader(io.StringIO(printed))]
    assert cells == ["'=1+1", "' @x", "-5", "-5", 'a,"b"\n', '{"k": "é"}', ""]


@pytest.mark.long
def test_ids_complete_in_the_shell_and_a_closed_pipe_is_no_error(shared):
    shared.start(800, task_id="abc-1").get(120)
    environment = os.environ | shared.environment
    words = {"COMP_WORDS": "lazaretto -A shop_app show ab", "COMP_CWORD": "4"}
    completing = environment | words | {"_LAZARETTO_COMPLETE": "bash_complete"}
    assert subprocess.check_output(LAZARETTO, env=completing, text=True) == "plain,abc-1\n"

    command = [*LAZARETTO, "-A", "shop_app", "log", "abc-1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        assert json.loads(process.stdout.readline())["seq"] == 1
        process.stdout.close()
        assert process.stderr.read() == b""
    assert "units 1 to 800" in shared.cli("log", "abc").stdout
