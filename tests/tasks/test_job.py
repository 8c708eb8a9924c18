"""What a job's author sees, with jobs run in this process."""

from decimal import Decimal
from pathlib import Path

import pytest
from celery import Celery
from inline import as_job, flaky
from pydantic import BaseModel, Field

from lazaretto import Fail, Lazaretto, LazarettoError, Poison, UnitFailed, current_unit


class Aliased(BaseModel):
    some_name: float | None = Field(alias="someName")


def test_outputs_are_sized_re_iterable_and_feed_the_next_stage(lz):
    stumble = flaky(1)

    @lz.job
    def job(job):
        lengths = job.map("length", len, ["a", "bb", "ccc"], key=str.upper)
        doubled = job.map("double", lambda n: 2 * (stumble(n) if n == 2 else n), lengths)
        return [len(lengths), list(lengths), list(lengths), dict(doubled.items())]

    assert job() == [3, [1, 2, 3], [1, 2, 3], {"A": 2, "BB": 4, "CCC": 6}]


def test_a_retry_gets_its_input_afresh(lz):
    stumble = flaky(2)

    @lz.job
    def job(job):
        return job.step("add", lambda numbers: stumble(sum(numbers)), (n for n in range(5)))

    assert job() == 10


def test_a_job_cannot_swallow_a_suspension_but_its_finally_runs(lz):
    stumble, seen = flaky(2), []

    @lz.job
    def job(job):
        try:
            return job.step("stumble", stumble, "real")
        except Exception:
            seen.append("caught")
        except BaseException:
            return "wrong" if not seen else job.step("other", str, "wrong too")
        finally:
            seen.append("finally")

    assert (job(), seen) == ("real", ["finally"] * 3)


def test_stages_are_matched_by_name_and_may_be_many(lz):
    names, calls, stumble = [f"s:{n}" for n in range(300)], [], flaky(1)

    @lz.job
    def job(job):
        names.reverse()
        found = {name: job.step(name, lambda n: calls.append(n) or n, name) for name in names}
        return job.step("last", stumble, all(name == value for name, value in found.items()))

    assert job() is True
    assert len(calls) == 300


def test_current_unit(lz):
    seen, stumble = [], flaky(1)

    @lz.job
    def job(job):
        job.map("m", lambda item: stumble(seen.append(current_unit())), ["a", "b"], key=str)

    job.apply(task_id="id").get()
    facts = [(u.job_id, u.stage, u.number, u.key, u.attempt) for u in seen]
    assert facts == [("id", "m", 1, "a", 1), ("id", "m", 1, "a", 2), ("id", "m", 2, "b", 1)]
    # Written out, because users keep these in their own databases.
    assert [u.idempotency_key for u in seen[:2]] == ["5e50a575-2b33-5c1b-8b2c-0242a4a153a1"] * 2
    assert seen[2].idempotency_key != seen[0].idempotency_key
    with pytest.raises(LazarettoError, match="only inside"):
        current_unit()


def poison():
    raise Poison("why")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda job: [job.step("a", int) for _ in "12"], 'used twice.*f"approve:{turn}"'),
        (lambda job: job.step("a", lambda: job.step("b", int)), 'inside stage "a".*plain loop'),
        (lambda job: job.map("a", str, {1, 2}), "order differs between processes"),
        (lambda job: job.map("a", str, "folder/"), "once for each character"),
        (lambda job: job.map("a", str, [1, 1], key=str), "earlier unit has the key '1'"),
        (lambda job: job.map("a", str, [1], key=lambda n: None), "key= must return text"),
        (lambda job: job.step("a", int, base=2), r"partial\(fn, base=...\)"),
        (lambda job: job.step("a", int, max_attempts=0), "wrong max_attempts="),
        (lambda job: job.step("a", int, unit_memory="lots"), "wrong unit_memory="),
        (lambda job: job.step("a", 3), "the function itself"),
        (lambda job: job.step(int, 3), "name first"),
        (lambda job: job.step("a", poison), "Poison: why"),
        (lambda job: object(), "returned a object, which cannot be stored"),
    ],
)
def test_misuse_is_an_error_that_shows_the_way(lz, body, message):
    runs = []
    with pytest.raises(UnitFailed, match=message):
        as_job(lz, lambda job: runs.append(1) or body(job))()
    assert runs == [1]


def test_fail_is_not_for_the_job_to_catch(lz):
    def give_up():
        raise Fail("no such account")

    @lz.job
    def job(job):
        try:
            job.step("a", give_up)
        except Exception:
            return "caught"

    with pytest.raises(Fail, match="no such account"):
        job()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autoretry_for": (OSError,)}, "max_attempts=.*transient="),
        ({"retry_backoff": True}, "retry_backoff_seconds"),
        ({"max_atempts": 5}, "Did you mean max_attempts="),
        ({"concurrency": 4}, "give it to a stage"),
        ({"cost": 5}, "wrong cost="),
        ({"bind": True}, "job.id"),
        ({"key": str}, "give it to a stage"),
        ({"on_conflict": "never"}, "wrong on_conflict="),
    ],
)
def test_wrong_job_options_are_refused_at_import(lz, options, message):
    with pytest.raises(LazarettoError, match=message):
        as_job(lz, lambda job: None, **options)


def test_annotated_arguments_arrive_as_their_types(lz):
    @lz.job
    def job(job, where: Path, model: Aliased, loose: str, when=None):
        return repr((where, model, loose, when))

    given = (Path("a"), Aliased(someName=1), 2024, Decimal("1.0"))
    assert job(*given) == repr(given)


def test_task_always_eager_needs_no_store_and_runs_the_canvas():
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.task_always_eager = True

    @Lazaretto(app).job
    def double(job, numbers):
        return job.map("double", lambda n: 2 * n, numbers)

    assert double.delay([1, 2]).get() == [2, 4]
    assert (double.s([1]) | double.s()).delay().get() == [4]
    with pytest.raises(TypeError):
        double.delay()
