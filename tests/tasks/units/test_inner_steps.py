"""Saves and inner steps, in the test's own process."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from inline import AUTO, Bench, Interrupting, as_job, flaky, mapping, poisoned, throw
from pydantic import BaseModel

from lazaretto import Cost, RetryLater, current_unit, testing
from lazaretto.errors import UsageError
from lazaretto.model.parts import MOST_FORGIVEN

WAYS = pytest.mark.parametrize("options", [{}, AUTO, {"concurrency": 4}], ids=str)


class Weights(BaseModel):
    layers: tuple[float, ...]


def one_unit(lz, fn, **options):
    return Bench(lz, lambda job: job.step("s", fn, **options))


@WAYS
def test_each_step_has_its_own_attempts_and_key_and_is_paid_for_once(lz, options):
    calls = []

    def call(name, item):
        calls.append((name, item, current_unit().attempt, current_unit().idempotency_key))
        return f"{name}{item}" if current_unit().attempt == 3 else throw(ValueError("not yet"))

    def unit(item):
        return [current_unit().step(name, call, name, item) for name in "abc"]

    bench = mapping(lz, unit, range(3), **options)
    assert [out for _, out in bench.result()] == [[f"{n}{i}" for n in "abc"] for i in range(3)]
    expected = [(n, i, attempt) for n in "abc" for i in range(3) for attempt in (1, 2, 3)]
    assert sorted(call[:3] for call in calls) == expected
    assert set(Counter(call[3] for call in calls).values()) == {3}
    assert bench.log().state.inside == {}


@pytest.mark.parametrize("options", [{}, {"concurrency": 3}], ids=str)
def test_steps_that_a_failed_gather_leaves_running_are_finished_and_kept(lz, options):
    calls = []
    fails = {item: flaky(1) for item in range(3)}

    async def call(name, item):
        calls.append((name, item))
        await asyncio.sleep(0.02 * name)
        return fails[item](name) if name == 0 else name

    async def unit(item):
        step = current_unit().astep
        return await asyncio.gather(*(step(f"n{n}", call, n, item) for n in range(3)))

    assert [out for _, out in mapping(lz, unit, range(3), **options).result()] == [[0, 1, 2]] * 3
    assert Counter(calls) == {(n, item): 1 + (n == 0) for n in range(3) for item in range(3)}


def test_steps_on_the_units_own_threads(lz):
    calls = []
    fails = flaky(1)

    def unit():
        me = current_unit()
        with ThreadPoolExecutor(8) as threads:
            found = threads.map(lambda n: me.step(f"n{n}", lambda: calls.append(n) or n), range(50))
        return fails([*found])

    assert one_unit(lz, unit).result() == [*range(50)]
    assert sorted(calls) == [*range(50)]


def test_triage_names_the_innermost_step_and_a_retry_goes_on_there(lz):
    calls = []
    fails = flaky(2)

    def outer():
        current_unit().step("fetch", calls.append, "fetch")
        return current_unit().step("a > b", fails, "parsed", max_attempts=2)

    bench = one_unit(lz, lambda: current_unit().step("read", outer))
    entry = bench.parked()
    assert (entry.step, entry.attempts) == ("read > a >> b", 2)
    assert 'unit 1, step "read > a >> b" failed 2 times' in entry.diagnosis
    assert bench.queue.replay("job").passed
    bench.queue.retry("job")
    assert (bench.result(), calls) == ("parsed", ["fetch"])


def test_progress_elsewhere_does_not_take_back_a_steps_attempts(lz):
    def unit():
        me = current_unit()
        me.save((me.saved or 0) + 1)
        me.step("bad", throw, ValueError())

    bench = one_unit(lz, unit)
    assert bench.parked().attempts == len(bench.records("failure")) == 3


@pytest.mark.parametrize(("changes", "failures"), [(True, MOST_FORGIVEN + 3), (False, 3)])
def test_only_a_changed_save_is_progress_and_only_so_often(lz, changes, failures):
    def unit():
        current_unit().save((current_unit().saved or 0) + changes)
        raise ValueError

    bench = one_unit(lz, unit)
    bench.parked()
    assert len(bench.records("failure")) == failures


@pytest.mark.parametrize(
    "state",
    [0, [], {1: (2, date(2024, 5, 1))}, Weights(layers=(0.5,)), b"\xff" * 10**5, float("inf")],
    ids=lambda state: type(state).__name__,
)
def test_a_save_comes_back_as_it_was(lz, state):
    seen = []

    def unit():
        seen.append(current_unit().saved)
        current_unit().save(state)
        return current_unit().attempt > 1 or throw(ValueError())

    one_unit(lz, unit).result()
    assert repr(seen) == repr([None, state])


def test_progress_is_in_the_log_as_of_the_last_save(lz):
    seen = []

    def unit():
        current_unit().progress(3, 4)
        current_unit().save(3)
        seen.append(bench.client_without_code.jobs.show("job").progress)

    bench = one_unit(lz, unit)
    assert bench.run().progress.model_dump() == {
        "units_done": 1,
        "stage": "s",
        "done": 1,
        "total": 1,
    }
    assert (seen[0].stage, seen[0].unit_done, seen[0].unit_total) == ("s", 3, 4)


def test_a_step_has_saves_of_its_own(lz):
    seen = []

    def inner():
        seen.append(current_unit().saved)
        current_unit().save("inner")
        return len(seen) > 2 or throw(ValueError())

    def unit():
        seen.append(current_unit().saved)
        current_unit().save("outer")
        return current_unit().step("inner", inner)

    one_unit(lz, unit).result()
    assert seen == [None, None, "outer", "inner"]


@pytest.mark.parametrize(("verb", "runs"), [("retry", 1), ("patch", 2), ("restart", 2)])
def test_patch_and_restart_drop_what_a_unit_has_stored(lz, verb, runs):
    calls = []

    def unit(item):
        me = current_unit()
        me.step("first", calls.append, me.saved)
        me.save("saved")
        return item if mended else poisoned()

    mended = False
    bench = mapping(lz, unit, [1])
    bench.parked()
    mended = True
    getattr(bench.queue, verb)("job", *[5] * (verb == "patch"))
    bench.result()
    assert calls == [None] * runs


def test_a_failed_verify_drops_it_too_unless_an_effect_would_be_repeated(lz):
    answers = iter(range(9))

    def unit(idempotent):
        return current_unit().step("ask", next, answers, idempotent=idempotent)

    bench = Bench(lz, lambda job: job.step("s", unit, once is None, verify=lambda n: n % 3 == 2))
    once = None
    assert bench.result() == 2
    once = True
    bench.catalog.create(bench.log().created().model_copy(update={"id": "once"}), "test")
    [entry] = bench.run("once").quarantine
    assert (entry.cause, entry.attempts, next(answers)) == ("rejected", 1, 4)


def test_a_deferred_unit_keeps_its_steps(lz):
    calls = []
    fails = flaky(3)

    def unit(item):
        current_unit().step("first", calls.append, item)
        return fails(item) if item == 1 else item

    bench = mapping(lz, unit, range(20), on_poison="defer", **AUTO)
    bench.parked()
    bench.queue.retry("job")
    assert [out for _, out in bench.result()] == calls == [*range(20)]


def test_another_item_at_the_same_place_gets_nothing_of_the_last_one(lz):
    items = ["old"]

    def unit(item):
        return current_unit().step("read", str, item) if item == "new" else first(item)

    def first(item):
        current_unit().step("read", str, item)
        poisoned()

    bench = Bench(lz, lambda job: [*job.map("s", unit, items)])
    bench.parked()
    items[0] = "new"
    bench.queue.retry("job")
    assert bench.result() == ["new"]


class TestAStepThatIsNotIdempotent:
    def test_is_poisoned_by_an_exception_and_supply_gives_its_output(self, lz):
        calls = []

        def charge() -> int:
            calls.append(1)
            raise ConnectionError

        def unit():
            return {"paid": current_unit().step("charge", charge, idempotent=False)}

        bench = one_unit(lz, unit, transient=ConnectionError)
        assert (bench.parked().step, calls) == ("charge", [1])
        bench.queue.supply("job", "no number")
        assert "The supplied output is refused" in bench.parked().detail
        bench.queue.supply("job", 7)
        assert (bench.result(), calls) == ({"paid": 7}, [1])

    def test_runs_again_after_retry_later(self, lz):
        waits = [RetryLater(after=1)]

        def charge():
            return throw(waits.pop()) if waits else "paid"

        bench = one_unit(lz, lambda: current_unit().step("charge", charge, idempotent=False))
        assert bench.result() == "paid"

    @pytest.mark.parametrize("error", [ValueError(), RetryLater(after=1)], ids=repr)
    def test_is_not_run_again_when_a_task_group_has_cancelled_it(self, lz, error):
        calls = []

        async def unit():
            started = asyncio.Event()

            async def charge():
                calls.append(1)
                started.set()
                await asyncio.sleep(60)

            async with asyncio.TaskGroup() as group:
                group.create_task(current_unit().astep("charge", charge, idempotent=False))
                await started.wait()
                raise error

        entry = one_unit(lz, unit, on_poison="skip").parked()
        assert (entry.cause, entry.step, calls) == ("outcome_unknown", "charge", [1])


def test_a_unit_that_swallows_its_hand_over_gives_no_result(lz):
    class Stopping(Interrupting):
        def unit_wrote(self, seq):
            self.has_saved = True

    async def part():
        current_unit().save(1)
        return "whole"

    async def unit():
        return await asyncio.gather(current_unit().astep("part", part), return_exceptions=True)

    bench = one_unit(lz, unit)
    bench._hooks = Stopping
    assert bench.result() == ["whole"]
    assert (len(bench.records("released")), bench.records("failure")) == (1, [])


def test_what_steps_spend_counts_at_once_and_a_budget_stops_the_unit_between_them(lz):
    calls = []

    def ask(n):
        calls.append(n)
        current_unit().spent(usd=1)

    def unit():
        return len([current_unit().step(f"ask:{n}", ask, n) for n in range(10)])

    bench = Bench(lz, lambda job: job.step("s", unit, cost=Cost(usd=50)), max_cost_usd=3)
    assert (bench.run().state, len(calls)) == ("paused", 3)
    bench.jobs.resume("job", budget=5)
    report = bench.run()
    assert (report.state, report.usd) == ("paused", 8)
    assert "the $5 that it was allowed" in report.why
    bench.jobs.resume("job", budget=100)
    assert (bench.result(), calls, bench.run().usd) == (10, [*range(10)], 10)


@pytest.mark.parametrize(
    ("unit", "options", "message"),
    [
        (lambda _: [current_unit().step("a", int) for _ in "12"], {}, '"a" is used twice'),
        (lambda _: current_unit().step("a", 5), {}, "needs the function itself"),
        (lambda _: current_unit().step("a", int, base=2), {}, "functools.partial"),
        (lambda _: current_unit().step("a", threading.Lock), {}, 'step "a" returned a'),
        (lambda _: current_unit().save(threading.Lock()), {}, "cannot be stored"),
        (lambda _: current_unit().progress(-1, 5), {}, "not negative"),
        (lambda _: current_unit().save(1), {"batch_size": 2}, "Use concurrency="),
    ],
)
def test_wrong_use_parks_at_once(lz, unit, options, message):
    entry = mapping(lz, unit, [1], **options).parked()
    assert (entry.attempts, message in entry.detail) == (1, True), entry.detail


def test_a_unit_cannot_save_once_it_has_ended(lz):
    kept = []
    one_unit(lz, lambda: kept.append(current_unit())).result()
    with pytest.raises(UsageError, match="only while it runs"):
        kept[0].save(1)


class TestCheckResumes:
    def test_finds_a_step_whose_effect_is_repeated(self, lz):
        mails = []

        def unit(keyed):
            def mail():
                key = current_unit().idempotency_key
                mails.extend([key] * (not keyed or key not in mails))

            current_unit().step("mail", mail)

        checks = {"reset": mails.clear, "effects": lambda: mails}
        job = as_job(lz, lambda job: job.step("s", unit, keyed))
        keyed = True
        testing.check_resumes(job, **checks)
        keyed = False
        with pytest.raises(AssertionError, match='step "mail", after a step'):
            testing.check_resumes(job, **checks)

    def test_finds_a_save_that_comes_before_its_work(self, lz):
        written = set()

        def unit():
            for n in range(current_unit().saved or 0, 3):
                current_unit().save(n + 1)
                written.add(n)

        job = as_job(lz, lambda job: job.step("s", unit))
        with pytest.raises(AssertionError, match="after a save"):
            testing.check_resumes(job, reset=written.clear, effects=lambda: written)
