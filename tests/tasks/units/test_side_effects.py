"""A unit that is not idempotent runs a second time only when a person asks."""

import pytest
from faults import fault, hold, segfault
from inline import Bench, mapping
from servers import wait_for
from shop import expected

from lazaretto import RetryLater


@pytest.mark.parametrize("error", [ValueError, ConnectionError, RetryLater])
def test_a_unit_that_is_not_idempotent_runs_again_only_when_asked(lz, error):
    calls = []

    def pay():
        calls.append(bench.kinds()[-1])
        if len(calls) == 1:
            raise error

    bench = Bench(lz, lambda job: job.step("pay", pay, idempotent=False), transient=ConnectionError)
    if error is not RetryLater:
        assert (bench.parked().attempts, calls) == (1, ["intent"])
        bench.queue.retry("job")
    assert (bench.result(), calls) == (None, ["intent"] * 2)


def test_a_crash_in_a_unit_that_must_not_run_twice_parks_it_at_once(shared):
    job = shared.start(3, {2: fault(segfault, times=1)}, idempotent=False, on_poison="skip")
    entry = shared.parked(job)
    assert (entry.cause, entry.unit, entry.failures[0].signal) == ("outcome_unknown", 2, "SIGSEGV")
    shared.lz.quarantine.retry(job.id)
    assert (job.get(60), shared.units()) == (expected(3), [1, 2, 2, 3])

    parent = shared.shop.delegating.delay("shop.squares", [], {3: fault(hold)})
    wait_for(lambda: shared.units().count(3) == 2)
    shared.lz.jobs.cancel(parent.id)
    wait_for(lambda: [each.state for each in shared.lz.jobs.list()[1:]] == ["cancelled"] * 2)


def test_units_at_once_each_have_an_intent_before_they_start_and_run_once(lz):
    had_intent = []

    def pay(n):
        had_intent.append(n in [each["place"]["unit"] for each in bench.records("intent")])
        return 1 // (n != 5) * n

    bench = mapping(lz, pay, range(1, 21), idempotent=False, concurrency=4, on_poison="skip")
    assert [output for _, output in bench.result()] == [n for n in range(1, 21) if n != 5]
    assert had_intent == [True] * 20
    assert [(each.unit, each.cause) for each in bench.queue.list()] == [(5, "exception")]


@pytest.mark.parametrize("whole_worker", [False, True])
def test_a_kill_parks_every_unit_that_was_under_way_and_no_other(cluster, whole_worker):
    worker = cluster.start_worker()
    job = cluster.start(8, dict.fromkeys((2, 4, 5), fault(hold)), idempotent=False, concurrency=3)
    for number in (2, 4, 5):
        cluster.wait_for_unit(number)
    if whole_worker:
        worker.kill()
        cluster.start_worker()
    else:
        cluster.kill_process_of_unit(job)
    cluster.wait_for_state(job, "quarantined")
    quarantine = cluster.lz.quarantine
    wait_for(lambda: len(quarantine.list()) == 3)
    assert {(each.unit, each.cause) for each in quarantine.list()} == {
        (number, "outcome_unknown") for number in (2, 4, 5)
    }
    cluster.set("go")
    quarantine.supply(job.id, 4, unit=2)
    quarantine.retry(job.id, unit=4)
    quarantine.supply(job.id, 25, unit=5)
    assert job.get(60) == expected(8)
    assert sorted(cluster.units()) == [1, 2, 3, 4, 4, 5, 6, 7, 8]
