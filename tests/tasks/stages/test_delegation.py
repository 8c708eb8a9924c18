"""A child job is started once, and its parent learns how it has ended."""

import re
from collections import Counter

import psycopg
import pytest
from agent_jobs import family
from cluster import ROOT
from faults import fault, hold, segfault
from inline import Bench
from servers import wait_for
from shop import expected

from lazaretto import Cost, UnitFailed


@pytest.mark.parametrize(
    ("options", "checkpoints"),
    [
        ({"steps": 2}, None),
        ({"steps": 5, "uses_tools": True}, 1),
        ({"steps": 6, "uses_tools": True}, 2),
        ({"steps": 3}, 2),
        ({}, 2),
    ],
)
def test_delegation_is_routed_by_risk(lz, options, checkpoints):
    child = family(lz, ran := [], checkpoint_after=Cost(ms=10**7, usd=9))

    def body(job):
        found = [
            job.delegate("one", child, 1, **options),
            *job.delegate_map("many", child, [2, 1], **options),
        ]
        return [each.approved for each in found]

    bench = Bench(lz, body, restless=checkpoints is None)
    assert (bench.result(), ran, bench.run().usd) == ([True, False, True], [1, 2, 1], 3)
    children = [each.id for each in bench.jobs.list() if each.id != "job"]
    assert [bench.kinds(each).count("checkpoint") for each in children] == [checkpoints] * (
        3 if checkpoints else 0
    )
    assert sum(each.kind == "decision" for each in bench.jobs.audit("job").trace) == 3


@pytest.mark.parametrize("options", [{}, {"steps": 1}])
def test_a_failed_child_raises_in_its_parent_on_every_resume(lz, options):
    child = family(lz, ran := [])

    def body(job):
        try:
            job.delegate_map("many", child, [1, -1], **options)
        except UnitFailed as error:
            return [*job.map("later", str, [error, error])]

    assert "failed: negative" in Bench(lz, body, restless=True).result()[1]
    assert ran == [1, -1]


def test_a_parked_child_shows_on_its_parent_and_is_cancelled_with_it(lz):
    child = family(lz, [])
    bench = Bench(lz, lambda job: job.delegate_map("many", child, [1, 0]))
    report = bench.run()
    [entry] = report.quarantine
    assert (report.state, report.stuck, report.progress.done) == ("waiting", True, 1)
    assert bench.jobs.show(entry.job_id).parent == "job"
    bench.jobs.cancel("job")
    assert (bench.run().state, bench.jobs.show(entry.job_id).state) == ("cancelled", "cancelled")


def test_a_child_with_side_effects_is_not_run_inline(lz):
    @lz.job
    def child(job):
        job.step("pay", pytest.fail, idempotent=False)

    assert (
        "uses_tools=True"
        in Bench(lz, lambda job: job.delegate("d", child, steps=1)).parked().detail
    )


@pytest.mark.parametrize("options", [{}, {"steps": 1}])
def test_a_delegation_that_is_not_idempotent_has_its_child_keep_to_that(lz, options):
    child = family(lz, ran := [])
    report = Bench(lz, lambda job: job.delegate("d", child, 0, idempotent=False, **options)).run()
    assert (report.stuck, ran) == (True, [0])


@pytest.mark.long
def test_an_agent_workflow_on_postgresql(cluster, postgres):
    cluster.given["store"] = postgres.url.replace("+psycopg", "")
    worker = cluster.start_worker()
    faults = {2: fault(segfault), "pay": fault(hold)}
    job = cluster.shop.delegating.delay("shop.squares", [1, 2], faults)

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

    manual = (ROOT / "docs/reference/stores.md").read_text()
    [query] = re.findall(r"```sql\n(.*?)```", manual, re.S)
    with psycopg.connect(cluster.given["store"]) as db:
        found = db.execute(query.replace("JOB_ID", fork)).fetchall()
    assert [row[-3:] for row in found if row[1] == "pay"] == [(1, "1", "paid")]
