"""A redo gives the result of a clean run, whatever the job. The oracle is a plain loop."""

from functools import partial

import pytest
from celery import Celery
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from inline import AUTO, Bench, poisoned

from lazaretto import Fail, Lazaretto, current_unit

OPTIONS = [{}, {}, AUTO, {"concurrency": 3}, {"batch_size": 3}, {"shards": 2}]
# How a stage gets its items from an earlier one, and what its function closes over.
FEEDS = ["fresh", "direct", "direct", "direct", "list", "filtered", "generator"]
EXTRAS = [None, None, None, "total", "total by a step", "count", "skipped", "inside", "loop"]

stage = st.fixed_dictionaries(
    {
        "feed": st.sampled_from(FEEDS),
        "upstream": st.integers(0, 9),
        "extra": st.sampled_from(EXTRAS),
        "of": st.integers(0, 9),
        "size": st.integers(0, 12),
        "modulus": st.sampled_from([3, 1000]),
        "options": st.sampled_from(OPTIONS),
        # Units are broken by their inputs, so that the same ones are in a clean run.
        "poison": st.sets(st.integers(0, 6), max_size=2),
    }
)


class PlainJob:
    """Runs the same code with lists, and no log."""

    class Outputs(list):
        skipped = ()

    def map(self, name, fn, items, batch_size=None, **options):
        return self.Outputs(fn([*items]) if batch_size else map(fn, items))

    def step(self, name, fn, *args):
        return fn(*args)

    def loop(self, name, fn, state, until):
        while not until(state):
            state = fn(state)
        return state


def program(job, stages, fault):
    """`fault(stage, item, output)` is what a unit returns."""
    done = []
    for number, spec in enumerate(stages):
        items = _items(spec, done)
        extra = _extra(job, number, spec["extra"], done[spec["of"] % len(done)]) if done else int
        unit = partial(_unit, number, spec["modulus"], extra, fault)
        fn = partial(_batch, unit) if "batch_size" in spec["options"] else unit
        options = spec["options"] | {"on_poison": "skip", "max_poisoned": 100}
        done.append(job.map(f"map:{number}", fn, items, **options))
    return [[*outputs] for outputs in done]


def _unit(number, modulus, extra, fault, item):
    return fault(number, item, (item * 7 + number + extra()) % modulus)


def _batch(unit, items):
    return [*map(unit, items)]


def _items(spec, done):
    if not done or spec["feed"] == "fresh":
        return range(spec["size"])
    outputs = done[spec["upstream"] % len(done)]
    feeds = {
        "direct": lambda: outputs,
        "list": lambda: [*outputs],
        "filtered": lambda: [n for n in outputs if n % 2],
        "generator": lambda: (n + 1 for n in outputs),
    }
    return feeds[spec["feed"]]()


def _extra(job, number, kind, outputs):
    if kind == "inside":
        return lambda: sum(outputs)
    values = {
        None: lambda: 0,
        "total": lambda: sum(outputs),
        "total by a step": lambda: job.step(f"sum:{number}", sum, outputs),
        "count": lambda: len(outputs),
        "skipped": lambda: len(outputs.skipped),
        "loop": lambda: job.loop(f"loop:{number}", lambda n: n + 5, len(outputs), lambda n: n > 12),
    }
    return partial(int, values[kind]())


class Faults:
    def __init__(self, stages, mode, chosen):
        self.stages = stages
        self.mode = mode
        self.chosen = chosen % len(stages)
        self.wrong = set()

    def __call__(self, number, item, output):
        is_broken = self.mode and item % 7 in self.stages[number]["poison"]
        if is_broken and self.mode == "skipped":
            poisoned()
        if is_broken and number == self.chosen and self.mode == "failed":
            raise Fail
        if is_broken and number == self.chosen:
            self.wrong |= {unit.key for unit in current_unit().batch}
            return output + 1
        return output


def check(stages, mode, chosen, restless):
    faults = Faults(stages, mode, chosen)
    lz = Lazaretto(Celery("here", set_as_current=False))
    bench = Bench(lz, lambda job: program(job, stages, faults), restless=restless)
    first = bench.run()
    faults.mode = None
    name = f"map:{faults.chosen}"
    choice = {}
    if mode == "by key" and faults.wrong:
        choice = {"stage": name, "keys": sorted(faults.wrong)}
    elif first.state == "succeeded" and not first.skipped:
        choice = {"stage": name}
    redo = bench.run(bench.jobs.redo("job", **choice))
    expected = program(PlainJob(), stages, faults)
    assert (redo.result, redo.quarantine, bench.queue.list()) == (expected, [], [])
    assert (
        bench.run(bench.jobs.redo(redo.id, f"map:{(chosen + 1) % len(stages)}")).result == expected
    )


def random_jobs(count):
    modes = st.sampled_from(["skipped", "skipped", "by key", "by stage", "failed"])
    draws = given(st.lists(stage, min_size=1, max_size=5), modes, st.integers(0, 9), st.booleans())
    limits = settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=[*HealthCheck],
    )
    return limits(draws(check))


def test_a_redo_gives_the_result_of_a_clean_run():
    random_jobs(50)()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_so_does_that_of_many_more_jobs():
    random_jobs(400)()
