"""The doctor's reading of logs."""

import time
from contextlib import suppress
from functools import partial
from itertools import count

import pytest
from inline import Bench

from lazaretto import UnitFailed
from lazaretto.operations.upkeep import doctor as symptoms


def once(error, tries):
    if not next(tries):
        raise error


def load(_):
    time.sleep(1.1)


def signs(bench):
    bench.run()
    found = symptoms.check_logs(bench.catalog, bench.client.channel, 10)
    return {
        each.check for each in found if each.level != "ok" and each.advice and each.jobs == ["job"]
    }


@pytest.fixture
def tries():
    return count()


def test_a_job_that_has_resumed_well_shows_none(lz, tries):
    assert (
        signs(Bench(lz, lambda job: [job.step("a", int), job.step("b", once, OSError, tries)]))
        == set()
    )


def test_checkpoints_that_nothing_has_resumed_from(lz):
    bench = Bench(lz, lambda job: job.step("a", int))
    assert signs(bench) == {"never_resumed"}
    bench.store.create(symptoms.drill_key(bench.task.name), b"")
    assert signs(bench) == set()


def test_work_outside_any_stage(lz, tries):
    assert signs(Bench(lz, lambda job: once(SystemExit, tries))) == {"resumes_from_zero"}


def test_stage_names_that_change(lz, tries):
    names = count()
    bench = Bench(
        lz,
        lambda job: len(
            job.map(f"m{next(names)}", lambda n: n and once(MemoryError, tries), [0, 1])
        ),
    )
    assert signs(bench) == {"resumes_from_zero", "never_resumed"}


def test_slow_code_before_the_stages(lz, tries):
    def body(job):
        time.sleep(1.1)
        job.map("m", lambda n: n and once(MemoryError, tries), [0, 1])

    assert signs(Bench(lz, body)) == {"costly_resumes"}


def test_repeated_crashes(lz):
    assert signs(Bench(lz, lambda job: job.step("a", exit))) == {"repeated_crashes"}


def test_a_slow_set_up_and_a_raised_first_step_are_no_signs(lz, tries):
    def body(job):
        with suppress(UnitFailed):
            job.step("a", lambda: 1 // 0, on_poison="raise", max_attempts=1)
        job.map(
            "m", lambda n, _: n and once(MemoryError, tries), [0, 1], setup=partial(load, object())
        )

    assert signs(Bench(lz, body)) == set()
