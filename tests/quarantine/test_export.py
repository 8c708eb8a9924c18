"""An export reproduces a failure with no servers."""

import itertools
import json

import pytest
from faults import fault, segfault
from inline import Bench, poisoned

from lazaretto.errors import Refused


def test_an_input_that_json_cannot_describe_says_so_in_patch_and_export(lz, tmp_path):
    bench = Bench(lz, lambda job: job.map("m", poisoned, [itertools.count()]))
    bench.parked()
    with pytest.raises(Refused, match="JSON cannot describe"):
        bench.queue.patch("job", 1)
    exported = bench.queue.export("job", tmp_path / "case")
    assert "asks the job's source again" in exported.about_input


def test_an_export_fails_until_the_bug_is_fixed_and_needs_no_servers(cluster):
    worker = cluster.start_worker()
    cluster.parked(job := cluster.start(5, {3: fault(segfault)}, max_attempts=1))
    cluster.cli_process("quarantine", "export", job.id, "case")
    assert (
        "not empty" in cluster.cli_process("quarantine", "export", job.id, "case", expect=1).stderr
    )
    worker.kill()
    cluster.redis.kill()

    folder = cluster.folder / "case"
    assert json.loads((folder / "input.json").read_text()) == 3
    assert len((folder / "log.jsonl").read_text().splitlines()) == len(cluster.records(job))
    assert "ctypes.string_at(0)" in (folder / "postmortem.md").read_text()
    failing = cluster.run_exported_test("case")
    assert (failing.returncode, "killed by SIGSEGV" in failing.stdout) == (1, True), failing.stdout
    cluster.set("fixed")
    assert cluster.run_exported_test("case").returncode == 0
