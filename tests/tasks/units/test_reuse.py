"""`reuse=`, in the test's own process."""

import argparse
import functools
import os
import random
import threading
from collections import OrderedDict
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from celery import Celery
from inline import AUTO, Bench, poisoned, throw

from lazaretto import Cost, Fail, Lazaretto, current_unit, shared_clock
from lazaretto.model import events as ev
from lazaretto.operations.reports.costs import costs
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.sources import S3Object
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.earlier_work import taking
from lazaretto.tasks.earlier_work.shared_outputs import SharedOutputs

WAYS = pytest.mark.parametrize(
    "options",
    [
        {},
        AUTO,
        {"concurrency": 4},
        {"batch_size": 7},
        {"batch_size": 3, "concurrency": 2},
        {"shards": 3},
    ],
    ids=lambda options: "-".join(options) or "each",
)


def unit(night, given):
    night.calls.append(given)
    [fn] = night.fns
    return [*map(fn, given)] if "batch_size" in night.options else fn(given)


class Nights:
    """One job after another on one store, each with the items and options that are set then.

    Its `fn` stands for what lies outside the code, such as a provider, and may change unnoticed.
    `code` takes the place of the stage's function.
    """

    def __init__(self, lz, restless=False, **options):
        self.options = {"reuse": "v1", **options}
        self.fn = lambda item: {"was": item}
        self.code = None
        self.bench = Bench(lz, self._body, restless=restless)
        self.calls = []
        self.count = 0

    def _body(self, job):
        outside = argparse.Namespace(fns=[self.fn], calls=self.calls, options=self.options)
        return [*job.map("s", self.code or partial(unit, outside), self.items, **self.options)]

    def run(self, items):
        self.items = items
        self.calls = []
        self.count += 1
        created = ev.Created(id=f"night-{self.count}", task=self.bench.task.name)
        self.bench.catalog.create(created, "test")
        return self.bench.run(created.id)

    @property
    def ran(self):
        batched = "batch_size" in self.options
        return sorted(item for call in self.calls for item in (call if batched else [call]))

    def gc(self):
        catalog = self.bench.catalog
        return Collector(catalog, self.bench.client.channel, 0, "t").collect(catalog.ids("jobs"))


@WAYS
@pytest.mark.parametrize("restless", [False, True])
def test_only_new_and_changed_rows_run(lz, options, restless, monkeypatch):
    monkeypatch.setattr(taking, "_MOST_UNITS", 25)
    nights = Nights(lz, restless, cost=Cost(usd=0.25), **options)
    rows = [*range(100)]
    nights.run(rows)
    luck = random.Random(1)
    for night in (1, 2, 3):
        new = [night * 1000 + n for n in range(6)]
        rows[luck.randrange(100)] = new[0]
        for row in new[1:]:
            rows.insert(luck.choice([0, len(rows), luck.randrange(100)]), row)
        if night == 2:
            luck.shuffle(rows)
        report = nights.run(rows)
        assert (report.result, nights.ran) == ([{"was": row} for row in rows], new)
        assert (report.reused, report.usd) == (len(rows) - 6, 1.5)
        assert report.usd_saved == pytest.approx(0.25 * (len(rows) - 6))
    assert report.stages[0].reused_from[0].startswith("night-")
    [stage] = costs(nights.bench.catalog, nights.bench.task.name, 50, 1).stages
    assert (stage.units, stage.reused, stage.usd_saved) == (118, 312, pytest.approx(78))


def test_reused_rows_do_not_break_up_a_batch(lz):
    nights = Nights(lz, batch_size=5)
    nights.run([n for n in range(100) if n % 10])
    nights.run(range(100))
    assert nights.calls == [[0, 10, 20, 30, 40], [50, 60, 70, 80, 90]]


@WAYS
@pytest.mark.parametrize("error", [Fail(), ValueError()], ids=["failed", "parked"])
def test_a_job_that_never_finished_has_left_its_work(lz, options, error):
    nights = Nights(lz, **options)
    nights.fn = lambda n: throw(error) if n == 30 else n
    done = nights.run(range(50)).units_done
    nights.gc()
    nights.fn = int
    assert nights.run(range(50)).result == [*range(50)]
    assert len(nights.ran) <= 50 - max(done, 5)


@WAYS
def test_skipped_units_run_again_and_others_around_them_are_found(lz, options):
    nights = Nights(lz, on_poison="defer", **options)
    nights.run(range(0, 60, 2))
    nights.fn = lambda n: poisoned() if n in (21, 23, 59) else {"was": n}
    report = nights.run(range(60))
    nights.fn = lambda n: {"was": n}
    nights.bench.queue.retry(report.id)
    assert nights.bench.run(report.id).result == [{"was": n} for n in range(60)]
    assert (nights.run(range(60)).reused, nights.ran) == (60, [])


