"""`redo`, in the test's own process."""

import csv
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from inline import AUTO, Bench, flaky, poisoned, throw

from lazaretto import Cost, Fail, UnitFailed, current_unit, sources
from lazaretto.errors import Refused
from lazaretto.model import events as ev
from lazaretto.operations.upkeep.retention import Collector
from lazaretto.tasks.earlier_work.redo_preview import sentences

WAYS = pytest.mark.parametrize(
    "options",
    [{}, AUTO, {"concurrency": 4}, {"batch_size": 7}, {"shards": 3}],
    ids=lambda options: next(iter(options), "each"),
)
BAD = {3, 17, 40}


class Work:
    """Functions for stages, which note their calls. Items in `bad` are poison to `enrich`.

    The notes are the class's, so that they are not among the data that is bound to a function.
    """

    @classmethod
    def begin(cls, bad=BAD):
        cls._bad = {*bad}
        cls._wrong = set()
        cls._calls = []
        return cls

    @classmethod
    def fix(cls):
        cls._bad = set()
        cls._wrong = set()
        cls.before = cls._calls
        cls._calls = []

    @classmethod
    def note(cls, item):
        unit = next((u for u in current_unit().batch if u._pending.entry.item is item), None)
        cls._calls.append((current_unit().stage, item, (unit or current_unit()).idempotency_key))
        return item

    @classmethod
    def enrich(cls, n):
        if isinstance(n, list):
            return [*map(cls.enrich, n)]
        cls.note(n)
        return poisoned() if int(n) in cls._bad else -1 if n in cls._wrong else int(n) * 10

    @classmethod
    def items(cls, stage):
        return sorted(item for at, item, _ in cls._calls if at == stage)

    @classmethod
    def keys(cls, stage, *, before=False):
        calls = cls.before if before else cls._calls
        return {item: key for at, item, key in calls if at == stage}


@pytest.fixture
def work():
    return Work.begin()


def enriched(job, work, items=range(1, 41), **options):
    return job.map("enrich", work.enrich, items, on_poison="skip", **options)


def redone(bench, work, job_id="job", **choice):
    bench.run(job_id)
    work.fix()
    return bench.run(bench.jobs.redo(job_id, **choice))


@WAYS
def test_only_the_skipped_units_run_and_leave_quarantine(lz, work, options):
    def body(job):
        job.step("first", work.note, "first")
        outputs = enriched(job, work, cost=Cost(usd=0.5), **options)
        return [*job.map("format", lambda n: f"<{work.note(n)}>", outputs).items()]

    bench = Bench(lz, body)
    assert len(bench.run().quarantine) == 3
    redo = redone(bench, work)
    assert redo.result == [[str(n), f"<{n * 10}>"] for n in range(1, 41)]
    assert (work.items("first"), work.items("enrich")) == ([], sorted(BAD))
    assert work.items("format") == [30, 170, 400]
    original = bench.jobs.show("job")
    assert (redo.redo_of, original.redone_by, bench.queue.list()) == ("job", [redo.id], [])
    assert ([stage.reused for stage in redo.stages], redo.usd) == ([1, 37, 37], 1.5)
    assert redo.usd_saved == pytest.approx(18.5)


@WAYS
def test_outputs_are_recalled_by_key_or_by_stage_under_new_keys(lz, work, options):
    work._wrong = {5, 6}
    bench = Bench(lz, lambda job: [*enriched(job, work, **options)])
    redo = redone(bench, work, keys=["5", "6", "17"])
    assert redo.result == [n * 10 for n in range(1, 41) if n not in (3, 40)]
    assert work.items("enrich") == [5, 6, 17]
    assert not {*work.keys("enrich").values()} & {*work.keys("enrich", before=True).values()}
    assert sorted(entry.key for entry in bench.queue.list()) == ["3", "40"]

    redo = redone(bench, work, redo.id)
    assert (work.items("enrich"), len(redo.result), bench.queue.list()) == ([3, 40], 40, [])
    redone(bench, work, redo.id, stage="enrich")
    assert work.items("enrich") == [*range(1, 41)]


