"""A fork redoes only what follows its starting point, and changes no original."""

from contextlib import suppress

import pytest
from agent_jobs import family, finished, pipeline, talk
from inline import AUTO, Bench

from lazaretto import Fail, LazarettoError, UnitFailed, sources
from lazaretto.storage.log.reader import LogReader


@pytest.mark.parametrize("options", [{}, AUTO, {"concurrency": 3}, {"shards": 2}], ids=str)
@pytest.mark.parametrize(("stage", "unit"), [("a", 1), ("a", 13), ("b", 1), ("b", 20)])
@pytest.mark.parametrize("replace", [False, True])
def test_a_fork_redoes_only_what_follows_and_outlives_its_original(
    lz, tmp_path, options, stage, unit, replace
):
    (tmp_path / "in").write_text("\n".join(map(str, range(1, 21))))
    bench = pipeline(lz, ran := [], sources.lines(tmp_path / "in"), **options)
    bench.result()
    log = [*bench.jobs.log("job")]
    ran.clear()
    fork = bench.jobs.fork("job", stage, unit=unit, **{"output": 99} if replace else {})
    assert [*bench.jobs.log("job")] == log
    for job_id in {*bench.catalog.ids("jobs")} - {fork}:
        LogReader(bench.store, job_id).erase()
    result = [99 if replace and n == unit else n for n in range(1, 21)]
    assert finished(bench, fork).result == result
    redone = [(stage, n) for n in range(unit + replace, 21)] + [("b", n) for n in result] * (
        stage == "a"
    )
    assert sorted(ran) == sorted(redone)
    audit = bench.jobs.audit(fork)
    assert (audit.intact, sum(each.kind == "decision" for each in audit.trace)) == (
        True,
        40 - replace,
    )


def test_a_fork_may_replace_a_turn_an_answer_or_a_childs_result(lz):
    child = family(lz, ran := [])

    def body(job):
        turns = job.loop("t", talk, [], lambda messages: len(messages) >= 6)
        return (
            len(turns),
            job.review("r", None, timeout=1, default="no"),
            job.delegate_map("d", child, [1, 2, 3]),
        )

    bench = Bench(lz, body)
    results = [{"approved": n == 1} for n in (1, 2, 3)]
    assert bench.result() == [6, "no", results]
    assert finished(bench, bench.jobs.fork("job", "t", unit=5, output=[""] * 9)).result[0] == 9
    assert finished(bench, bench.jobs.fork("job", "t", unit=4)).result == bench.result()
    assert finished(bench, bench.jobs.fork("job", "r", output="yes")).result[1] == "yes"
    ran.clear()
    fork = bench.jobs.fork("job", "d", unit=2, output={"approved": True})
    assert (finished(bench, fork).result[2], ran) == ([results[0], results[0], results[2]], [3])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"stage": "z"}, "Its stages: a, b"),
        ({"stage": "a", "unit": 4}, "from unit 1 to 3"),
        ({"stage": "a", "output": "x"}, "does not fit int"),
    ],
)
def test_a_fork_that_is_refused_leaves_nothing(lz, given, message):
    bench = pipeline(lz, [], [1, 2, 3])
    bench.result()
    before = bench.store.objects()
    bench.jobs.fork("job", "b", output=1, dry_run=True)
    with pytest.raises(LazarettoError, match=message):
        bench.jobs.fork("job", **given)
    assert bench.store.objects() == before


def test_a_job_is_shown_as_it_was_at_any_record(lz):
    bench = pipeline(lz, [], range(1, 301))
    bench.result()
    then = bench.jobs.show("job", at=310)
    assert (then.state, then.finished_stages, then.current_stage) == ("running", ["a"], "b")
    assert (then.units_done, then.last_output, then.result) == (307, 7, None)
    with pytest.raises(LazarettoError, match="records 1 to 606"):
        bench.jobs.show("job", at=607)


def test_a_fork_meets_what_its_original_had_caught_and_can_begin_where_that_failed(lz):
    ran = []

    def stop():
        raise Fail("no")

    def body(job):
        with suppress(UnitFailed):
            job.step(
                "pay", lambda: ran.append("pay") or 1 // 0, idempotent=False, on_poison="raise"
            )
        job.step("mail", ran.append, "mail")
        job.step("end", stop)

    bench = Bench(lz, body)
    assert bench.run().state == "failed"
    for stage, redone in {"end": [], "mail": ["mail"], "pay": ["pay", "mail"]}.items():
        ran.clear()
        assert (finished(bench, bench.jobs.fork("job", stage)).why, ran) == ("no", redone)


def test_a_fork_goes_by_the_order_of_the_code_after_a_deploy(lz):
    ran, names = [], ["a", "c"]

    def body(job):
        for name in names:
            job.step(name, ran.append, name)
        job.review("r", None)

    bench = Bench(lz, body)
    bench.run()
    names.insert(1, "b")
    bench.reviews.answer("job", True)
    bench.result()
    for stage, redone in {"c": ["c"], "b": ["b", "c"]}.items():
        ran.clear()
        finished(bench, bench.jobs.fork("job", stage))
        assert ran == redone


def test_a_unit_that_a_fork_defers_is_found_again(lz):
    bad = []
    bench = Bench(
        lz,
        lambda job: [*job.map("m", lambda n: n // (n not in bad), [*range(1, 13)])],
        on_poison="defer",
        **AUTO,
    )
    bench.result()
    bad.append(5)
    fork = bench.jobs.fork("job", "m", unit=5)
    assert finished(bench, fork).state == "quarantined"
    bad.clear()
    bench.queue.retry(fork)
    assert finished(bench, fork).result == [*range(1, 13)]