def test_an_output_by_hand_or_for_a_patched_input_is_not_shared(lz):
    nights = Nights(lz, on_poison="defer")
    nights.fn = lambda n: poisoned() if n < 3 else n
    job = nights.run([1, 2, 3]).id
    nights.bench.queue.supply(job, 100, unit=1)
    nights.bench.queue.patch(job, 200, unit=2)
    assert nights.bench.run(job).result == [100, 200, 3]
    nights.fn = int
    assert nights.run([1, 2, 3]).result == [1, 2, 3]


@pytest.mark.parametrize("check", [{"returns": int}, {"verify": lambda output: output != "bad"}])
def test_an_output_must_pass_returns_and_verify_and_is_then_replaced(lz, check):
    nights = Nights(lz)
    nights.fn = lambda n: "bad" if n == 2 else n
    nights.run([1, 2])
    nights.fn = int
    nights.options |= check
    assert (nights.run([1, 2]).result, nights.ran) == ([1, 2], [2])
    nights.options = {"reuse": "v1"}
    assert (nights.run([1, 2]).result, nights.ran) == ([1, 2], [])


def test_names_are_apart_and_outlast_their_jobs_until_they_are_cleared(lz):
    nights = Nights(lz)
    nights.fn = lambda n: "x" * 50_000 * n
    expected = nights.run([0, 1]).result
    assert nights.gc().deleted == ["night-1"]
    assert (nights.run([0, 1]).result, nights.ran) == (expected, [])
    nights.options["reuse"] = "../v2"
    assert nights.run([0, 1]).reused == 0
    for name in ("v1", "../v2"):
        SharedOutputs(nights.bench.store, name).clear()
    assert not [key for key, _ in nights.bench.store.objects() if key.startswith("reuse/")]
    assert nights.run([0, 1]).reused == 0


def test_clearing_a_name_also_drops_what_a_parked_job_had_done(lz):
    nights = Nights(lz)
    nights.fn = lambda n: poisoned() if n == 3 else "old"
    parked = nights.run([1, 2, 3]).id
    SharedOutputs(nights.bench.store, "v1").clear()
    nights.fn = lambda n: "new"
    nights.bench.queue.retry(parked)
    nights.bench.run(parked)
    assert (nights.run([1, 2, 3]).result, nights.ran) == (["new"] * 3, [1, 2])


def test_many_small_jobs_leave_few_objects_and_a_damaged_one_only_costs_its_units(lz):
    nights = Nights(lz)
    for n in range(70):
        nights.run([n])
    store = nights.bench.store
    packs = [key for key, _ in store.objects() if "/packs/" in key]
    assert len(packs) < 33
    store.delete(packs[-1])
    store.create(packs[-1], b"rubbish")
    assert (len(nights.run(range(70)).result), nights.ran) == (70, [69])


@pytest.mark.parametrize("mended", [True, False])
def test_units_that_a_redo_names_leave_the_name(lz, mended):
    nights = Nights(lz, on_poison="skip")
    nights.fn = lambda n: "wrong" if n == 2 else n
    nights.run([1, 2, 3])
    second = nights.run([1, 2, 3]).id
    nights.fn = lambda n: n if mended else poisoned()
    nights.bench.run(nights.bench.jobs.redo(second, keys=["2"]))
    nights.fn = int
    assert (nights.run([1, 2, 3]).result, nights.ran) == ([1, 2, 3], [] if mended else [2])


def test_what_inner_steps_have_cost_counts_as_saved(lz):
    nights = Nights(lz)
    nights.fn = lambda n: current_unit().step("ask", lambda: current_unit().spent(usd=2))
    nights.run([1])
    assert nights.run([1]).usd_saved == 2


