"""`run`, `dev` and `demo`: no settings, no servers to start, and nothing left behind."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import sysconfig
import urllib.request

import psutil
import pytest
from cluster import ROOT
from servers import wait_for

JOB = """
import os, time
from celery import Celery
from lazaretto import Lazaretto, Limit, Poison

lz = Lazaretto(Celery("mine", broker="redis://127.0.0.1:1"), store="s3://production")

def unit(n):
    with open("trace", "a") as file:
        print(n, file=file)
    while os.path.exists(f"hold-{n}"):
        time.sleep(0.02)
    if os.path.exists(f"poison-{n}"):
        raise Poison("no")
    return n

@lz.job(queue="special")
def count(job, first: int, last: int):
    return sum(job.map("count", unit, range(first, last + 1)))

@lz.job
def limited(job):
    return sum(job.map("slow", abs, [1, 2], limit=Limit("api", rate="1/h")))
"""


@pytest.fixture
def mine(here):
    (here.path / "mine.py").write_text(JOB)
    (here.path / "trace").touch()
    here.units = lambda: [int(n) for n in (here.path / "trace").read_text().split()]
    return here


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long
def test_the_same_run_command_goes_on_where_it_stopped(mine, stop):
    (mine.path / "hold-4").touch()
    process = mine.start("run", "mine.py:count", 1, 6)
    wait_for(lambda: 4 in mine.units())
    process.send_signal(stop)
    process.wait(60)
    wait_for(lambda: not mine.processes())
    assert mine.json("jobs")[0]["units_done"] == 3

    (mine.path / "hold-4").unlink()
    assert mine.json("run", "mine.py:count", -2, -1)["result"] == -3
    done = mine.cli("run", "mine.py:count", 1, 6, "--json")
    assert json.loads(done.stdout)["result"] == 21
    assert "lives on one machine and is for development" in done.stderr
    assert mine.units() == [1, 2, 3, 4, -2, -1, 4, 5, 6]
    assert not mine.processes()


@pytest.mark.long
def test_run_asks_after_a_pilot_at_a_terminal_and_elsewhere_goes_on_without_the_option(mine):
    ours, theirs = pty.openpty()
    os.write(ours, b"what\n2\nno\n")
    process = mine.start("run", "mine.py:count", 1, 9, "--pilot", 3, stdin=theirs)
    shown, asked = process.communicate(timeout=120)
    os.close(ours)
    os.close(theirs)
    assert (process.returncode, mine.units()) == (3, [1, 2, 3, 4, 5])
    assert (shown.count("Forecast for all 9 units"), asked.count("Go on?")) == (2, 3)
    assert mine.json("run", "mine.py:count", 1, 9, "--pilot", 3, expect=3)["forecast"]["pilot"] == 5
    assert mine.json("run", "mine.py:count", 1, 9)["result"] == 45
    assert (mine.units(), mine.processes()) == ([*range(1, 10)], [])


@pytest.mark.long
def test_triage_needs_no_settings_and_no_stack(mine):
    (mine.path / "poison-2").touch()
    job = mine.json("run", "mine.py:count", 1, 3, expect=3)
    assert mine.json("quarantine", "list")[0]["job_id"] == job["id"]
    assert "Poison: no" in mine.cli("quarantine", "show", job["id"][:6]).stdout
    mine.cli("quarantine", "skip", job["id"])
    assert mine.json("quarantine", "list") == []
    again = mine.json("run", "mine.py:count", 1, 3)
    assert (again["id"], again["result"], mine.units()) == (job["id"], 4, [1, 2, 3])


@pytest.mark.long
def test_dev_serves_jobs_and_flower_on_loopback_only(mine):
    dev = mine.start("-A", "mine", "dev", "--port", 0, "--json")
    flower = json.loads(dev.stdout.readline())["flower"]
    job = mine.json("enqueue", "count", 1, 3)
    assert mine.json("watch", job["id"])["result"] == 6
    with urllib.request.urlopen(flower) as page:
        assert page.status == 200
    held = mine.json("enqueue", "limited")["id"]
    wait_for(lambda: [(e["name"], e["waiting_jobs"]) for e in mine.json("limits")] == [("api", 1)])
    with urllib.request.urlopen(f"{flower}/jobs/{held}") as page:
        assert "1/h" in page.read().decode()
    levels = {each["check"]: each["level"] for each in mine.json("doctor", expect=1)}
    assert levels["supervisor"] == "ok"
    # Neither another folder nor another broker in the environment leads a command astray.
    (mine.path / "below").mkdir()
    command = "cd below && lazaretto limits set api --rate 100/s"
    assert "100/s" in mine.shell(command, CELERY_BROKER_URL="memory://")
    assert mine.json("watch", held)["result"] == 3
    sockets = [each for process in mine.processes() for each in process.net_connections()]
    addresses = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert [each.ip for each in addresses] == ["127.0.0.1"] * 2
    dev.send_signal(signal.SIGINT)
    dev.communicate(timeout=60)
    assert (dev.returncode, mine.processes()) == (0, [])
    assert [each["state"] for each in mine.json("jobs")] == ["succeeded"] * 2


@pytest.mark.long
def test_commands_see_the_worker_of_a_run_and_give_it_no_other_job(mine):
    (mine.path / "poison-2").touch()
    other = mine.json("run", "mine.py:count", 1, 2, expect=3)["id"]
    (mine.path / "hold-5").touch()
    process = mine.start("run", "mine.py:count", 5, 6)
    wait_for(lambda: 5 in mine.units())
    assert {each["check"]: each["level"] for each in mine.json("doctor", expect=1)}[
        "supervisor"
    ] == "ok"
    assert [entry["job_id"] for entry in mine.json("quarantine", "list")] == [other]
    mine.cli("quarantine", "retry", other)
    (mine.path / "hold-5").unlink()
    assert process.wait(60) == 0
    assert [each["state"] for each in mine.json("jobs")] == ["queued", "succeeded"]
    assert mine.units() == [1, 2, 5, 6]


def test_a_wrong_file_or_job_is_one_line(mine):
    (mine.path / "broken.py").write_text("import missing_module\n")
    for spec, message in {
        "nope.py:count": "There is no file nope.py",
        "broken.py:count": "No module named 'missing_module'",
    }.items():
        [line] = mine.cli("run", spec, expect=1).stderr.splitlines()
        assert message in line
    assert not (mine.path / ".lazaretto").exists()


def copy_of_the_project(folder):
    folder.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "lazaretto", folder / "lazaretto")
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.long
def test_the_demo_runs_when_installed_outside_the_checkout(here, origin):
    def run(*command, **options):
        subprocess.run([str(part) for part in command], check=True, **options)

    source, venv = copy_of_the_project(here.path / "source"), here.path / "venv"
    if origin == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
        [requirement] = source.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # The dependencies are borrowed. A folder named in a .pth file has its own left unread, so
    # the checkout's editable install is not.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, requirement)
    shutil.rmtree(source)
    where = here.cli("-c", "import lazaretto; print(lazaretto.__file__)", program=[python])
    assert where.stdout.startswith(str(venv))

    if origin == "wheel":
        output = here.cli("demo", program=[venv / "bin/lazaretto"]).stdout
        assert "The last checkpoint was unit 360; the new worker began at 361." in output
        assert output.count("Attempt") == 3
        assert "They are equal." in output
    else:
        (here.path / "few").mkdir()
        (here.path / "few/only.bin").write_bytes(b"\xff" * 100)
        outcome = here.json("demo", "few", program=[venv / "bin/lazaretto"])
        assert (outcome["passed"], outcome["result"]["bytes"]) == (True, 100)
    assert not here.processes()
