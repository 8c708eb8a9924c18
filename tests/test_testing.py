"""`lazaretto.testing`, through the fixture, on sound jobs and on broken ones."""

import uuid
from datetime import date
from itertools import chain

import crashing_jobs
import pytest
from inline import as_job
from servers import wait_for

from lazaretto import LazarettoError, current_unit, testing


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


AUTO = {"checkpoint": "auto"}
ONE_ATTEMPT = {"max_attempts": 1}
ONCE = {"idempotent": False}
AFTER_SECOND_STEP = ('stage "map", unit 2, step "second"', "after a step", 1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("map", {}),
        ("map", {"batch_size": 3}),
        ("map", AUTO),
        ("map", AUTO | {"batch_size": 3}),
        ("map", ONCE),
        ("map", ONCE | {"on_poison": "defer"}),
        ("map", ONE_ATTEMPT),
        ("map", ONE_ATTEMPT | {"batch_size": 3}),
        *(("map", ONE_ATTEMPT | {"on_poison": each}) for each in ("skip", "defer", "raise")),
        ("map", {"shards": 2}),
        ("overlapping", {"concurrency": 2}),
        ("overlapping", ONCE | {"concurrency": 2}),
        ("steps", {}),
        ("steps", AUTO),
        ("inner steps", {}),
        ("inner step, once", {}),
        ("inner step, one attempt", {}),
        ("saves", {}),
        ("children", {"batch_size": 3}),
    ],
    ids=str,
)
def test_a_simulated_crash_leads_to_the_calls_that_a_real_kill_does(
    shared, monkeypatch, shape, options
):
    monkeypatch.setenv("SHOP_FOLDER", str(shared.folder))
    monkeypatch.setattr(crashing_jobs, "current_app", shared.shop.app)
    task = shared.shop.crashing
    job = task.delay("worker", shape, options)
    crash_at = ("step:2", 1) if shape == "steps" else ("map", 2)
    if shape.startswith("inner"):
        crash_at = AFTER_SECOND_STEP
    trial = testing._run(task, ["helper", shape, options], {}, testing._Crasher(crash_at), {})
    wait_for(lambda: shared.state(job) in ("succeeded", "failed", "quarantined"))
    real = shared.lz.jobs.show(job.id)

    def calls(where):
        assert (shared.folder / f"flag-crashed-{where}").exists()
        found = [each["call"] for each in shared.traced("call") if each["where"] == where]
        # Only a unit's own calls have an order, where units run side by side.
        is_parallel = "shards" in options or "concurrency" in options
        return sorted(found, key=lambda call: call[2]) if is_parallel else found

    def entries(report):
        return [(e.place, e.cause, e.attempts, e.status) for e in report.quarantine]

    assert calls("helper") == calls("worker")
    assert (trial.state, trial.result, entries(trial)) == (real.state, real.result, entries(real))


def test_a_batch_that_goes_by_its_first_row_is_caught_crediting_rows_twice(lz, lazaretto):
    credited = {}

    def credit(rows):
        credited.setdefault(rows[0], rows)

    job = as_job(lz, lambda job: len(job.map("credit", credit, [1, 2, 3], batch_size=3)))
    with pytest.raises(AssertionError, match=r"effects are \[1, 2, 3, 3\], not \[1, 2, 3\]"):
        lazaretto.check_resumes(
            job, reset=credited.clear, effects=lambda: sorted(chain(*credited.values()))
        )


@pytest.mark.parametrize("on_poison", ["park", "defer", "skip", "raise"])
@pytest.mark.parametrize("where", [{}, {"shards": 2}, "child"], ids=str)
def test_a_crash_may_use_the_last_attempt(lz, lazaretto, on_poison, where):
    seen = []

    @lz.job
    def work(job):
        options = {"max_attempts": 1, "on_poison": on_poison} | ({} if where == "child" else where)
        return len(job.map("m", seen.append, [1, 2], **options))

    job = as_job(lz, lambda job: job.delegate("child", work)) if where == "child" else work
    assert lazaretto.check_resumes(job).result == 2
    if on_poison in ("park", "defer"):  # The unit is retried, so a repeated effect is still found.
        with pytest.raises(AssertionError, match="the effects are"):
            lazaretto.check_resumes(job, reset=seen.clear, effects=lambda: seen)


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
