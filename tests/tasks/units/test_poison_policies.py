"""One bad row need not stop the others, and a job never looks complete when it is not."""

import json

import pytest
from faults import fault, hold, poison
from inline import Bench
from shop import expected

from lazaretto import Poison, UnitFailed, current_unit
from lazaretto.errors import Refused


def picky(bad, calls):
    def unit(number: int) -> int:
        calls.append(number)
        if number in bad:
            raise ValueError("bad row")
        return number * 10

    return unit


@pytest.mark.parametrize("restless", [False, True])
def test_deferred_units_take_their_own_places_however_they_are_released(lz, restless):
    bad, calls = {2, 3, 5, 7}, []

    def body(job):
        first = job.map("m", picky(bad, calls), (n for n in range(1, 8)), on_poison="defer")
        return [list(job.map("next", int, first).items()), first.skipped]

    bench = Bench(lz, body, restless=restless, max_attempts=2)
    assert bench.run().state == "quarantined"
    assert calls == [1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 7]
    assert [(e.unit, e.status) for e in bench.queue.list()] == [
        (n, "deferred") for n in sorted(bad)
    ]
    with pytest.raises(Refused, match="Pick one with --unit"):
        bench.queue.skip("job")

    bench.queue.supply("job", 77, unit=7)
    assert len(bench.run().quarantine) == 3
    bench.queue.retry("job", unit=2)
    assert len(bench.run().quarantine) == 3
    bad.remove(2)
    bench.queue.patch("job", 30, unit=3)
    bench.queue.skip("job", unit=5)
    bench.queue.retry("job", unit=2)
    outputs = [["1", 10], ["2", 20], ["3", 300], ["4", 40], ["6", 60], ["7", 77]]
    assert bench.result() == [outputs, ["5"]]
    assert [[r["key"], r["output"]] for r in bench.jobs.outputs("job", "m")] == outputs
    assert (calls[11:], bench.queue.list()) == ([2, 2, 2, 30], [])


def test_skipped_units_stay_listed_until_dismissed(lz):
    bad = {2, 4}

    def body(job):
        outputs = job.map("m", picky(bad, []), range(1, 6), on_poison="skip")
        return [len(outputs), list(outputs), outputs.skipped]

    bench = Bench(lz, body)
    assert bench.result() == [3, [10, 30, 50], ["2", "4"]]
    assert [(e.unit, e.status) for e in bench.queue.list()] == [(2, "skipped"), (4, "skipped")]
    with pytest.raises(Refused, match="can only be dismissed"):
        bench.queue.retry("job", unit=2)
    replayed = bench.queue.replay("job", unit=2)
    assert (replayed.passed, "ValueError: bad row" in replayed.detail) == (False, True)
    bad.remove(4)
    assert bench.queue.replay("job", unit=4).output == 40
    for unit in (2, 4):
        bench.queue.dismiss("job", unit=unit)
    report = bench.jobs.show("job")
    assert (report.state, report.skipped, report.stages[0].skipped) == ("succeeded", 2, ["2", "4"])
    assert bench.queue.list() == bench.store.names("parked") == []


@pytest.mark.parametrize("policy", ["skip", "defer"])
@pytest.mark.parametrize("most", [2, "2%"])
def test_past_max_poisoned_the_job_is_parked(lz, policy, most):
    unit = picky({10, 20, 30, 40}, [])
    bench = Bench(
        lz, lambda job: job.map("m", unit, range(1, 101)), on_poison=policy, max_poisoned=most
    )
    entry = bench.parked()
    assert (entry.unit, entry.status, len(bench.queue.list())) == (30, "parked", 3)


def test_a_share_of_an_unknown_total_is_judged_at_the_end(lz):
    def body(job):
        return len(job.map("m", picky({1, 2}, []), iter(range(1, 101))))

    bench = Bench(lz, body, on_poison="skip", max_poisoned="1%")
    assert (bench.run().state, bench.run().units_done) == ("quarantined", 98)
    bench.queue.dismiss("job", unit=1)
    assert bench.result() == 98


def test_raise_is_the_jobs_to_catch_on_every_run(lz):
    calls = []

    def body(job):
        try:
            return list(job.map("m", picky({2}, calls), [1, 2, 3], on_poison="raise"))
        except UnitFailed as error:
            return [str(error), list(job.map("fallback", int, ["1", "3"]))]

    bench = Bench(lz, body, restless=True)
    assert bench.result() == ['Job job, stage "m", unit 2: ValueError: bad row', [1, 3]]
    assert (calls, bench.queue.list()) == ([1, 2, 2, 2], [])


