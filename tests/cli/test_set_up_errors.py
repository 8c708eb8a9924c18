"""A wrong set-up is one clear line, and never a traceback."""

import subprocess

import pytest
from cases import long
from cluster import CELERY

from lazaretto import LazarettoError

NOWHERE = "redis://:hunter22@127.0.0.1:1/0"
FAULTS = {
    "no store": ({"store": None}, {}, "No checkpoint store is set. Set LAZARETTO_STORE"),
    "missing bucket": ({"store": "s3://nowhere/x"}, {}, "The bucket nowhere does not exist"),
    "wrong keys": ({}, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "rejects the keys"),
    "no Redis": ({"broker": NOWHERE, "redis_url": NOWHERE}, {}, "Redis at 127.0.0.1:1 is unreach"),
}


@pytest.mark.parametrize(
    "fault", ["no store", long("missing bucket"), long("wrong keys"), long("no Redis")]
)
def test_the_worker_and_the_command_line_say_what_is_wrong(cluster, fault):
    given, environment, message = FAULTS[fault]
    cluster.given |= given
    worker = cluster.start_worker(**environment)
    [line] = cluster.cli_process(
        "enqueue", "squares", 2, expect=1, **environment
    ).stderr.splitlines()
    assert message in line
    assert worker.process.wait(60) == 1
    assert worker.output.splitlines()[-1] == line
    assert "Traceback" not in worker.output
    assert "hunter22" not in worker.output


def test_delay_raises_and_stores_nothing_when_redis_is_down(cluster):
    cluster.redis.kill()
    with pytest.raises(LazarettoError, match="unreachable"):
        cluster.start(2)
    assert cluster.lz.jobs.list() == []


def test_an_unknown_id_or_task_or_wrong_arguments(cluster):
    calls = {
        ("show", "nope"): (1, "No job 'nope'"),
        ("quarantine", "retry", "../x"): (1, "No job '../x'"),
        ("enqueue", "nope"): (2, "There is no job nope"),
        ("enqueue", "words"): (2, "missing a required argument: 'where'"),
    }
    for args, (code, message) in calls.items():
        [line] = cluster.cli(*args, expect=code).stderr.splitlines()
        assert message in line


def test_it_is_also_a_celery_command(shared, monkeypatch):
    for name, value in shared.environment.items():
        monkeypatch.setenv(name, value)
    job_id = subprocess.check_output([*CELERY, "lazaretto", "enqueue", "squares", "3"], text=True)
    job = shared.json("watch", job_id.strip())
    assert job.items() >= {"task": "shop.squares", "units_done": 4, "result": 36}.items()
