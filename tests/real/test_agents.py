"""Children, reviews and side effects on one worker slot, through kills and a Redis wipe."""

import re
from collections import Counter
from pathlib import Path

import psycopg
from servers import wait_for
from shop import expected


def test_an_agent_workflow_on_postgresql(cluster, postgres):
    cluster.given["store"] = postgres.url.replace("+psycopg", "")
    worker = cluster.start_worker()
    plans = {"2": "segfault", "pay": "hold"}
    job = cluster.shop.delegating.delay("shop.squares", [1, 2], plans)

    [entry] = wait_for(lambda: cluster.lz.jobs.show(job.id).quarantine)
    assert (cluster.state(job), entry.unit, entry.job_id != job.id) == ("waiting", 2, True)
    cluster.lz.quarantine.supply(job.id, 4)
    [review] = wait_for(cluster.lz.reviews.list)
    assert review.payload == {"results": [expected(1), expected(2), expected(3)]}

    cluster.redis.client.flushall()
    assert [each["stage"] for each in cluster.json("review", "list")] == ["sign"]
    cluster.lz.reviews.answer(job.id, True)
    wait_for(lambda: cluster.traced("pay"))
    worker.kill()
    cluster.start_worker()
    assert (cluster.parked(job).cause, cluster.parked(job).stage) == ("outcome_unknown", "pay")
    cluster.lz.quarantine.supply(job.id, "checked by hand")
    assert job.get(60) == [review.payload["results"], True, "nobody", "checked by hand"]
    assert (len(cluster.traced("pay")), Counter(cluster.units())) == (1, {1: 3, 2: 4, 3: 1})
    assert all(record["by"] and record["version"] for record in cluster.records(job))

    cluster.set("go")
    fork = cluster.json("fork", job.id, "--stage", "sign", "--output", "false")["id"]
    assert cluster.shop.app.AsyncResult(fork).get(60)[1:] == [False, "nobody", "paid"]
    relations = [chain.relation for chain in cluster.lz.jobs.audit(job.id).chains]
    assert relations == ["self", "child", "child", "child", "fork"]

    manual = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
    [query] = re.findall(r"```sql\n(.*?)```", manual, re.S)
    with psycopg.connect(cluster.given["store"]) as db:
        found = db.execute(query.replace("JOB_ID", fork)).fetchall()
    assert [row[-3:] for row in found if row[1] == "pay"] == [(1, "1", "paid")]


def test_a_crash_in_a_unit_that_must_not_run_twice_parks_it_at_once(cluster):
    cluster.start_worker()
    job = cluster.start(3, {"2": "segfault*1"}, idempotent=False, on_poison="skip")
    entry = cluster.parked(job)
    assert (entry.cause, entry.unit, entry.failures[0].signal) == ("outcome_unknown", 2, "SIGSEGV")
    cluster.lz.quarantine.retry(job.id)
    assert (job.get(60), cluster.units()) == (expected(3), [1, 2, 2, 3])

    parent = cluster.shop.delegating.delay("shop.squares", [], {"3": "hold"})
    wait_for(lambda: cluster.units().count(3) == 2)
    cluster.lz.jobs.cancel(parent.id)
    wait_for(lambda: [each.state for each in cluster.lz.jobs.list()[1:]] == ["cancelled"] * 2)
