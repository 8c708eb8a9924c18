"""What `show` says of a job while it runs, against what its units have traced."""

import pytest
from faults import fault, poison
from servers import wait_for

from lazaretto.operations.reports.job import JobView


def report(cluster, job, condition):
    return wait_for(lambda: condition(found := cluster.lz.jobs.show(job.id)) and found)


def counts(job):
    return job.progress.stage, job.progress.done, job.progress.total


def test_stages_have_their_own_time_and_cost_and_a_long_step_is_the_current_one(shared):
    job = shared.shop.pipeline.delay(150, slow=7)
    shown = report(shared, job, lambda j: j.running and j.current_stage == "publish")
    assert counts(shown) == ("publish", 0, 1)
    assert (shown.units_per_second, shown.seconds_left) == (None, None)
    wait_for(lambda: shared.json("jobs")[0]["progress"]["stage"] == "publish")
    without_redis = shared.lz._client.without_redis().jobs.show(job.id)
    assert (counts(without_redis), without_redis.units_done) == ((None, 0, None), 300)

    shared.set("publish")
    job.get(60)
    shown = shared.lz.jobs.show(job.id)
    assert [(s.name, s.done, s.usd) for s in shown.stages] == [
        ("fetch", 150, 1.5),
        ("embed", 150, 3.0),
        ("publish", 1, 0),
    ]
    starts = [each["at"] for each in shared.traced("unit")]
    whole = (shown.updated_at - shown.created_at).total_seconds()
    assert starts[-1] - starts[0] <= shown.stages[1].seconds
    assert sum(stage.seconds for stage in shown.stages) <= whole
    view = JobView(shared.lz._client, job.id)
    assert dict(view.activity.slowest("embed", 150))["unit 7 (doc-7)"] >= 1.5
    text = shared.cli("show", job.id).output
    for part in ("$3.0000", "Slowest", "Throughput", "3,002 characters; for all: lazaretto -A"):
        assert part in text


@pytest.mark.parametrize("concurrency", [1, 3])
def test_the_running_units_the_rate_and_the_time_left(shared, concurrency):
    job = shared.shop.pipeline.delay(60, pace=0.05, held_from=31, concurrency=concurrency)
    held = [*range(31, 31 + concurrency)]
    # The count of a stage with no checkpoint comes from Redis, which is read after the log.
    report(shared, job, lambda j: [s.done for s in j.stages] == [60, 30])
    shown = report(shared, job, lambda j: [r.unit for r in j.running] == held)
    assert counts(shown) == ("embed", 30, 60)
    assert shown.seconds_left == pytest.approx(30 / shown.units_per_second, abs=0.06, rel=0.01)
    assert 0 < shown.units_per_second < 1.5 * concurrency / 0.05
    # A stage that stands still does not keep its rate.
    report(shared, job, lambda j: j.units_per_second < 0.9 * shown.units_per_second)
    assert (shown.ends_at - shown.updated_at).total_seconds() > shown.seconds_left - 0.1
    text = shared.cli("show", job.id).output
    assert "unit 31" in text and "Stage ends" in text
    assert shared.json("show", job.id)["seconds_left"] > shown.seconds_left


def test_it_says_why_a_job_waits_and_until_when(shared):
    job = shared.shop.pipeline.delay(60, limit="2/s")
    held = report(shared, job, lambda j: "limit" in j.why)
    assert held.why == f'the limit "{job.id}" allows 2/s'
    behind = shared.start(1)  # the worker has one slot
    assert shared.lz.jobs.show(behind.id).why == "It waits for a free worker."
    assert f"limits set {job.id} --rate RATE" == held.limit_command
    shared.cli(*held.limit_command.replace("RATE", "3/s").split())
    assert report(shared, job, lambda j: j.why.endswith("allows 3/s")).limit_command
    shared.lz.jobs.cancel(job.id)
    asking = shared.shop.delegating.delay("shop.squares", [])
    shown = report(shared, asking, lambda j: "review" in j.why)
    assert counts(shown) == ("sign", 0, None)
    assert [len(stage.children) for stage in shown.stages] == [0, 1]


@pytest.mark.long
def test_a_job_that_frees_its_worker_for_a_slow_limit_has_that_limits_rate(shared):
    job = shared.shop.pipeline.delay(100, limit="8/min")
    shown = report(shared, job, lambda j: j.state == "waiting" and j.progress.done >= 4)
    shared.lz.jobs.cancel(job.id)
    assert shown.limit_command == f"limits set {job.id} --rate RATE"
    starts = [each["at"] for each in shared.traced("unit")][: shown.progress.done]
    traced = (len(starts) - 1) / (starts[-1] - starts[0])
    assert shown.units_per_second == pytest.approx(traced, rel=0.5)
    assert shown.seconds_left > 96 / traced / 2


