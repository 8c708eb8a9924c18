"""A job is paused when it has spent its `max_cost_usd`."""

import pytest
from agent_jobs import family
from inline import AUTO, Bench

from lazaretto import Cost


@pytest.mark.parametrize("options", [{}, AUTO | {"checkpoint_after": Cost(usd=99)}])
def test_a_job_pauses_each_time_that_its_budget_is_spent(lz, options):
    bench = Bench(
        lz,
        lambda job: sum(job.map("m", int, range(10), cost=Cost(usd=0.25))),
        max_cost_usd=1,
        **options,
    )
    for done in (4, 8):
        report = bench.run()
        assert (report.state, report.units_done, "max_cost_usd" in report.why) == (
            "paused",
            done,
            True,
        )
        bench.jobs.resume("job")
    assert (bench.result(), bench.run().usd) == (45, 2.5)


def test_a_budget_counts_failed_calls_and_is_shared_out_to_children(lz):
    options = {"cost": Cost(usd=1), "verify": bool, "max_attempts": 9}
    report = Bench(lz, lambda job: job.step("s", int, **options), max_cost_usd=2).run()
    assert (report.state, report.usd) == ("paused", 2)

    child = family(lz, [])
    bench = Bench(
        lz, lambda job: len(job.delegate_map("d", child, [1, 1])), name="p", max_cost_usd=1.5
    )
    assert bench.run().state == "paused"
    bench.jobs.resume("job")
    assert (bench.result(), bench.run().usd) == (2, 2)
