"""`job.loop` goes on from its last state."""

import pytest
from agent_jobs import talk
from inline import AUTO, Bench


@pytest.mark.parametrize("options", [{}, AUTO])
@pytest.mark.parametrize("restless", [False, True])
def test_a_loop_goes_on_from_its_last_state(lz, restless, options):
    bench = Bench(
        lz,
        lambda job: job.loop("t", talk, [], until=lambda m: len(m) == 9),
        restless=restless,
        **options,
    )
    expected = []
    assert bench.result() == [talk(expected) for _ in range(9)][-1]
    assert [len(row["output"]) for row in bench.jobs.outputs("job", "t")] == [*range(1, 10)]


@pytest.mark.long
def test_a_growing_conversation_takes_little_room_and_few_reads_to_resume(lz):
    def room(turns):
        def body(job):
            return len(job.loop("t", talk, [], until=lambda m: len(m) == turns, max_turns=turns))

        bench = Bench(lz, body, name=f"job{turns}")
        assert bench.result() == turns
        return bench, sum(len(data) for _, data in bench.store.objects())

    (_, small), (bench, large) = room(127), room(511)
    assert large < 6 * small, "the square would be 16 times"
    store, read = bench.store, []
    get, store.get = store.get, lambda key: read.append(key) or get(key)
    assert len(bench.jobs.show("job").last_output) > 0
    assert sum("/values/" in key for key in read) <= 9


def test_a_loop_that_never_ends_is_parked_and_goes_on_when_allowed_more(lz):
    options = {}
    bench = Bench(lz, lambda job: job.loop("t", lambda n: n + 1, 0, lambda n: n == 120, **options))
    assert "has had its 100 turns" in bench.parked().detail
    options["max_turns"] = 200
    bench.queue.retry("job")
    assert (bench.result(), bench.run().units_done) == (120, 120)


def test_a_rejected_turn_is_evidence_and_is_not_resumed_from(lz):
    outputs = iter([1, -5, -6, -7, 3])

    def body(job):
        return job.loop("t", lambda n: next(outputs), 0, lambda n: n == 3, verify=lambda n: n > 0)

    bench = Bench(lz, body, on_poison="skip")
    entry = bench.parked()
    assert (entry.input, [each.output for each in entry.failures]) == (1, [-5, -6, -7])
    assert (bench.run().current_stage, bench.run().last_output) == ("t", 1)
    bench.queue.supply("job", 2)
    assert bench.result() == 3


@pytest.mark.long
def test_a_state_that_repeats_is_still_quick_to_read(lz):
    turns = []

    def poll(state):
        turns.append(1)
        return state if len(turns) % 2 else talk(state)

    bench = Bench(
        lz, lambda job: len(job.loop("t", poll, [], lambda _: len(turns) > 420, max_turns=500))
    )
    assert (bench.result(), bench.jobs.audit("job").intact) == (210, True)
