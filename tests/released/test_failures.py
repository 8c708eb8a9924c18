"""Fingerprints key the notes that operators have stored, and exports outlive their jobs."""

import json
import tarfile
from pathlib import Path

import pytest
from released import failing

from lazaretto import testing

HERE = Path(__file__).parent
FINGERPRINTS = json.loads((HERE / "fingerprints.json").read_text())


@pytest.mark.parametrize("case", failing.RAISING)
def test_an_exception_keeps_its_released_fingerprint(case):
    [entry] = testing.run_job(failing.app.tasks["raising"], [case]).quarantine
    assert entry.fingerprint == FINGERPRINTS[case]


def test_a_death_keeps_its_released_fingerprint(cluster):
    cluster.module = failing
    cluster.start_worker(slots=2)
    jobs = {case: cluster.shop.dying.delay(case) for case in failing.DYING}
    found = {case: cluster.parked(job).fingerprint for case, job in jobs.items()}
    assert found == {case: FINGERPRINTS[case] for case in failing.DYING}


def test_a_released_export_still_runs_its_unit_on_its_input(tmp_path):
    with tarfile.open(HERE / "export-0.1.0.tgz") as packed:
        packed.extractall(tmp_path / "case", filter="data")
    # Another size than the job's own item has, to show that the exported input is the one used.
    stored = tmp_path / "case/input.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"size": 4}))

    outcome = testing.replay_export(tmp_path / "case")
    assert "cannot measure S3Object a/1.png of 4 bytes" in outcome.detail
