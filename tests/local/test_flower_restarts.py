"""The local stack's Flower: its port, and its deaths."""

import json
import signal
import socket
import urllib.request
from urllib.parse import urlsplit

import pytest
from local_stack import Folder
from servers import listens

from lazaretto.local.stack import LOOPBACK, free_port

JOB = """
import os, time
from celery import Celery
from lazaretto import Lazaretto

lz = Lazaretto(Celery("mine"))

@lz.job
def wait(job):
    while not os.path.exists("go"):
        time.sleep(0.02)
    return "done"
"""


def answers(url):
    with urllib.request.urlopen(f"{url}/healthcheck") as page:
        return page.status == 200


def read_until(stream, text):
    return next(line for line in stream if text in line)


def job_ids_at(url):
    with urllib.request.urlopen(f"{url}/api/lazaretto/jobs") as page:
        return [job["id"] for job in json.load(page)]


@pytest.fixture
def next_door(tmp_path_factory):
    yield (folder := Folder(tmp_path_factory.mktemp("next-door")))
    folder.close()


@pytest.mark.long
def test_stacks_that_start_together_each_print_the_address_of_their_own_flower(here, next_door):
    folders, port = (here, next_door), free_port()
    for folder in folders:
        (folder.path / "mine.py").write_text(JOB)
    started = [folder.start("-A", "mine", "dev", "--port", port, "--json") for folder in folders]
    urls = [json.loads(dev.stdout.readline())["flower"] for dev in started]
    assert urls.count(f"http://{LOOPBACK}:{port}") == 1
    # An address works from the moment that it is printed.
    assert [*map(job_ids_at, urls)] == [[], []]
    for folder, url in zip(folders, urls, strict=True):
        job = folder.json("enqueue", "wait")
        assert job_ids_at(url) == [job["id"]]


@pytest.mark.long
def test_dev_restarts_a_flower_that_dies_and_gets_its_port_back(here):
    port = free_port()
    dev = here.start("dev", "--port", port, "--json")
    url = json.loads(dev.stdout.readline())["flower"]
    assert answers(url)
    [flower] = [each for each in here.processes() if "flower" in each.cmdline()]
    flower.kill()
    assert "Killed" in read_until(dev.stderr, "Flower has stopped")
    with pytest.raises(OSError, match="in use"):
        socket.create_server((LOOPBACK, port))
    assert answers(url)
    dev.send_signal(signal.SIGINT)
    dev.communicate(timeout=60)
    assert (here.processes(), listens(port)) == ([], False)
    again = here.start("dev", "--port", port, "--json")
    assert json.loads(again.stdout.readline())["flower"] == url == f"http://{LOOPBACK}:{port}"


@pytest.mark.long
def test_run_says_that_its_port_is_taken_and_why_flower_cannot_start(here):
    (here.path / "mine.py").write_text(JOB)
    (here.path / "flowerconfig.py").write_text("raise ValueError('bad settings')\n")
    with socket.create_server((LOOPBACK, 0)) as server:
        port = server.getsockname()[1]
        run = here.start("run", "mine.py:wait", "--port", port, "--json")
        instead = read_until(run.stderr, f"Port {port} is taken").partition("so Flower is at ")[2]
    assert "bad settings" in read_until(run.stderr, "Flower cannot start")
    # Nobody is left to wait for a Flower that will not come.
    assert not listens(urlsplit(instead.rstrip(".\n")).port)
    (here.path / "go").touch()
    assert json.loads(run.communicate(timeout=60)[0])["result"] == "done"
    assert (here.path / ".lazaretto/flower.log").read_text().count("ValueError: bad settings") == 3
