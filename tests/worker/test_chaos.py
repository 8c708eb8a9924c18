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

pytestmark = pytest.mark.long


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


SCENARIOS = {
    "sent_by_name_in_an_outage": "nothing_accepted_is_lost",
    "long_unit_without_redis": "blame_is_fair",
    "result_too_large": "no_loop_is_endless",
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario_breaks_no_promise(start, scenario):
    assert start("--store", "s3", "--scenario", scenario).wait() == 0


@pytest.mark.parametrize(("scenario", "promise"), SCENARIOS.items())
def test_the_checker_finds_what_breaks_without_a_fix(start, tmp_path, scenario, promise):
    options = ["--store", "s3", "--scenario", scenario, "--without-fix", "--patience", 8]
    assert start(*options).wait() == 1
    violations = check(History.read(tmp_path / "s3-1"))
    assert promise in {each.promise for each in violations}


def test_nothing_outlives_a_run_that_is_killed(start, network, tmp_path):
    chaos = start(*network, "--store", "s3", "--hosts", 1, TMPDIR=str(tmp_path))
    wait_for(lambda: any(tmp_path.glob("s3-1/host1/ready-*")), 120)
    started = psutil.Process(chaos.pid).children(recursive=True)
    chaos.kill()
    wait_for(lambda: all(is_gone(each.pid) for each in started))
