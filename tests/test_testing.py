"""`lazaretto.testing`, through the fixture, on sound jobs and on broken ones."""

import uuid
from datetime import date

import pytest
from inline import as_job

from lazaretto import LazarettoError, current_unit


@pytest.mark.parametrize("options", [{}, {"checkpoint": "auto"}, {"concurrency": 2}, {"shards": 2}])
def test_a_sound_job_passes_a_crash_at_every_unit(lz, lazaretto, options):
    @lz.job
    def days(job, count: int) -> list[date]:
        found = job.map("day", date.fromordinal, range(1, count + 1), returns=date, **options)
        return [*found] if job.review("ok", None, timeout=9, default=False) else []

    trial = lazaretto.check_resumes(days, [3], answers={"ok": True})
    assert trial.result == [date(1, 1, n) for n in (1, 2, 3)]


def test_a_crash_runs_just_that_unit_again(lz, lazaretto):
    job = as_job(lz, lambda job: job.step("add", sum, job.map("m", int, [1, 2, 3])))
    trial = lazaretto.run_job(job, crash_at=("m", 2))
    assert (trial.result, trial.units) == (6, [("m", 1), ("m", 2), ("m", 2), ("m", 3), ("add", 1)])
    with pytest.raises(LazarettoError, match="matches no unit"):
        lazaretto.run_job(job, crash_at=9)


def test_a_poison_unit_is_reported(lz, lazaretto):
    trial = lazaretto.run_job(as_job(lz, lambda job: job.map("m", lambda n: 1 // n, [1, 0])))
    assert (trial.state, trial.quarantine[0].unit, "ZeroDivision" in trial.why) == (
        "quarantined",
        2,
        True,
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda job, seen: seen.append(1), "has no units"),
        (lambda job, seen: seen.append(1) or [job.step("s", int), len(seen)], "the result is"),
        (lambda job, seen: len(job.map("m", seen.append, [1])), "the effects are"),
        (lambda job, seen: job.step(f"s{uuid.uuid4()}", int), "same stages"),
    ],
)
def test_a_job_that_resumes_wrongly_is_caught(lz, lazaretto, body, message):
    seen = []
    job = as_job(lz, lambda job: body(job, seen))
    with pytest.raises(AssertionError, match=message):
        lazaretto.check_resumes(job, reset=seen.clear, effects=lambda: seen)


def test_effects_that_go_by_the_idempotency_key_pass(lz, lazaretto):
    paid = {}
    job = as_job(
        lz,
        lambda job: len(
            job.map("m", lambda n: paid.update({current_unit().idempotency_key: n}), [1, 2])
        ),
    )
    assert lazaretto.check_resumes(job, reset=paid.clear, effects=lambda: paid).result == 2


def test_a_skipped_unit_and_the_time_of_creation_do_not_fail_the_check(lz, lazaretto):
    job = as_job(
        lz, lambda job: [job.created_at, *job.map("m", lambda n: 1 // n, [0, 1], on_poison="skip")]
    )
    assert lazaretto.check_resumes(job).result[1:] == [1]


def test_one_text_is_not_taken_for_a_list_of_arguments(lz, lazaretto):
    @lz.job
    def echo(job, *words):
        return words

    with pytest.raises(LazarettoError, match=r"Pass \['runs.txt'\]"):
        lazaretto.run_job(echo, "runs.txt")