def test_a_file_counts_by_its_content(lz, tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text(path.name)
    nights = Nights(lz, on_poison="skip")
    nights.fn = Path.read_text
    nights.run(paths)
    stat = paths[0].stat()
    paths[0].write_text("z")
    os.utime(paths[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    paths[1].touch()
    paths[2].unlink()
    assert (nights.run(paths).result, {*nights.ran}) == (["z", "b"], {paths[0], paths[2]})


def test_an_opaque_item_is_refused_unless_reuse_by_is_given(lz):
    nights = Nights(lz, on_poison="skip")
    nights.fn = lambda item: item[0]
    items = [(n, threading.Lock()) for n in range(3)]
    report = nights.run(items)
    assert (report.state, "reuse_by=" in report.quarantine[0].detail) == ("quarantined", True)
    nights.options["reuse_by"] = lambda item: 6 // item[0]
    assert "reuse_by= raised ZeroDivisionError" in nights.run(items).quarantine[0].detail
    assert (nights.run(items).result, nights.calls) == ([1, 2], [])


def test_a_parked_unit_after_reused_ones_can_be_replayed(lz):
    nights = Nights(lz)
    nights.run([1, 2])
    nights.fn = poisoned
    job = nights.run([1, 2, 3]).id
    nights.fn = int
    assert nights.bench.queue.replay(job).output == 3


def test_only_a_map_takes_it(lz):
    assert "no reuse=" in Bench(lz, lambda job: job.step("s", int, reuse="v1")).parked().detail


def test_what_cannot_be_compared_parks_the_job(lz, tmp_path):
    circle = []
    circle.append(circle)
    nights = Nights(lz)
    for item in (object(), iter([]), tmp_path, circle, np.ma.array([1]), S3Object("b", "k")):
        assert "cannot tell whether it has changed" in nights.run([[item]]).quarantine[0].detail


def test_items_that_a_function_can_tell_apart_get_their_own_outputs(lz, tmp_path):
    nights = Nights(lz)
    nights.fn = repr
    for name in "ab":
        (tmp_path / name).write_text("the same")
    items = [OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    items += [tmp_path / "a", tmp_path / "b"]
    assert [nights.run([item]).result[0] for item in items] == [*map(repr, items)]


def translate(text, language="en"):
    return f"{text} in {language}"


class Translator:
    def __init__(self, language):
        self._language = language

    def translate(self, text):
        return translate(text, self._language)


@pytest.mark.parametrize(
    ("bind", "variable"),
    [
        (lambda language: partial(translate, language=language), "language"),
        (lambda language: lambda text: translate(text, language), "language"),
        (lambda language: lambda text, to=language: translate(text, to), "to"),
        (lambda language: Translator(language).translate, "self"),
        (
            lambda to: partial(lambda f, text: f(text), lambda text: translate(text, to)),
            "argument 1",
        ),
    ],
)
def test_data_that_is_bound_to_the_function_is_part_of_the_lookup(lz, bind, variable, caplog):
    nights = Nights(lz)
    reports = []
    for language in ("de", "fr", "de"):
        nights.code = bind(language)
        reports.append(nights.run(["a"]))
    assert [each.result for each in reports] == [["a in de"], ["a in fr"], ["a in de"]]
    assert [each.reused for each in reports] == [0, 0, 1]
    first, second, third = (each.stages[0].notice for each in reports)
    assert (first, third) == ("", "")
    assert f"What differs: {variable}" in second and second in caplog.text


PROMPT = "Be brief."


def ask(text):
    return f"{PROMPT} {text}"


class TestCodeThatHasChanged:
    @pytest.fixture(params=[{}, {"shards": 2}], ids=str)
    def parked(self, lz, monkeypatch, request):
        self.nights = nights = Nights(lz, **request.param)
        self.queue = nights.bench.queue
        nights.code = ask
        nights.run(["a", "b"])
        monkeypatch.setitem(globals(), "PROMPT", "Be kind.")
        report = nights.run(["a", "c"])
        [entry] = report.quarantine
        assert (entry.part, entry.cause) == ("function", "source_changed")
        assert "What differs: PROMPT" in entry.detail
        return report.id

    def test_is_not_passed_by_a_retry(self, parked):
        assert not self.queue.replay(parked).passed
        self.queue.retry(parked)
        assert self.nights.bench.run(parked).state == "quarantined"

    def test_goes_on_reusing_once_it_is_accepted(self, parked):
        self.queue.accept(parked)
        assert self.nights.bench.run(parked).result == ["Be brief. a", "Be kind. c"]
        assert self.nights.run(["a", "b", "c"]).reused == 3

    def test_starts_the_name_anew_at_a_restart(self, parked):
        self.queue.restart(parked)
        assert self.nights.bench.run(parked).result == ["Be kind. a", "Be kind. c"]
        report = self.nights.run(["a", "b"])
        assert (report.result, report.reused) == (["Be kind. a", "Be kind. b"], 1)

    def test_is_accepted_only_as_the_operator_saw_it(self, parked, monkeypatch):
        self.queue.accept(parked)
        monkeypatch.setitem(globals(), "PROMPT", "Be rude.")
        assert self.nights.bench.run(parked).state == "quarantined"


WRAPPED = {
    "a task": "@task()\ndef helper(x): return 'old'\ndef fn(x): return helper(x)",
    "a bound task": "@task(bind=True)\ndef fn(self, x): return 'old'",
    "singledispatch": """
@functools.singledispatch
def helper(x): return '?'
helper.register(str, lambda x: 'old')
def fn(x): return helper(x)""",
    "cached_property": """
class Asker:
    @functools.cached_property
    def prompt(self): return 'old'
    def __call__(self, x): return self.prompt
fn = Asker()""",
    "partialmethod": """
class Asker:
    ask = functools.partialmethod(lambda self, x: 'old')
fn = lambda x: Asker().ask(x)""",
}


@pytest.mark.parametrize("text", WRAPPED.values(), ids=WRAPPED)
def test_code_is_seen_through_what_wraps_it(lz, text):
    def deploy(text):
        task = partial(Celery(set_as_current=False).task, shared=False)
        names = {"__name__": "__main__", "functools": functools, "task": task}
        exec(text, names)
        nights.code = names["fn"]

    nights = Nights(lz)
    deploy(text)
    assert [nights.run(["a"]).reused for _ in range(2)] == [0, 1]
    deploy(text)
    assert nights.run(["a"]).reused == 1
    deploy(text.replace("old", "new"))
    assert [entry.part for entry in nights.run(["a"]).quarantine] == ["function"]


def test_a_name_without_outputs_takes_new_code_unasked(lz):
    nights = Nights(lz)
    nights.code = poisoned
    job = nights.run(["a"]).id
    nights.code = ask
    nights.bench.queue.retry(job)
    assert nights.bench.run(job).result == ["Be brief. a"]


@pytest.mark.parametrize(
    "options",
    [{}, AUTO, {"concurrency": 4}, {"batch_size": 4}, {"batch_size": 3, "concurrency": 2}],
    ids=str,
)
@pytest.mark.parametrize("restless", [False, True])
def test_equal_items_of_one_map_run_once(lz, options, restless):
    items = random.Random(1).choices(range(20), k=100)
    nights = Nights(lz, restless, cost=Cost(usd=1), **options)
    report = nights.run(items)
    assert (report.result, nights.ran) == ([{"was": n} for n in items], sorted({*items}))
    assert (report.usd, report.usd_saved) == (len({*items}), 100 - len({*items}))


@pytest.mark.parametrize("options", [{}, {"concurrency": 4}, {"batch_size": 4}], ids=str)
def test_each_of_several_equal_poison_items_is_a_poison_unit(lz, options):
    items = [1, 0, 0, 2, 1, 0, 3, 3, 0, 2]
    nights = Nights(lz, on_poison="skip", **options)
    nights.fn = lambda n: n or poisoned()
    report = nights.run(items)
    assert report.result == [n for n in items if n]
    assert [entry.unit for entry in report.quarantine] == [2, 3, 6, 9]


@pytest.mark.parametrize("options", [{}, AUTO, {"concurrency": 4}], ids=str)
@pytest.mark.parametrize("is_retried", [False, True])
def test_a_failed_unit_takes_a_later_output_unless_it_is_retried(lz, options, is_retried):
    nights = Nights(lz, **options)
    jobs = nights.bench.jobs

    def fail(item):
        if item == 2:
            poisoned() if is_retried else (jobs.pause("night-1"), throw(ValueError()))
        return item

    nights.fn = fail
    assert nights.run([1, 2, 3]).state == ("quarantined" if is_retried else "paused")
    nights.fn = lambda item: item
    nights.run([1, 2, 3])
    assert 2 in nights.ran
    nights.calls = []
    nights.bench.queue.retry("night-1") if is_retried else jobs.resume("night-1")
    assert (nights.bench.run("night-1").result, nights.ran) == ([1, 2, 3], [2] * is_retried)
    assert not Log(nights.bench.store, "night-1", "").load().state.failed_places


@pytest.mark.parametrize(
    ("settings", "options", "reused"),
    [
        ({}, {}, 1),
        ({}, {"reuse_for": timedelta(days=3)}, 1),
        ({}, {"reuse_for": "1d"}, 0),
        ({"retention": "1d"}, {}, 0),
        ({"retention": "1d"}, {"reuse_for": 3 * 86400}, 1),
    ],
)
def test_an_output_is_not_used_past_its_age(monkeypatch, settings, options, reused):
    nights = Nights(Lazaretto(Celery("aged", set_as_current=False), **settings), **options)
    nights.run([1])
    now = shared_clock.now
    monkeypatch.setattr(shared_clock, "now", lambda: now() + timedelta(days=2))
    assert nights.run([1]).reused == reused
    assert nights.run([1]).reused == 1


def test_a_name_whose_record_of_its_code_is_lost_during_a_run_parks_no_later_job(lz, monkeypatch):
    point_to = SharedOutputs.point_to

    def after_a_loss(shared, log, stage):
        shared._store.delete(*shared._keys("code"))
        point_to(shared, log, stage)

    monkeypatch.setattr(SharedOutputs, "point_to", after_a_loss)
    nights = Nights(lz)
    nights.run([1, 2])
    nights.run([1, 2, 3])
    assert nights.calls == [3]
