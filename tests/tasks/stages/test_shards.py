"""Shards share a stage, and give what one worker would."""

from collections import Counter
from itertools import islice

import pytest
from faults import fault, hold, segfault, sigkill
from inline import Bench, mapping
from servers import wait_for
from shop import expected

from lazaretto import Fail, UnitFailed, current_unit, sources


def test_shards_read_earlier_stages_and_keep_the_parents_identity(lz):
    ran = []

    def body(job):
        base = job.step("base", lambda: ran.append("base") or 100)
        found = job.map(
            "s", lambda n: [base + n, job.id, current_unit().idempotency_key], range(4), **options
        )
        return job.step("end", lambda: ran.append("end") or [*found])

    options = {"shards": 2}
    sharded = Bench(lz, body).result()
    assert ran == ["base", "end"]
    options = {}
    assert sharded == Bench(lz, body, name="plain").result()


def test_a_row_that_arrives_between_two_shards_readings_doubles_and_loses_no_other(lz, tmp_path):
    for name in "bcdefg":
        (tmp_path / name).touch()

    def unit(path):
        (tmp_path / "a").touch()
        return path.name

    names = [name for _, name in mapping(lz, unit, sources.files(tmp_path, "*"), shards=2).result()]
    assert sorted(name for name in names if name != "a") == [*"bcdefg"]


def test_shards_that_read_different_lists_park_their_job(lz):
    items = [1, 2, 3, 4]
    runs = []

    def body(job):
        runs.append(1)
        return [*job.map("s", int, items[::-1] if len(runs) == 3 else items, shards=2)]

    bench = Bench(lz, body)
    assert bench.parked().cause == "source_changed"
    bench.queue.restart("job")
    assert bench.result() == items


def test_a_stage_that_a_deploy_adds_before_the_shards_runs_once(lz):
    ran, deployed = [], []

    def body(job):
        if deployed:
            job.step("new", ran.append, "new")
        return [*job.map("s", lambda n: n // len(deployed), [1, 2], shards=2, max_attempts=1)]

    bench = Bench(lz, body)
    bench.run()
    deployed.append(True)
    bench.queue.release("retry", bench.queue.list())
    assert (bench.result(), ran) == ([1, 2], ["new"])


def test_a_shard_ends_or_raises_in_its_parent(lz):
    def stop(n):
        raise Fail("enough")

    def body(job):
        try:
            job.map("a", lambda n: 1 // n, [1, 0], shards=2, on_poison="raise")
        except UnitFailed:
            job.map("b", stop, [1, 2], shards=2)

    report = Bench(lz, body).run()
    assert (report.state, report.why) == ("failed", "enough")


def test_the_rest_of_an_iterator_follows_a_sharded_part_of_it(lz):
    def body(job):
        items = iter(range(8))
        return [*job.map("a", int, islice(items, 4), shards=2), *job.map("b", int, items)]

    assert Bench(lz, body).result() == [*range(8)]


@pytest.mark.parametrize("repeated", "abcdef")
def test_a_repeated_key_is_noticed_whichever_shards_resume(lz, tmp_path, repeated):
    (tmp_path / "in").write_text("\n".join("abcdef" + repeated))
    bench = mapping(lz, str, sources.lines(tmp_path / "in"), restless=True, key=str, shards=2)
    assert bench.parked().unit == 7


def test_shards_have_one_max_poisoned_between_them_and_restart_together(lz):
    mended = []
    bench = mapping(
        lz,
        lambda n: "new" if mended else 1 // (n > 3),
        range(12),
        shards=4,
        on_poison="skip",
        max_poisoned=2,
    )
    assert (bench.run().state, bench.run().skipped) == ("quarantined", 2)
    mended.append(True)
    bench.queue.restart("job", unit=4)
    assert [output for _, output in bench.result()] == ["new"] * 12
    assert bench.queue.list() == []


def test_shards_run_on_one_slot_and_a_poison_unit_holds_up_only_its_own(shared):
    job = shared.start(30, {8: fault(segfault), 12: fault(sigkill, times=1)}, shards=3)
    entry = shared.parked(job)
    assert (entry.job_id, entry.unit, entry.attempts) == (job.id, 8, 3)
    held = set(range(8, 31, 3))
    assert shared.json("show", job.id)["progress"]["done"] == 30 - len(held)
    assert [e["job_id"] for e in shared.json("quarantine", "list")] == [job.id]
    assert [each.id for each in shared.lz.jobs.list()] == [job.id]
    so_far = [row["unit"] for row in shared.lz.jobs.outputs(job.id, "square")]
    assert so_far == sorted(set(range(1, 31)) - held)
    wait_for(lambda: job.state == "QUARANTINED")
    shared.cli("quarantine", "supply", job.id, "--unit", 8, "--output", 64)
    assert job.get(60) == expected(30)
    assert shared.starts(job) == Counter([*range(1, 31), 8, 8, 12])

    doomed = shared.start(30, {1: fault(hold)}, shards=2)
    shared.wait_for_unit(1, doomed)
    shared.lz.jobs.cancel(doomed.id)
    wait_for(lambda: not [*shared.dispatcher.catalog.ids("live")])
    assert (doomed.state, shared.units(doomed)) == ("REVOKED", [1])

    [square, _] = shared.json("costs", "squares")["stages"]
    assert (square["units"], square["failures"], square["crashes"]) == (30, 4, 4)