def test_a_parent_whose_children_wait_for_a_person_has_no_time_left(shared):
    job = shared.shop.mixed_family.delay()
    why = "waits for 3 of console_jobs.needy; 1 is in quarantine, 1 is under review"
    shown = report(shared, job, lambda j: j.why.endswith(why) and j.progress.done == 1)
    assert (shown.units_per_second, shown.seconds_left) == (None, None)
    shared.lz.jobs.cancel(job.id)


def test_a_job_whose_shards_have_freed_their_workers_names_their_limit(shared):
    job = shared.start(8, shards=2, limit={"name": "slow one", "rate": "1/h"})
    shown = report(shared, job, lambda j: j.state == "waiting" and "limit" in j.why)
    assert shown.why.endswith('the limit "slow one" allows 1/h')
    assert "limits set 'slow one' --rate RATE" in shared.cli("show", job.id).output
    shared.lz.jobs.cancel(job.id)


def test_a_unit_that_is_skipped_in_a_child_stays_on_its_parent(shared):
    def listed():
        return [
            (row["state"], row["skipped"]) for row in shared.json("jobs") if row["id"] == job.id
        ]

    job = shared.shop.delegating.delay("shop.squares", [], {2: fault(poison)})
    report(shared, job, lambda j: j.stuck)
    shared.lz.quarantine.skip(job.id)
    report(shared, job, lambda j: "review" in j.why)
    wait_for(lambda: listed() == [("waiting", 1)])
    shared.lz.reviews.answer(job.id, True)
    job.get(60)
    wait_for(lambda: listed() == [("succeeded", 1)])
    assert "children skipped 1 of their units" in shared.cli("show", job.id).output


def test_deferred_units_are_not_counted_as_done(shared):
    job = shared.start(5, {2: fault(poison), 4: fault(poison)}, on_poison="defer")
    assert counts(report(shared, job, lambda j: j.state == "quarantined")) == ("square", 3, 5)


def test_a_job_with_no_worker_says_so(cluster):
    job = cluster.start(1)
    assert cluster.lz.jobs.show(job.id).why == "No worker is running."


def ends_once_resumed(jobs, job_id):
    if (state := jobs.show(job_id).state) == "paused":
        jobs.resume(job_id)
    return state == "succeeded"


def test_shards_and_children_count_in_every_state(cluster):
    cluster.start_worker(slots=2)
    job = cluster.shop.sharded.delay()
    # On the way there, `running` may name another shard's last unit, or a start that is slow.
    shown = report(
        cluster, job, lambda j: (j.progress.done, [r.unit for r in j.running]) == (60, [3])
    )
    assert (shown.state, counts(shown)) == ("running", ("work", 60, 90))
    assert shown.usd == pytest.approx(0.6)
    wait_for(lambda: [row["id"] for row in cluster.json("jobs", "--state=running")] == [job.id])
    finished = shown.stages[0].children[0]
    wait_for(lambda: counts(cluster.lz.jobs.show(finished)) == ("work", 30, 30))
    last = JobView(cluster.lz._client, job.id).children(2, 1)[0].summary
    assert (last.state, counts(last)) == ("running", ("work", 0, 30))
    cluster.lz.jobs.pause(job.id)
    assert counts(report(cluster, job, lambda j: j.state == "paused")) == ("work", 60, 90)
    [row] = cluster.json("jobs", "--state=paused")
    assert row["progress"]["done"] == 60

    parent = cluster.shop.family.delay(6)
    cluster.wait_for_state(parent, "waiting")
    cluster.lz.jobs.pause(parent.id)
    cluster.set("go")
    for child in cluster.lz.jobs.show(parent.id).stages[0].children:
        wait_for(lambda child=child: ends_once_resumed(cluster.lz.jobs, child))
    shown = report(cluster, parent, lambda j: j.progress.done == 6)
    assert (shown.state, counts(shown)) == ("paused", ("members", 6, 6))
    for each in (job, parent):
        cluster.lz.jobs.resume(each.id)
    assert (job.get(60), parent.get(60)) == (sum(range(91)), sum(range(7)))
    assert cluster.lz.jobs.show(job.id).stages[0].usd == pytest.approx(0.9)
    children = JobView(cluster.lz._client, parent.id).children(0, 50)
    assert [cluster.lz.jobs.show(child.id).result for child in children] == [*range(1, 7)]
    assert all(child.id in cluster.cli("show", parent.id).output for child in children)
