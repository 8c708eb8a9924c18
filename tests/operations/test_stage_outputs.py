"""Paging through outputs and looking them up, compared with a plain loop over the items."""

import json

import pytest
from inline import AUTO, Bench, mapping, poisoned
from reading import command, keys_read

from lazaretto.errors import Refused
from lazaretto.operations.exports.outputs import StageOutputs
from lazaretto.operations.reports.log_pages import log_page
from lazaretto.tasks.definition import Definitions

UNITS = range(1, 151)
BAD = {1, 2, *range(60, 85), 150}


def opened(bench, job_id="job", stage="s"):
    return StageOutputs(bench.catalog.view(job_id), stage)


def values(page):
    return [(each.unit, each.key, each.read()) for each in page.units]


def check(outputs, expected, size=7):
    """All of them, the pages forwards and back, and some lookups."""
    assert [tuple(row.values()) for row in outputs.all()] == expected
    assert outputs.done == len(expected)
    page = outputs.page_after(0, size)
    forwards = values(page)
    while page.has_later:
        page = outputs.page_after(page.units[-1].unit, size)
        forwards += values(page)
    assert forwards == expected
    page = outputs.page_before(None, size)
    assert values(page) == expected[-size:]
    backwards = values(page)
    while page.has_earlier:
        end = page.units[0].unit
        page = outputs.page_before(end, size)
        backwards = [row for row in values(page) if row[0] < end] + backwards
    assert backwards == expected
    for unit, key, output in expected[::11]:
        assert outputs.with_key(key).row() == {"unit": unit, "key": key, "output": output}
        assert outputs.with_number(unit).unit.key == key


@pytest.mark.parametrize(
    "options",
    [{}, AUTO, {"concurrency": 4}, {"batch_size": 20}, {"shards": 3}, {"shards": 3, **AUTO}],
    ids=str,
)
@pytest.mark.parametrize("on_poison", ["skip", "defer"])
def test_pages_and_lookups_agree_with_a_plain_loop(lz, options, on_poison):
    bad = {*BAD}
    options = {"key": "é{}".format, "on_poison": on_poison, "max_poisoned": 100, **options}
    bench = mapping(lz, lambda n: poisoned() if n in bad else -n, UNITS, **options)

    def expected():
        return [(n, f"é{n}", -n) for n in UNITS if n not in bad]

    bench.run()
    check(opened(bench), expected())
    said = {"skip": "was skipped", "defer": "is not done yet: it is deferred"}[on_poison]
    assert said in opened(bench).with_key("é60").why_not
    said = {"skip": "has no unit with the key", "defer": "or does not exist"}[on_poison]
    assert said in opened(bench).with_key("3").why_not

    bad -= {2, 70}
    if on_poison == "skip":
        job_id = bench.jobs.redo("job", "s", keys=["é2", "é70"])
    else:
        job_id = "job"
        for unit in (2, 70):
            bench.queue.retry("job", unit=unit)
    bench.run(job_id)
    check(opened(bench, job_id), expected())


def test_units_done_past_a_parked_one_are_outputs_too(lz):
    done = []

    def unit(n):
        if n == 3:
            raise ValueError("no")
        done.append(n)
        return -n

    bench = mapping(lz, unit, range(1, 41), concurrency=4, max_attempts=3)
    bench.parked()
    assert max(done) > 3
    check(opened(bench), [(n, str(n), -n) for n in sorted({*done})])
    assert "it is parked. ValueError: no" in opened(bench).with_key("3").why_not


def test_a_pasted_key_is_trimmed_unless_a_unit_has_it_as_it_is(lz):
    keys = ["a", " a ", "b", " c", "d", "d "]
    bench = mapping(lz, lambda k: poisoned() if k == "d " else k, keys, key=str, on_poison="skip")
    bench.run()
    outputs = opened(bench)
    for typed, key in {"a": "a", " a ": " a ", "a ": "a", "\u00a0b\t\n": "b", " c": " c"}.items():
        assert outputs.with_key(typed).row()["output"] == key
    assert "was skipped" in outputs.with_key("d ").why_not
    assert 'no unit with the key "e".' in outputs.with_key(" e ").why_not


def test_steps_loops_and_forks(lz):
    def body(job):
        job.step("step", lambda: {"a": (1, 2)})
        job.loop("loop", lambda n: n + 1, 0, until=lambda n: n == 30, **AUTO)
        job.map("s", abs, range(1, 31))

    (bench := Bench(lz, body)).result()
    fork = bench.jobs.fork("job", "s", unit=20)
    check(opened(bench, fork), [(n, str(n), n) for n in range(1, 20)])
    for job_id in ("job", fork):
        check(opened(bench, job_id, "loop"), [(n, str(n), n) for n in range(1, 31)])
        [row] = opened(bench, job_id, "step").all()
        assert opened(bench, job_id, "step").with_key(row["key"]).row()["output"] == {"a": [1, 2]}


def test_a_page_reads_few_records_and_a_lookup_no_other_output(lz):
    def unit(n):
        return str(n) * 20_000 if n % 100 == 0 else n

    (bench := mapping(lz, unit, range(1, 1501), key="k{}".format)).run()
    outputs = opened(bench)
    with keys_read(bench.store) as asked:
        assert [each.unit for each in outputs.page_after(1000, 10).units] == [*range(1001, 1011)]
    assert len(asked) < 60
    with keys_read(bench.store) as asked:
        assert outputs.with_key("k1400").row()["output"] == unit(1400)
    assert sum("/values/" in key for key in asked) == 1


def test_the_command_gives_one_unit_or_says_why_not(lz):
    bench = mapping(lz, lambda n: {"n": n} if n else poisoned(), [5, 0], key=str, on_poison="skip")
    bench.run()
    done = command(bench, "outputs", "job", "s", "--key", "5", "--flat")
    assert (json.loads(done.stdout), done.stderr) == ({"unit": 1, "key": "5", "n": 5}, "")
    for key, said in {"0": "was skipped", "1": "no unit with", "\udcff": "no unit with"}.items():
        done = command(bench, "outputs", "job", "s", "--key", key, "--format", "csv")
        assert isinstance(done.exception, Refused)
        assert said in str(done.exception)
        assert done.stdout == ""


def test_the_pages_of_a_log_hold_each_line_once(lz):
    options = {"on_poison": "skip", "max_poisoned": 100, **AUTO}
    bench = mapping(lz, lambda n: n if n % 3 else poisoned(), range(40), restless=True, **options)
    bench.run()
    log = bench.log()
    expected = [(str(record["seq"]), record["kind"]) for record in bench.records()]
    forwards = [log_page(log, Definitions(), 5)]
    while forwards[-1].last < forwards[-1].total:
        forwards.append(log_page(log, Definitions(), 5, start=forwards[-1].last + 1))
    backwards = [log_page(log, Definitions(), 5, start=10**6)]
    while backwards[0].first > 1:
        backwards.insert(0, log_page(log, Definitions(), 5, end=backwards[0].first - 1))
    for pages in (forwards, backwards):
        assert len(pages) > 2
        assert [(line.seq, line.kind) for page in pages for line in page.lines] == expected
