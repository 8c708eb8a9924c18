"""Units that child jobs skip show on their parent, as those of shards do."""

import pytest
from inline import Bench

from lazaretto import Poison, UnitFailed
from lazaretto.operations.exports.failures import failed_units
from lazaretto.tasks.definition import Definitions


def work(number):
    if number in (2, 5):
        raise Poison("no")
    return number


def family(lz, how, on_poison, then=lambda job: None):
    @lz.job(name="child")
    def child(job, numbers):
        return sum(job.map("work", work, numbers, on_poison=on_poison))

    @lz.job(name="middle")
    def middle(job, numbers):
        return job.delegate("one", child, numbers)

    def body(job):
        if how == "shards":
            job.map("all", work, range(6), shards=2, on_poison=on_poison)
        else:
            job.delegate_map("all", child if how == "children" else middle, [[0, 1, 2], [3, 4, 5]])
        return then(job)

    return Bench(lz, body)


def skips(bench, job_id="job"):
    """The count in the report and in the list, and the inputs that `failures` has as skipped."""
    [row] = (row for row in bench.jobs.list() if row.id == job_id)
    report = bench.jobs.show(job_id)
    assert sum(len(s.skipped) + s.skipped_by_children for s in report.stages) == report.skipped
    assert row.skipped == report.skipped
    units = failed_units(bench.catalog.view(job_id), Definitions())
    return report.skipped, sorted(unit.input for unit in units if unit.status == "skipped")


EVERY_WAY = pytest.mark.parametrize("how", ["shards", "children", "grandchildren"])


@EVERY_WAY
def test_skips_show_after_the_stage_and_after_the_job(lz, how):
    bench = family(lz, how, "skip", lambda job: job.review("sign", None))
    for state in ("waiting", "succeeded"):
        report = bench.run()
        assert (report.state, skips(bench)) == (state, (2, [2, 5]))
        assert [entry.status for entry in report.quarantine] == ["skipped"] * 2
        if state == "waiting":
            bench.reviews.answer("job", True)


@EVERY_WAY
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_what_an_operator_skips_shows_while_others_go_on(lz, how, is_cancelled):
    bench = family(lz, how, "park")
    first, second = bench.run().quarantine
    bench.queue.skip(first.job_id, token=first.token)
    bench.run()
    assert skips(bench)[0] == 1
    if is_cancelled:
        bench.jobs.cancel("job")
    else:
        bench.queue.skip(second.job_id, token=second.token)
    assert bench.run().state == ("cancelled" if is_cancelled else "succeeded")
    count, inputs = skips(bench)
    assert count == len(inputs) == (1 if is_cancelled else 2)


def test_a_child_that_was_taken_before_another_failed_counts_once(lz):
    @lz.job(name="child", on_poison="skip")
    def child(job, number):
        job.map("work", work, [2, number])
        job.step("check", work, number, on_poison="raise") if number == 5 else None

    def body(job):
        try:
            job.delegate_map("all", child, [1, 5])
        except UnitFailed:
            return "caught"

    bench = Bench(lz, body)
    assert bench.result() == "caught"
    assert skips(bench) == (3, [2, 2, 5])


@EVERY_WAY
def test_a_redo_that_copies_the_stage_still_lacks_those_units(lz, how):
    bench = family(lz, how, "skip", lambda job: job.step("last", int))
    bench.result()
    redo = bench.jobs.redo("job", "last")
    assert bench.run(redo).quarantine == []
    assert skips(bench, redo) == (2, [2, 5])