def test_uncaught_it_fails_the_job(lz):
    bench = Bench(lz, lambda job: job.step("s", picky({1}, []), 1), on_poison="raise")
    assert bench.run().state == "failed"
    with pytest.raises(UnitFailed, match="bad row"):
        bench.task()


def test_a_step_can_be_skipped_or_deferred(lz):
    unit = picky({1}, [])
    bench = Bench(
        lz,
        lambda job: [
            job.step("a", unit, 1, on_poison="skip"),
            job.step("b", unit, 1, on_poison="defer"),
        ],
    )
    assert bench.run().state == "quarantined"
    bench.queue.release("supply", bench.queue.select("supply"), value=5)
    assert bench.result() == [None, 5]


@pytest.mark.parametrize("restless", [False, True])
def test_a_failed_batch_is_halved_and_only_the_bad_item_is_poisoned(lz, restless):
    calls, keys = [], set()

    def unit(numbers: list[int]) -> list[str]:
        calls.append(numbers)
        keys.update(zip(numbers, (u.idempotency_key for u in current_unit().batch), strict=True))
        if 5 in numbers:
            raise Poison("bad row")
        return [*map(str, numbers)]

    bench = Bench(lz, lambda job: job.map("m", unit, range(1, 11), batch_size=3), restless=restless)
    entry = bench.parked()
    assert (entry.unit, entry.input, entry.attempts) == (5, 5, 1)
    bench.queue.patch("job", 50)
    assert bench.result() == [*"1234", "50", *"6789", "10"]
    # A resume makes whole batches again.
    halves = [[5, 6, 7], [5, 6]] * restless
    assert calls == [[1, 2, 3], [4, 5, 6], [4, 5], [4], *halves, [5], [50], [6, 7, 8], [9, 10]]
    assert len(keys) == 11 == len({key for _, key in keys})


def test_a_batch_gives_one_output_an_item_or_none(lz):
    def body(job):
        assert list(job.map("none", lambda items: None, [1, 2, 3], batch_size=2)) == [None] * 3
        job.map("short", lambda items: [n for n in items if n != 2], [1, 2, 3], batch_size=3)

    entry = Bench(lz, body).parked()
    assert (entry.stage, entry.unit, "For 1 it returned 0" in entry.detail) == ("short", 2, True)


@pytest.mark.parametrize(
    ("after", "difference", "started"),
    [
        ("xabcd", "the last of them is now item 3", "cd"),
        ("bcd", "the last of them is now item 1", "cd"),
        ("Abcd", "one before the last of them is different", "cd"),
        ("aBcd", "the last of them is different now, or gone", "cd"),
        ("a", "the source now has only 1", ""),
    ],
)
def test_a_changed_list_says_what_differs_and_can_be_accepted(lz, after, difference, started):
    items, seen = list("abcd"), []

    def unit(item):
        if item == "c" and items == list("abcd"):
            raise Poison
        seen.append((item, current_unit().idempotency_key))

    bench = Bench(lz, lambda job: job.map("m", unit, items), restless=True)
    bench.parked()
    items[:] = after
    bench.queue.retry("job")
    entry = bench.parked()
    assert (entry.cause, difference in entry.detail) == ("source_changed", True)
    bench.queue.accept("job")
    bench.result()
    assert "".join(item for item, _ in seen) == "ab" + started
    assert len({key for _, key in seen}) == len(seen)


def test_restart_runs_the_stage_again_under_new_keys(lz):
    items, keys = [1, 2, 3], []

    def unit(number):
        keys.append(current_unit().idempotency_key)
        return picky({3}, [])(number)

    bench = Bench(
        lz, lambda job: [job.step("s", len, items), *job.map("m", unit, items)], max_attempts=1
    )
    bench.parked()
    with pytest.raises(Refused, match="not for a source that changed"):
        bench.queue.accept("job")
    items[:] = [4, 5]
    bench.queue.restart("job")
    assert (bench.result(), len(set(keys)), bench.run().units_done) == ([3, 40, 50], 5, 3)


def test_a_deferred_unit_can_be_released_while_its_job_runs(shared):
    job = shared.start(5, {2: fault(poison, times=1), 4: fault(hold)}, on_poison="defer")
    shared.wait_for_unit(4)
    assert "Requested: retry" in shared.cli("quarantine", "retry", job.id).stdout
    so_far = shared.cli("outputs", job.id, "square")
    assert [json.loads(line)["unit"] for line in so_far.stdout.splitlines()] == [1, 3]
    assert "unfinished" in so_far.stderr
    shared.set("go")
    assert (job.get(60), sorted(shared.units())) == (expected(5), [1, 2, 2, 3, 4, 5])