def test_a_unit_that_is_skipped_again_is_listed_under_the_redo_alone(lz, work):
    bench = Bench(lz, lambda job: len(enriched(job, work)))
    bench.run()
    work._bad = {17}
    redo = bench.run(bench.jobs.redo("job"))
    assert (redo.result, [(e.job_id, e.key) for e in bench.queue.list()]) == (39, [(redo.id, "17")])


@WAYS
@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_a_job_that_did_not_succeed_goes_on_from_where_it_stopped(lz, options, ending):
    calls = Counter()
    errors = [Fail() if ending == "failed" else ValueError()]

    def one(n):
        if n == 30 and errors:
            raise errors[0]
        return n

    def unit(n):
        outputs = [*map(one, n)] if isinstance(n, list) else one(n)
        calls.update(n if isinstance(n, list) else [n])
        return outputs

    bench = Bench(lz, lambda job: [*job.map("s", unit, range(50), **options)])
    if bench.run().state == "quarantined":
        bench.jobs.cancel("job")
    assert bench.run().state == ending
    errors.clear()
    assert bench.run(bench.jobs.redo("job")).result == [*range(50)]
    assert calls == Counter(range(50))


@pytest.mark.parametrize("kind", ["step", "map"])
@pytest.mark.parametrize("idempotent", [True, False])
def test_a_first_unit_that_was_cut_short_keeps_its_key_or_waits_for_a_person(lz, kind, idempotent):
    keys = []

    def pay(_):
        keys.append(current_unit().idempotency_key)
        return throw(SystemExit()) if len(keys) == 1 else "paid"

    def body(job):
        job.step("before", int)
        getattr(job, kind)("pay", pay, [1], idempotent=idempotent, max_attempts=1)

    bench = Bench(lz, body)
    bench.parked()
    bench.jobs.cancel("job")
    bench.run()
    redo = bench.jobs.redo("job")
    if not idempotent:
        assert "may have had its effect" in bench.run(redo).quarantine[0].detail
        bench.queue.retry(redo)
    assert (bench.run(redo).state, keys) == ("succeeded", keys[:1] * 2)


@pytest.mark.parametrize("options", [{}, AUTO], ids=["each", "auto"])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_pages_whose_items_have_shifted_park_the_redo(lz, work, options, is_shifted):
    rows = [*range(1, 31)]

    def fetch(token):
        start = token or 0
        return rows[start : start + 10], start + 10 if rows[start + 10 :] else None

    bench = Bench(lz, lambda job: sum(enriched(job, work, sources.pages(fetch), **options)))
    bench.run()
    rows[:0] = [99] * is_shifted
    redo = redone(bench, work)
    assert (redo.result, work.items("enrich")) == ((None, []) if is_shifted else (4650, [3, 17]))


def test_pages_that_shared_a_checkpoint_are_checked_by_their_digests(lz):
    work = Work.begin(bad=())
    rows = sources.pages(lambda token: ([1, 2, 3], None))
    bench = Bench(lz, lambda job: sum(enriched(job, work, rows, **AUTO)))
    assert (redone(bench, work, keys=["2"]).result, work.items("enrich")) == (60, [2])


