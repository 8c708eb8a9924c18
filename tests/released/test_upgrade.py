"""Workers of an earlier release stop, and this one finishes the jobs that they have left."""

import json
import os
import signal
import subprocess
import sys
from decimal import Decimal
from functools import partial

import pytest
import upgraded_shop
from cluster import RELEASES
from faults import fault, hold, segfault, value_error
from servers import wait_for

TOTALS = ["1.10", "2.20", "3.30", "4.40", "5.50", "6.60"]
SEND = """
import json, os, sys, lazaretto, shop_app
assert lazaretto.__file__.startswith(os.getcwd())
tasks = shop_app.app.tasks
for name, kwargs in json.loads(sys.argv[1]).items():
    options = {"task_id": name, "queue": sys.argv[2], "link": tasks["upgraded_shop.report"].s()}
    tasks["upgraded_shop.add_up"].apply_async(kwargs=kwargs, **options)
"""


def send_by(release, cluster, queue="celery", **calls):
    command = [sys.executable, "-c", SEND, json.dumps(calls), queue]
    environment = os.environ | cluster.environment
    subprocess.run(command, cwd=cluster.code_of(release), env=environment, check=True)
    return [cluster.shop.app.AsyncResult(name) for name in calls]


@pytest.mark.long
@pytest.mark.parametrize("store", ["s3", "postgres", "folder"])
@pytest.mark.parametrize("release", RELEASES)
def test_half_done_jobs_are_finished_after_an_upgrade(cluster, request, release, store):
    send = partial(send_by, release, cluster)
    cluster.module = upgraded_shop
    if store == "postgres":
        cluster.use_postgres(request.getfixturevalue("postgres"))
    if store == "folder":
        cluster.given["store"] = (cluster.folder / "store").as_uri()
    (cluster.folder / "orders.csv").write_text("total\n" + "\n".join(TOTALS))

    old = cluster.start_release(release).ready()
    *parked, reviewed = send(
        raised={"planned": fault(value_error)},
        crashed={"planned": fault(segfault)},
        sharded={"planned": fault(value_error), "on_poison": "defer", "shards": 2},
        reviewed={"review": True},
    )
    for job in parked:
        cluster.wait_for_state(job, "quarantined")
    cluster.wait_for_state(reviewed, "waiting")

    [handed_over] = send(handed_over={"planned": fault(hold)})
    cluster.wait_for_unit(4, handed_over)
    old.process.send_signal(signal.SIGTERM)
    wait_for(lambda: "Warm shutdown" in old.output)
    cluster.set("go")
    old.process.wait(60)

    old = cluster.start_release(release, "-Q", "last")
    [killed] = send("last", killed={"planned": fault(hold, until="new")})
    cluster.wait_for_unit(4, killed)
    old.kill()
    [queued] = send_by(release, cluster, queued={})

    jobs = [*parked, reviewed, handed_over, killed, queued]
    # The keys that the old workers have left in Redis are the ones that we use.
    assert cluster.redis.client.exists(cluster.dispatcher.cache.key("leases"))
    assert not any(job.ready() for job in jobs if job is not handed_over)
    before = {job.id: cluster.units(job) for job in jobs}
    cluster.set("fixed")
    cluster.start_worker("-Q", "celery,last", slots=2)
    cluster.cli("quarantine", "retry", "--all", "--yes")
    cluster.cli("review", "answer", reviewed.id, "--value", "true")

    total = str(sum(map(Decimal, TOTALS)))
    assert [job.get(60) for job in jobs] == [total] * len(jobs)
    after = {job.id: cluster.units(job)[len(before[job.id]) :] for job in jobs}
    assert after.pop("handed_over") == [n for n in (5, 6) if n not in before["handed_over"]]
    assert after == {
        "raised": [4, 5, 6],
        "crashed": [4, 5, 6],
        "sharded": [4],
        "reviewed": [],
        "killed": [4, 5, 6],
        "queued": [1, 2, 3, 4, 5, 6],
    }
    wait_for(lambda: len(cluster.callbacks()) >= len(jobs))
    assert cluster.callbacks() == [total] * len(jobs)
    assert all(cluster.lz.jobs.audit(job.id).intact for job in jobs)

    def listed():
        return {job["id"] for job in cluster.json("jobs", "--state=succeeded")}

    wait_for(lambda: listed() == {job.id for job in jobs})


@pytest.mark.long
@pytest.mark.parametrize("shards", [1, 2])
def test_a_stage_that_was_begun_on_a_guessed_encoding_ends_as_it_began(cluster, shards):
    cluster.module = upgraded_shop
    rows = [f"{total},Ann" for total in TOTALS[:-1]]
    text = "\n".join(["total,name", *rows, f"{TOTALS[-1]},Muñoz"])
    (cluster.folder / "orders.csv").write_bytes(text.encode("cp1252"))
    old = cluster.start_release("0.2").ready()
    [job] = send_by("0.2", cluster, begun={"planned": fault(value_error), "shards": shards})
    cluster.wait_for_state(job, "quarantined")
    old.kill()

    cluster.set("fixed")
    cluster.start_worker()
    cluster.cli("quarantine", "retry", job.id)
    assert job.get(60) == str(sum(map(Decimal, TOTALS)))
    assert 'encoding="cp1252"' in cluster.parked(cluster.shop.add_up.delay()).detail
