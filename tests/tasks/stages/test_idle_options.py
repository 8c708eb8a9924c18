"""No option is ignored in silence."""

import pytest
from inline import Bench, flaky, poisoned

from lazaretto import Cost, LazarettoError, sources


@pytest.mark.parametrize(
    ("stage", "options", "idle"),
    [
        ("delegate_map", {"on_poison": "skip"}, "on_poison"),
        ("delegate_map", {"unit_timeout": 9}, "unit_timeout"),
        ("delegate_map", {}, None),
        ("map", {"max_poisoned": 3}, "max_poisoned"),
        ("map", {"max_poisoned": 3, "on_poison": "skip"}, None),
        ("map", {"checkpoint_after": Cost(ms=5)}, "checkpoint_after"),
        ("map", {"checkpoint_after": Cost(ms=5), "checkpoint": "auto"}, None),
        ("map", {"checkpoint_after": Cost(human=True), "checkpoint": "auto"}, "checkpoint_after"),
        ("map", {"reuse_by": str}, "reuse_by"),
        ("map", {"checkpoint": "auto", "idempotent": False}, None),
    ],
)
def test_an_option_that_would_do_nothing_in_its_stage_is_refused(lz, stage, options, idle):
    @lz.job
    def child(job, number):
        return number

    fn = child if stage == "delegate_map" else int
    bench = Bench(lz, lambda job: getattr(job, stage)("s", fn, [1], **options))
    if idle:
        assert (f"{idle}=" in bench.parked().detail, bench.run().units_done) == (True, 0)
    else:
        assert bench.result() == [1]


@pytest.mark.parametrize("options", [{"on_conflict": "skip"}, {"max_retries": 0}])
def test_so_is_one_of_a_job(lz, options):
    with pytest.raises(LazarettoError, match=f"{next(iter(options))}="):
        Bench(lz, print, **options)


@pytest.mark.parametrize("options", [{"decimal": ","}, {"date_format": "%d.%m.%Y"}])
def test_so_is_one_for_a_model_that_is_not_given(options):
    with pytest.raises(LazarettoError, match="need model="):
        sources.csv("in.csv", **options)


def test_a_child_with_limits_of_its_own_is_never_inline(lz):
    @lz.job(unit_timeout=5)
    def limited(job):
        return job.step("a", int)

    @lz.job
    def hidden(job):
        return job.step("a", int, unit_timeout=5)

    bench = Bench(lz, lambda job: [job.delegate(c.name, c, steps=1) for c in (limited, hidden)])
    assert "unit_timeout=" in bench.parked().detail
    assert len(bench.jobs.show("job").stages[0].children) == 1


def test_the_skip_of_a_job_does_not_make_none_of_a_steps_real_value(lz):
    def total() -> int:
        poisoned()

    def body(job):
        return [job.step("optional", poisoned), job.step("total", total), job.step("c", flaky(0))]

    assert Bench(lz, body, on_poison="skip").run().quarantine[0].stage == "total"
