"""Shared checkpoints, concurrency and shards keep every promise under real kills."""

from collections import Counter

from servers import wait_for
from shop import expected

AUTO = {"checkpoint": "auto", "checkpoint_after": 60_000}


def runs(cluster, job):
    return Counter(cluster.units(job))


def test_a_crash_among_unsaved_units_names_the_guilty_one_for_one_more_crash(cluster):
    cluster.start_worker()
    jobs = {
        "auto": cluster.start(500, {"300": "segfault"}, **AUTO),
        "threads": cluster.start(40, {"20": "segfault"}, pace=0.01, concurrency=8),
        "async": cluster.start(40, {"20": "segfault"}, pace=0.01, concurrency=8, awaited=True),
    }
    for kind, job in jobs.items():
        bad, units = (300, 500) if kind == "auto" else (20, 40)
        entry = cluster.parked(job)
        assert (entry.unit, entry.cause, entry.input, entry.attempts) == (bad, "signal", bad, 3)
        assert "in segfault" in entry.failures[0].stack
        counted = runs(cluster, job)
        assert (counted.pop(bad), max(counted.values()) <= 2) == (4, True)
        cluster.lz.quarantine.skip(job.id)
        assert job.get(60) == expected(units, without=[bad])
    assert len(cluster.records(jobs["auto"], "checkpoint")) < 8

    steps = cluster.shop.steps.delay(50, {"30": "segfault"})
    assert (cluster.parked(steps).stage, runs(cluster, steps)[30]) == ("step:30", 4)
    assert cluster.lz.jobs.show(steps.id).units_done == 29
    assert len(cluster.records(steps, "checkpoint")) == 1

    hung = cluster.start(9, {"5": "hold"}, concurrency=4, unit_timeout=0.5, max_attempts=1)
    assert (cluster.parked(hung).unit, cluster.parked(hung).cause) == (5, "timeout")


def test_what_was_done_past_a_slow_unit_survives_the_worker(cluster):
    worker = cluster.start_worker()
    job = cluster.start(300, {"3": "hold"}, concurrency=4)
    wait_for(lambda: cluster.lz.jobs.show(job.id).units_done == 299)
    worker.kill()
    cluster.set("go")
    cluster.start_worker()
    assert job.get(60) == expected(300)
    assert runs(cluster, job) == Counter([*range(1, 301), 3])


def test_a_unit_that_takes_the_worker_down_is_found_among_unsaved_ones(cluster):
    job = cluster.start(60, {"40": "kill-worker"}, max_attempts=1, **AUTO)
    for _ in range(2):
        cluster.start_worker().process.wait(60)
    cluster.start_worker()
    entry = cluster.parked(job)
    assert (entry.unit, entry.cause, runs(cluster, job)[40]) == (40, "worker_lost", 2)


def test_shards_run_on_one_slot_and_a_poison_unit_holds_up_only_its_own(cluster):
    cluster.start_worker()
    job = cluster.start(30, {"8": "segfault", "12": "sigkill*1"}, shards=3)
    entry = cluster.parked(job)
    assert (entry.job_id, entry.unit, entry.attempts) == (job.id, 8, 3)
    held = set(range(8, 31, 3))
    assert cluster.json("show", job.id)["progress"]["done"] == 30 - len(held)
    assert [e["job_id"] for e in cluster.json("quarantine", "list")] == [job.id]
    assert [each.id for each in cluster.lz.jobs.list()] == [job.id]
    so_far = [row["unit"] for row in cluster.lz.jobs.outputs(job.id, "square")]
    assert so_far == sorted(set(range(1, 31)) - held)
    wait_for(lambda: job.state == "QUARANTINED")
    cluster.cli("quarantine", "supply", job.id, "--unit", 8, "--output", 64)
    assert job.get(60) == expected(30)
    assert runs(cluster, job) == Counter([*range(1, 31), 8, 8, 12])

    doomed = cluster.start(30, {"1": "hold"}, shards=2)
    cluster.wait_for_unit(1, doomed)
    cluster.lz.jobs.cancel(doomed.id)
    wait_for(lambda: not [*cluster.lz._wiring.dispatcher.catalog.ids("live")])
    assert (doomed.state, cluster.units(doomed)) == ("REVOKED", [1])

    [square, _] = cluster.json("costs", "squares")["stages"]
    assert (square["units"], square["failures"], square["crashes"]) == (30, 4, 4)


def test_a_long_log_is_packed_with_one_write_a_unit_and_resumes_from_its_segments(cluster, proxy):
    cluster.start_worker()
    job = cluster.start(600, {"258": "sigkill*1"})
    assert job.get(120) == expected(600)
    assert runs(cluster, job) == Counter([*range(1, 601), 258])
    cluster.delivered(job)
    store, home = cluster.lz._client.catalog.store, f"logs/{job.id}"
    wait_for(lambda: len(store.names(f"{home}/records")) < 120)
    assert len(store.names(f"{home}/segments")) == 2
    writes = sum(method == "PUT" and "/records/" in path for method, path in proxy.requests)
    assert [record["seq"] for record in cluster.records(job)] == [*range(1, writes + 1)]
    assert writes < 610