@pytest.mark.parametrize("line", ["4,40,extra", "2,40"], ids=["malformed", "repeat"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_row_that_had_no_key_runs_once_it_is_mended(lz, write, line, fails):
    ran = []
    errors = [Fail()] * fails

    def unit(row):
        ran.append(row["id"])
        return throw(errors.pop()) if row["id"] == "6" and errors else row["n"]

    def body(job):
        rows = sources.csv(path)
        return [*job.map("s", unit, rows, key=lambda row: row["id"], on_poison="skip").items()]

    text = "id,n\n1,10\n2,20\n3,30\n{}\n5,50\n6,60\n7,70\n"
    path = write(text.format(line))
    bench = Bench(lz, body, restless=True)
    assert bench.run().skipped == 1
    ran.clear()
    write(text.format("4,40"))
    assert bench.run(bench.jobs.redo("job")).result == [[f"{n}", f"{n}0"] for n in range(1, 8)]
    assert (ran, bench.queue.list()) == (["4", "6", "7"] if fails else ["4"], [])


def test_a_skipped_unit_whose_step_has_had_its_effect_does_not_repeat_it_unasked(lz, tmp_path):
    (charges := tmp_path / "charges").touch()

    def unit(_):
        charge = lambda: charges.write_text(charges.read_text() + "x")  # noqa: E731
        current_unit().step("charge", charge, idempotent=False)
        return is_mended or poisoned()

    is_mended = False
    bench = Bench(lz, lambda job: [*job.map("s", unit, [1], on_poison="skip")])
    bench.run()
    is_mended = True
    assert bench.queue.replay("job").passed
    assert "1 unit may have had an effect" in " ".join(sentences(bench.jobs.preview_redo("job")))
    assert (bench.run(bench.jobs.redo("job")).state, charges.read_text()) == ("quarantined", "x")


def test_a_loop_that_failed_goes_on_at_its_turn(lz):
    calls = []
    errors = [Fail()]

    def turn(n):
        calls.append(n)
        return throw(errors.pop()) if n == 3 and errors else n + 1

    bench = Bench(lz, lambda job: job.loop("count", turn, 0, lambda n: n == 5))
    bench.run()
    assert (bench.run(bench.jobs.redo("job")).result, calls) == (5, [0, 1, 2, 3, 3, 4])


STASH = {}


def share_of_stashed(n):
    return n / len(STASH["outputs"])


@pytest.mark.parametrize(
    "function",
    [
        lambda job, outputs: partial(lambda total, n: n / total, sum(outputs)),
        lambda job, outputs: partial(lambda total, n: n / total, job.step("sum", sum, outputs)),
        lambda job, outputs: partial(lambda count, n: n + count, len(outputs)),
        lambda job, outputs: partial(lambda skipped, n: [n, skipped], outputs.skipped),
        lambda job, outputs: lambda n: n + len(outputs) if n == 10 else n,
        lambda job, outputs: STASH.update(outputs=outputs) or (lambda n: share_of_stashed(n)),
    ],
    ids=["sum", "step", "len", "skipped", "inside a unit", "by a global"],
)
@pytest.mark.parametrize("restless", [False, True])
def test_a_map_that_may_have_seen_other_outputs_runs_whole(lz, work, function, restless):
    def body(job):
        outputs = enriched(job, work, range(1, 19))
        return [*job.map("later", function(job, outputs), outputs)]

    bench = Bench(lz, body, restless=restless)
    assert redone(bench, work).result == bench.task()


@pytest.mark.parametrize("options", [{}, AUTO, {"concurrency": 3}, {"shards": 2}], ids=str)
@pytest.mark.parametrize("reader", ["every unit", "one unit", "an inner step", "a thread"])
def test_outputs_that_units_reach_through_a_class_are_followed(lz, work, options, reader):
    class Hidden:
        outputs = None

    def count():
        return len(Hidden.outputs)

    def unit(n):
        if reader == "every unit":
            return n + count()
        if n != 100:
            return n
        if reader == "a thread":
            with ThreadPoolExecutor() as pool:
                return pool.submit(count).result()
        if reader == "an inner step":  # The attempt that finishes reads nothing itself.
            return first_attempt_fails(current_unit().step("count", count))
        return count()

    def body(job):
        Hidden.outputs = enriched(job, work)
        return [*job.map("later", unit, Hidden.outputs, **options)]

    first_attempt_fails = flaky(1)
    bench = Bench(lz, body, restless=True)
    assert redone(bench, work).result == bench.task()


@WAYS
@pytest.mark.parametrize("reuse", [None, "parse"])
def test_a_unit_whose_item_has_run_again_runs_too_and_keeps_its_key(lz, tmp_path, options, reuse):
    work = Work.begin()
    (tmp_path / "version").write_text("old")

    def download(n):
        (tmp_path / str(n)).write_text(f"{n} {(tmp_path / 'version').read_text()}")
        return str(tmp_path / str(n))

    def parse(path):
        return [*map(parse, path)] if isinstance(path, list) else Path(work.note(path)).read_text()

    def body(job):
        paths = job.map("download", download, [1, 2, 3])
        texts = job.map("parse", parse, paths, reuse=reuse, **options)
        job.map("send", work.note, paths, idempotent=False)
        return [*texts]

    bench = Bench(lz, body)
    bench.run()
    (tmp_path / "version").write_text("new")
    assert redone(bench, work, keys=["2"]).result == ["1 old", "2 new", "3 old"]
    assert (work.items("parse"), work.items("send")) == ([str(tmp_path / "2")], [])
    assert work.keys("parse").items() < work.keys("parse", before=True).items()


def test_a_step_that_holds_an_object_asks_before_it_takes_a_key(lz, work):
    class Mailer:
        def send(self):
            return work.note(self._text)

    def body(job):
        mailer = Mailer()
        mailer._text = f"{sum(enriched(job, work))} in all"
        return job.step("mail", mailer.send)

    bench = Bench(lz, body)
    redo = redone(bench, work)
    assert "which idempotency key it needs" in redo.quarantine[0].detail
    bench.queue.retry(redo.id)
    assert bench.run(redo.id).result == "8200 in all"
    assert not {*work.keys("mail").values()} & {*work.keys("mail", before=True).values()}


def test_a_fix_that_changes_the_keys_parks_the_redo(lz, work):
    options = {}
    bench = Bench(lz, lambda job: [*enriched(job, work, range(2, 20), **options)])
    bench.run()
    options["key"] = str
    redo = redone(bench, work)
    assert ("gives other keys" in redo.quarantine[0].detail, work.items("enrich")) == (True, [])
    options.clear()
    bench.queue.retry(redo.id)
    assert bench.run(redo.id).result == [n * 10 for n in range(2, 20)]


@pytest.mark.parametrize("is_single", [False, True])
@pytest.mark.parametrize("by_name_first", [False, True])
def test_an_inline_child_that_has_skipped_a_unit_is_redone(lz, caplog, is_single, by_name_first):
    bad = {2}
    calls = []

    def unit(n):
        calls.append((n, current_unit().idempotency_key))
        return poisoned() if n in bad else n

    @lz.job(on_poison="skip")
    def child(job, numbers):
        return sum(job.map("s", unit, numbers))

    def body(job):
        if is_single:
            parts = [job.delegate(f"p{n}", child, n, steps=2) for n in ([3], [1, 2])]
        else:
            parts = job.delegate_map("parts", child, [[3], [1, 2]], steps=2)
        return job.step("total", sum, parts)

    bench = Bench(lz, body)
    assert (bench.result(), "gone on without a unit" in caplog.text) == (4, True)
    job = bench.run(bench.jobs.redo("job", "total")).id if by_name_first else "job"
    bad.clear()
    assert bench.jobs.preview_redo(job).units == 1
    redo = bench.run(bench.jobs.redo(job))
    assert redo.result == 6
    assert calls[3:] == calls[1:3]
    with pytest.raises(Refused, match="has skipped nothing"):
        bench.jobs.redo(redo.id)


class TestChildren:
    @pytest.fixture
    def child(self, lz, work):
        @lz.job
        def child(job, first):
            return sum(enriched(job, work, range(first, first + 10)))

        return child

    def children(self, bench, job_id):
        return [each for r in bench.records("spawned", job_id) for each in r["children"]]

    @pytest.mark.parametrize("idempotent", [True, False])
    def test_only_those_that_skipped_units_are_redone(self, lz, child, idempotent):
        work = Work.begin(bad={12, 17})

        def body(job):
            return sum(job.delegate_map("parts", child, [1, 11, 21], idempotent=idempotent))

        bench = Bench(lz, body)
        assert bench.result() == 4650 - 290
        assert bench.jobs.preview_redo("job").units == 2
        redo = redone(bench, work)
        assert (redo.result, work.items("enrich"), bench.queue.list()) == (4650, [12, 17], [])
        assert work.keys("enrich").items() < work.keys("enrich", before=True).items()
        assert len(self.children(bench, redo.id)) == 1
        with pytest.raises(Refused, match="has skipped nothing"):
            bench.jobs.redo(redo.id)

    def test_at_any_depth_and_after_a_redo_that_has_copied_them(self, lz, work, child):
        @lz.job
        def middle(job, firsts):
            return sum(job.delegate_map("parts", child, firsts))

        def body(job):
            total = sum(job.delegate_map("halves", middle, [[1, 21], [11, 31]]))
            return job.step("last", work.note, total)

        bench = Bench(lz, body)
        first = redone(bench, work, stage="last")
        assert (first.result, work.items("enrich")) == (8200 - 600, [])
        assert (redone(bench, work, first.id).result, work.items("enrich")) == (8200, [3, 17, 40])

    def test_one_that_failed_goes_on_where_it_stopped(self, lz, work):
        errors = [Fail()]

        def unit(n):
            return throw(errors.pop()) if n == 13 and errors else work.note(n)

        @lz.job
        def child(job, first):
            return sum(job.map("s", unit, range(first, first + 5)))

        bench = Bench(lz, lambda job: job.delegate_map("parts", child, [1, 11, 21]))
        assert (redone(bench, work).result, work.items("s")) == ([15, 65, 115], [13, 14, 15])

    @pytest.mark.parametrize("feed", [list, lambda outputs: outputs], ids=["list", "direct"])
    def test_one_whose_argument_has_run_again_runs_with_its_old_keys(self, lz, child, feed):
        work = Work.begin(bad=())

        def body(job):
            return job.delegate_map("parts", child, feed(job.map("firsts", int, [1, 11])))

        bench = Bench(lz, body)
        assert redone(bench, work, stage="firsts", keys=["2"]).result == [550, 1550]
        assert work.items("enrich") == [*range(1 if feed is list else 11, 21)]
        assert work.keys("enrich").items() <= work.keys("enrich", before=True).items()


FEEDS = {
    "direct": lambda outputs: len(outputs) and outputs,
    "list": list,
    "generator": lambda outputs: (n for n in outputs),
    "reversed": lambda outputs: sorted(outputs, reverse=True),
}


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("options", [{}, AUTO, {"shards": 2}], ids=["each", "auto", "shards"])
def test_a_stage_that_runs_again_keeps_the_keys_of_unchanged_inputs(lz, work, feed, options):
    def body(job):
        outputs = enriched(job, work)
        job.map("invoice", work.note, FEEDS[feed](outputs), **options)
        job.step("same", work.note, "hello")
        job.step("total", work.note, sum(outputs))

    bench = Bench(lz, body)
    first = redone(bench, work, stage="enrich", keys=["3", "17"])
    for redo in (first, None):
        redo or redone(bench, work, first.id)
        now = work.keys("invoice")
        assert work.keys("invoice", before=True).items() < now.items()
        assert len({*now.values()}) == len(now) == (39 if redo else 40)
        assert work.keys("same") == work.keys("same", before=True)
        assert [*work.keys("total").values()] != [*work.keys("total", before=True).values()]


@pytest.mark.parametrize("feed", [*FEEDS, "untouched"])
def test_a_stage_that_is_not_idempotent_runs_only_its_new_units(lz, work, feed):
    def body(job):
        outputs = enriched(job, work)
        sent = job.map("send", work.note, FEEDS.get(feed, lambda o: o)(outputs), idempotent=False)
        job.step("hello", work.note, "hello", idempotent=False)
        return sorted(sent)

    assert redone(Bench(lz, body), work).result == [n * 10 for n in range(1, 41)]
    assert (work.items("send"), work.items("hello")) == ([30, 170, 400], [])


@pytest.mark.parametrize("given", ["argument", "closure"])
def test_a_step_that_is_not_idempotent_parks_if_its_input_has_changed(lz, work, given):
    def body(job):
        total = sum(enriched(job, work))
        if given == "closure":
            return job.step("pay", lambda: work.note(total), idempotent=False)
        return job.step("pay", work.note, total, idempotent=False)

    bench = Bench(lz, body)
    redo = redone(bench, work)
    assert (redo.state, work.items("pay")) == ("quarantined", [])
    assert "not idempotent. It has run in job job" in redo.quarantine[0].detail
    bench.queue.retry(redo.id)
    assert bench.run(redo.id).result == 8200
    assert (redone(bench, work, redo.id, stage="pay").result, work.items("pay")) == (8200, [8200])


@pytest.mark.parametrize("feed", [list, lambda outputs: outputs])
def test_a_changed_unit_that_is_not_idempotent_waits_for_a_person(lz, feed):
    work = Work.begin(bad=())
    work._wrong = {5}

    def body(job):
        return [*job.map("send", work.note, feed(enriched(job, work)), idempotent=False)]

    bench = Bench(lz, body)
    redo = redone(bench, work, keys=["5"], stage="enrich")
    assert ([entry.unit for entry in redo.quarantine], work.items("send")) == ([5], [])
    bench.queue.supply(redo.id, "by hand")
    assert bench.run(redo.id).result[3:6] == [40, "by hand", 60]


def test_a_second_redo_of_one_job_does_not_repeat_the_effects_of_the_first(lz, work):
    bench = Bench(
        lz, lambda job: len(job.map("send", work.note, enriched(job, work), idempotent=False))
    )
    first = redone(bench, work)
    assert bench.jobs.preview_redo("job").earlier_redos == [first.id]
    assert (redone(bench, work).state, work.items("send")) == ("quarantined", [])


def test_reviews_are_asked_again_and_the_operator_is_told_first(lz, work):
    def body(job):
        job.review("before", None)
        outputs = enriched(job, work, cost=Cost(usd=0.5))
        job.map("format", str, outputs, cost=Cost(usd=0.01))
        job.map("other", str, ["a", "b"])
        job.step("mail", int, idempotent=False)
        return job.review("sign", None)

    bench = Bench(lz, body)
    for answer in (1, 2):
        bench.run()
        bench.reviews.answer("job", answer)
    assert bench.result() == 2
    preview = bench.jobs.preview_redo("job")
    assert (preview.units, preview.usd) == (3, 1.5)
    assert [(stage.name, stage.others, stage.other_usd) for stage in preview.stages] == [
        ("enrich", "copied", 18.5),
        ("format", "copied_if_unchanged", 0.37),
        ("other", "run_again", 0),
        ("mail", "not_run_twice", 0),
        ("sign", "asked_again", 0),
    ]
    assert "runs 3 units, which cost $1.5000 last time" in next(sentences(preview))
    assert bench.jobs.preview_redo("job", "enrich", keys=["1", "2"]).usd == 1
    assert (bench.jobs.redo("job", dry_run=True), len(bench.jobs.list())) == ("", 1)
    assert redone(bench, work).current_stage == "sign"


def test_a_failure_that_the_job_has_caught_is_redone_or_met_again(lz):
    work = Work.begin(bad={1})

    def body(job):
        try:
            found = job.step("enrich", work.enrich, 1, on_poison="raise")
        except UnitFailed:
            found = "nothing"
        return job.step("later", work.note, found)

    bench = Bench(lz, body)
    assert (redone(bench, work, stage="later").result, work.items("enrich")) == ("nothing", [])
    assert redone(bench, work).result == 10


class TestASourceThatHasChanged:
    @pytest.fixture(params=["list", "csv"])
    def bench(self, lz, request, tmp_path, work):
        self.rows = [str(n) for n in range(1, 21)]
        self.options = {}

        def body(job):
            if request.param == "list":
                return [*enriched(job, work, self.rows, **self.options)]
            with (tmp_path / "in.csv").open("w") as file:
                csv.writer(file).writerows([["n"], *([row] for row in self.rows)])
            rows = sources.csv(tmp_path / "in.csv")
            unit = lambda row: work.enrich(row["n"])  # noqa: E731
            return [*job.map("enrich", unit, rows, on_poison="skip", **self.options)]

        return Bench(lz, body)

    @pytest.mark.parametrize("options", [{}, AUTO], ids=["each", "auto"])
    def test_only_in_the_chosen_rows_is_taken(self, bench, work, options):
        self.options = options
        bench.run()
        self.rows[2] = "333"
        assert redone(bench, work).result == [int(row) * 10 for row in self.rows]
        assert work.items("enrich") == ["17", "333"]

    @pytest.mark.parametrize("options", [{}, AUTO], ids=["each", "auto"])
    @pytest.mark.parametrize("change", ["insert", "edit", "delete"])
    def test_elsewhere_parks(self, bench, work, change, options):
        self.options = options
        bench.run()
        self.rows[7 : 7 + (change != "insert")] = ["99"] * (change != "delete")
        redo = redone(bench, work)
        assert ([e.cause for e in redo.quarantine], work.items("enrich")) == (
            ["source_changed"],
            [],
        )
        bench.queue.restart(redo.id)
        assert bench.run(redo.id).result == [int(row) * 10 for row in self.rows]


def test_a_source_that_leaves_out_what_is_done_loses_no_output(lz, work):
    todo = [*range(1, 41)]
    bench = Bench(lz, lambda job: [*enriched(job, work, todo, key=str)])
    bench.run()
    todo[:] = [17, 3, 41]
    redo = redone(bench, work)
    assert redo.result == [n * 10 for n in range(1, 40)]
    assert [(e.key, e.detail) for e in redo.quarantine] == [
        ("40", "Poison: The source has no item with this key now.")
    ]


def test_an_output_that_no_longer_passes_verify_is_not_copied(lz, work):
    work._wrong = {9}
    options = {}
    bench = Bench(lz, lambda job: min(enriched(job, work, **options)))
    bench.run()
    options["verify"] = lambda output: output > 0
    assert (redone(bench, work).result, work.items("enrich")) == (10, [3, 9, 17, 40])


def test_a_parked_unit_of_a_redo_can_be_replayed_and_a_redo_forked(lz, work):
    options = {"on_poison": "skip"}
    bench = Bench(lz, lambda job: sum(job.map("enrich", work.enrich, range(1, 41), **options)))
    bench.run()
    options.clear()
    redo = bench.jobs.redo("job")
    assert bench.run(redo).state == "quarantined"
    work.fix()
    assert bench.queue.replay(redo).output == 30
    bench.queue.retry(redo)
    assert bench.run(redo).result == bench.run(bench.jobs.fork(redo, "enrich", unit=20)).result
    assert bench.jobs.audit(redo).intact


def test_retention_keeps_the_original_until_the_redo_has_ended(lz):
    bench = Bench(lz, lambda job: [*job.map("s", abs, [1, 2])])
    bench.run()
    redo = bench.jobs.redo("job", keys=["1"])
    gc = partial(Collector(bench.catalog, bench.client.channel, 0, "test").collect, ["job"])
    assert gc().kept == {"needed by a redo": 1}
    bench.run(redo)
    assert gc().deleted == ["job"]
    assert bench.run(bench.jobs.redo(redo, keys=["2"])).result == [1, 2]


def test_a_damaged_original_parks_the_redo_without_damaging_it(lz, work):
    bench = Bench(lz, lambda job: sum(enriched(job, work, range(1, 200))))
    bench.run()
    redo = bench.jobs.redo("job")
    bench.store.delete(bench.log().reader.slot(10))
    [entry] = bench.run(redo).quarantine
    assert (entry.cause, "which this job redoes, is damaged" in entry.detail) == ("rejected", True)
    with pytest.raises(Refused, match="cannot be redone"):
        bench.jobs.redo("job")


@pytest.mark.parametrize(
    ("choice", "message", "note"),
    [
        ({}, "has skipped nothing", "Add --stage or --key"),
        ({"stage": "nope"}, "Its stages: a, b, fed, loop", ""),
        ({"keys": ["9"]}, "no finished or skipped unit", "`lazaretto outputs`"),
        ({"keys": ["1"]}, "in the stages a, b. Say which", "Add --stage"),
        ({"stage": "loop", "keys": ["1"]}, "or fork the job", "use `lazaretto fork`"),
    ],
)
def test_what_cannot_be_redone_is_refused(lz, choice, message, note):
    def body(job):
        job.map("a", abs, [1])
        job.map("fed", abs, job.map("b", abs, [1]))
        job.loop("loop", lambda n: n + 1, 0, bool)

    bench = Bench(lz, body)
    with pytest.raises(Refused, match="has not ended"):
        bench.jobs.redo("job", **choice)
    bench.run()
    with pytest.raises(Refused, match=message) as refused:
        bench.jobs.redo("job", **choice)
    assert "--" not in str(refused.value)
    assert note in " ".join(getattr(refused.value, "__notes__", ()))
    assert len(bench.jobs.list()) == 1


def test_a_redo_that_was_cut_short_is_not_built_upon(lz, work):
    bench = Bench(lz, lambda job: sum(enriched(job, work)))
    bench.run()
    redo = bench.jobs.redo("job")
    bench.catalog.view(redo).load().append(ev.Action(action="cancel", who="test"))
    with pytest.raises(Refused, match="Redo job job instead"):
        bench.jobs.redo(redo)
