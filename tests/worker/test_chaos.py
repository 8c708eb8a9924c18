"""Short runs of `make chaos`."""

import os
import subprocess
import sys

import psutil
import pytest
from chaos.checker import check
from chaos.history import History
from chaos.hosts import ROOT, SUPPORT
from chaos.network import can_make_namespaces
from servers import is_gone, wait_for

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture
def start(tmp_path):
    """Starts `python -m chaos` with the given options."""
    started = []

    def start(*options, **environment):
        command = [sys.executable, "-m", "chaos", "--folder", tmp_path, *options]
        environment["PYTHONPATH"] = f"{ROOT}{os.pathsep}{SUPPORT}"
        started.append(subprocess.Popen([*map(str, command)], env=os.environ | environment))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


@pytest.fixture(params=["namespaces", "relays"])
def network(request):
    """The options for it."""
    if request.param == "relays":
        return ["--relays"]
    if not can_make_namespaces():
        assert not os.environ.get("CI"), "CI must be able to make network namespaces"
        pytest.skip("namespaces need root, iproute2 and nftables")
    return []


def test_a_short_run_breaks_no_promise(start, network, tmp_path):
    store = "s3" if network else "postgres"
    assert start(*network, "--store", store, "--faults", 40, "--hosts", 3).wait() == 0
    history = History.read(tmp_path / f"{store}-1")
    assert len(history.faults) >= 40
    assert any(job.outcome == "succeeded" for job in history.jobs.values())


def test_nothing_outlives_a_run_that_is_killed(start, network, tmp_path):
    chaos = start(*network, "--store", "s3", "--hosts", 1, TMPDIR=str(tmp_path))
    wait_for(lambda: any(tmp_path.glob("s3-1/host1/ready-*")), 120)
    started = psutil.Process(chaos.pid).children(recursive=True)
    chaos.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in started))
