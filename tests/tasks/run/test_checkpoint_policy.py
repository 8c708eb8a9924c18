"""Under `checkpoint="auto"`, work is saved when it is worth a write."""

import pytest
from inline import AUTO, Bench, mapping

from lazaretto import Cost, RetryLater, current_unit
from lazaretto.tasks.options import StageOptions
from lazaretto.tasks.run.checkpoints import CheckpointPolicy


def test_cheap_units_and_steps_share_one_checkpoint(lz):
    def body(job):
        numbers = [job.step(f"s{n}", int, n) for n in range(50)]
        return sum(job.map("m", int, numbers * 400))

    bench = Bench(lz, body, **AUTO)
    assert (bench.result(), len(bench.records("checkpoint"))) == (1225 * 400, 1)
    assert next(bench.jobs.outputs("job", "s7"))["output"] == 7


@pytest.mark.parametrize(
    ("options", "spend", "written"),
    [
        ({"cost": Cost(usd=0.002)}, None, 4),
        ({"cost": Cost(usd=0.002)}, 0.005, 10),
        ({"cost": Cost(ms=10**6)}, None, 2),
        ({"checkpoint_after": Cost(ms=10**7, usd=0.1)}, 0.01, 2),
        ({"cost": Cost(human=True)}, None, 20),
        ({"idempotent": False}, None, 20),
    ],
)
@pytest.mark.filterwarnings("ignore:.*does nothing here")
def test_a_checkpoint_is_written_when_unsaved_work_is_worth_it(lz, options, spend, written):
    bench = mapping(
        lz, lambda n: spend and current_unit().spent(usd=spend), range(20), **AUTO | options
    )
    bench.result()
    assert len(bench.records("checkpoint")) == written + 1
    assert bench.run().usd == pytest.approx(20 * (spend or options.get("cost", Cost()).usd or 0))


def test_cheap_steps_are_saved_before_a_unit_that_is_not_cheap_and_before_a_wait(lz):
    ran = []

    def dear():
        ran.append(bench.jobs.show("job").units_done)

    def body(job):
        job.step("a", ran.append, "a")
        job.step("dear", dear, cost=Cost(human=True))
        job.step("b", ran.append, "b")
        if "waited" not in ran:
            ran.append("waited")
            raise RetryLater(after=0)

    bench = Bench(lz, body, **AUTO)
    bench.result()
    assert ran == ["a", 1, "b", "waited"]


def test_a_slow_store_stretches_the_window_and_one_outage_does_not():
    options, policy = StageOptions(checkpoint="auto"), CheckpointPolicy(0.001)
    policy.saved(120)
    assert policy.window(options) == 0.5
    for _ in range(3):
        policy.saved(0.03)
    assert 0.03 / policy.window(options) < 0.02
