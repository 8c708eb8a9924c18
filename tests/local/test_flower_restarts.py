"""The local stack's Flower: its port, and its deaths."""

import json
import signal
import socket
import urllib.request
from contextlib import suppress

import pytest
from servers import listens, wait_for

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
    with suppress(OSError):
        return urllib.request.urlopen(f"{url}/healthcheck").status == 200


def read_until(stream, text):
    return next(line for line in stream if text in line)


def test_a_port_is_taken_by_a_listener_and_not_by_its_closed_connections():
    with socket.create_server((LOOPBACK, 0)) as server:
        port = server.getsockname()[1]
        assert free_port(port) != port
        with socket.create_connection((LOOPBACK, port)) as client:
            server.accept()[0].close()
            assert client.recv(1) == b""
    assert free_port(port) == port


@pytest.mark.long
def test_dev_restarts_a_flower_that_dies_and_gets_its_port_back(here):
    port = free_port()
    dev = here.start("dev", "--port", port, "--json")
    url = json.loads(dev.stdout.readline())["flower"]
    wait_for(lambda: answers(url))
    [flower] = [each for each in here.processes() if "flower" in each.cmdline()]
    flower.kill()
    assert "Killed" in read_until(dev.stderr, "Flower has stopped")
    wait_for(lambda: answers(url))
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
        assert "so Flower is at http" in read_until(run.stderr, f"Port {port} is taken")
    assert "bad settings" in read_until(run.stderr, "Flower cannot start")
    (here.path / "go").touch()
    assert json.loads(run.communicate(timeout=60)[0])["result"] == "done"
    assert (here.path / ".lazaretto/flower.log").read_text().count("ValueError: bad settings") == 3
