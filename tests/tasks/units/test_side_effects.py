"""A unit that is not idempotent runs a second time only when a person asks."""

import pytest
from faults import fault, hold, segfault
from inline import Bench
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
