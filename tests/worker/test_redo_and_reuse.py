"""`redo` and `reuse=` on real workers, with real kills."""

import signal
from collections import Counter

import pytest
from faults import fault, hold, poison, sigkill
from servers import wait_for

ROWS = [*range(1, 21)]
RESULT = [n * 100 for n in ROWS]


def calls(cluster, job, stage="enrich"):
    return [each["n"] for each in cluster.traced("call", job) if each["stage"] == stage]


def test_a_redo_from_the_command_line(shared):
    job = shared.shop.enrichment.delay(ROWS, {4: fault(poison), 9: fault(poison)})
    shared.delivered(job)
    shared.set("fixed")
    told = shared.cli("redo", job.id, "--dry-run").stdout
    assert "runs 2 units, which cost $1.0000 last time" in told
    assert 'Later stage "publish" (18 units last time) runs only its new' in told
    assert shared.json("redo", job.id, "--dry-run")["later_stages"] == ["publish"]
    assert "Add --stage" not in shared.cli("redo", job.id, "--key", "4", "--dry-run").output
    assert len(shared.lz.jobs.list()) == 1

    [new] = shared.json("redo", job.id).values()
    redo = shared.shop.app.AsyncResult(new)
    assert redo.get(60) == RESULT
    assert (calls(shared, redo), calls(shared, redo, "publish")) == ([4, 9], [40, 90])
    assert shared.lz.quarantine.list() == []
    assert f"Redone by {new}" in " ".join(shared.cli("show", job.id).stdout.split())
    assert f"Redo of      {job.id}" in shared.cli("show", new).stdout
    assert "reused 18 outputs, which saved $9.0000" in shared.cli("costs", "enrichment").stdout


@pytest.mark.parametrize("options", [{}, {"shards": 2}, {"concurrency": 3}], ids=str)
def test_a_redo_is_killed_in_each_stage_and_goes_on_under_the_same_keys(shared, options):
    once = fault(sigkill, times=1)
    job = shared.shop.enrichment.delay(ROWS, {9: once}, {90: once}, **options)
    assert job.get(60) == RESULT
    (shared.folder / "trace").write_text("")
    for counter in shared.folder.glob("count-*"):
        counter.unlink()
    redo = shared.shop.app.AsyncResult(shared.lz.jobs.redo(job.id, keys=["4", "9", "15"]))
    assert redo.get(60) == RESULT
    ran = shared.traced("call", redo)
    assert Counter(each["n"] for each in ran) >= Counter([4, 9, 9, 15, 40, 90, 90, 150])
    assert len({(each["n"], each["key"]) for each in ran}) == 6


def test_the_work_of_a_job_that_died_with_its_worker_is_reused(cluster):
    worker = cluster.start_worker("-Q", "last-night")
    options = {"reuse": "v1"}
    first = cluster.shop.enrichment.apply_async(
        (ROWS, {12: fault(hold)}), options, queue="last-night"
    )
    wait_for(lambda: 12 in calls(cluster, first))
    worker.signal(signal.SIGKILL)
    cluster.start_worker()
    second = cluster.shop.enrichment.delay(ROWS[::-1], {15: fault(sigkill, times=1)}, **options)
    assert second.get(60) == RESULT[::-1]
    assert calls(cluster, second) == [20, 19, 18, 17, 16, 15, 15, 14, 13, 12]


@pytest.mark.long
def test_two_jobs_share_a_name_at_once_and_gc_clears_it(cluster):
    cluster.start_worker(slots=2)
    enrich = cluster.shop.enrichment.delay
    both = [enrich(rows, {10: fault(hold)}, reuse="v1") for rows in (ROWS[:15], ROWS[:4:-1])]
    wait_for(lambda: all(10 in calls(cluster, job) for job in both))
    cluster.set("go")
    assert [job.get(60) for job in both] == [RESULT[:15], RESULT[:4:-1]]
    for job in both:
        cluster.delivered(job)
    assert len(cluster.json("gc", "--older-than", "0s")["deleted"]) == 2
    # A pack of each job, and the records of the function's code and of its bound data.
    assert cluster.json("gc", "--reuse", "v1", "--dry-run")["objects"] == 4
    third = enrich(ROWS, reuse="v1")
    assert (third.get(60), calls(cluster, third)) == (RESULT, [])
    assert "Cleared" in cluster.cli("gc", "--reuse", "v1").stdout
    fourth = enrich(ROWS, reuse="v1")
    assert (fourth.get(60), calls(cluster, fourth)) == (RESULT, ROWS)


def test_a_budget_that_is_given_to_resume_is_shared_by_shards(shared):
    job = shared.shop.on_a_budget.delay(ROWS, shards=2)
    shared.wait_for_state(job, "paused")
    assert len(calls(shared, job)) == 2
    shared.cli("resume", job.id, "--budget", 3)
    wait_for(lambda: len(calls(shared, job)) >= 8 and shared.state(job) == "paused")
    assert len(calls(shared, job)) == 8
    shared.cli("resume", job.id, "--budget", 100)
    assert job.get(60) == RESULT


def test_a_resume_reaches_a_shard_that_is_still_on_its_way_to_the_pause(shared):
    job = shared.shop.enrichment.delay(ROWS, {3: fault(hold), 4: fault(hold)}, shards=2)
    wait_for(lambda: {3, 4} & {*calls(shared, job)})
    shared.cli("pause", job.id)
    shared.cli("resume", job.id)
    shared.set("go")
    assert job.get(60) == RESULT
