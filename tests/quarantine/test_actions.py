"""An action applies to what the operator saw."""

import pytest
from inline import Bench, poisoned

from lazaretto.errors import Refused


@pytest.mark.parametrize("verb", ["retry", "skip", "restart", "supply", "patch"])
@pytest.mark.parametrize("first", ["skip", "retry"])
def test_a_token_is_refused_once_its_entry_has_been_released(lz, first, verb):
    bench = Bench(lz, lambda job: [job.step(name, poisoned, 1) for name in ("enrich", "pay")])
    seen = bench.parked()
    getattr(bench.queue, first)("job", token=seen.token)
    now = bench.parked()
    value = [2] if verb in ("supply", "patch") else []
    with pytest.raises(Refused, match=first):
        getattr(bench.queue, verb)("job", *value, token=seen.token)
    assert bench.queue.release("skip", [seen])[0].refused
    assert bench.queue.show("job") == now
    bench.queue.skip("job")
    assert bench.queue.list() == []


def test_entries_at_one_unit_of_two_stages_are_told_apart_by_stage(lz):
    def body(job):
        for name in "ab":
            job.map(name, poisoned, [name], on_poison="skip")

    bench = Bench(lz, body)
    bench.run()
    with pytest.raises(Refused, match="--stage"):
        bench.queue.show("job", unit=1)
    assert [bench.queue.show("job", unit=1, stage=name).input for name in "ab"] == ["a", "b"]
    bench.queue.dismiss("job", stage="b")
    assert [entry.stage for entry in bench.queue.list()] == ["a"]


def test_retry_takes_all_entries_of_a_job(lz):
    bad = {2, 4, 5}

    def unit(number):
        return poisoned() if number in bad else number

    bench = Bench(lz, lambda job: job.map("m", unit, range(1, 7), on_poison="defer"))
    bench.run()
    bad.clear()
    released = bench.queue.retry("job")
    assert sorted(each.unit for each in (released, *released.others)) == [2, 4, 5]
    assert bench.result() == [*range(1, 7)]
