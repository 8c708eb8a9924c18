"""Loops, reviews, delegation, budgets, migrations, forks and the audit trail."""

import hashlib
import random
from contextlib import suppress

import pytest
from inline import Bench
from pydantic import BaseModel

from lazaretto import (
    Cost,
    Fail,
    Governance,
    LazarettoError,
    RetryLater,
    UnitFailed,
    current_unit,
    sources,
)
from lazaretto.model import records
from lazaretto.storage.log.reader import LogReader
from lazaretto.worker.in_process import InProcessWorker

AUTO = {"checkpoint": "auto", "checkpoint_after": Cost(ms=10**7)}
GOVERNED = Governance("examiner", "2", "policy-7", "rules-9")


def kinds(bench, job="job"):
    return [record["kind"] for record in bench.jobs.log(job)]


def finished(bench, job_id):
    InProcessWorker(bench.catalog, bench.task.app).drive(job_id)
    return bench.jobs.show(job_id)


def talk(messages: list[str]) -> list[str]:
    messages.append(random.Random(len(messages)).randbytes(500).hex())
    return messages


@pytest.mark.parametrize("options", [{}, AUTO])
@pytest.mark.parametrize("restless", [False, True])
def test_a_loop_goes_on_from_its_last_state(lz, restless, options):
    bench = Bench(
        lz,
        lambda job: job.loop("t", talk, [], until=lambda m: len(m) == 9),
        restless=restless,
        **options,
    )
    expected = []
    assert bench.result() == [talk(expected) for _ in range(9)][-1]
    assert [len(row["output"]) for row in bench.jobs.outputs("job", "t")] == [*range(1, 10)]


def test_a_growing_conversation_takes_little_room_and_few_reads_to_resume(lz):
    def room(turns):
        def body(job):
            return len(job.loop("t", talk, [], until=lambda m: len(m) == turns, max_turns=turns))

        bench = Bench(lz, body, name=f"job{turns}")
        assert bench.result() == turns
        return bench, sum(len(data) for _, data in bench.store.objects())

    (_, small), (bench, large) = room(127), room(511)
    assert large < 6 * small, "the square would be 16 times"
    store, read = bench.store, []
    get, store.get = store.get, lambda key: read.append(key) or get(key)
    assert len(bench.jobs.show("job").last_output) > 0
    assert sum("/values/" in key for key in read) <= 9


def test_a_loop_that_never_ends_is_parked_and_goes_on_when_allowed_more(lz):
    options = {}
    bench = Bench(lz, lambda job: job.loop("t", lambda n: n + 1, 0, lambda n: n == 120, **options))
    assert "has had its 100 turns" in bench.parked().detail
    options["max_turns"] = 200
    bench.queue.retry("job")
    assert (bench.result(), bench.run().units_done) == (120, 120)


def test_a_rejected_turn_is_evidence_and_is_not_resumed_from(lz):
    outputs = iter([1, -5, -6, -7, 3])

    def body(job):
        return job.loop("t", lambda n: next(outputs), 0, lambda n: n == 3, verify=lambda n: n > 0)

    bench = Bench(lz, body, on_poison="skip")
    entry = bench.parked()
    assert (entry.input, [each.output for each in entry.failures]) == (1, [-5, -6, -7])
    assert (bench.run().current_stage, bench.run().last_output) == ("t", 1)
    bench.queue.supply("job", 2)
    assert bench.result() == 3


@pytest.mark.parametrize("error", [ValueError, ConnectionError, RetryLater])
def test_a_unit_that_is_not_idempotent_runs_again_only_when_asked(lz, error):
    calls = []

    def pay():
        calls.append(kinds(bench)[-1])
        if len(calls) == 1:
            raise error

    bench = Bench(lz, lambda job: job.step("pay", pay, idempotent=False), transient=ConnectionError)
    if error is not RetryLater:
        assert (bench.parked().attempts, calls) == (1, ["intent"])
        bench.queue.retry("job")
    assert (bench.result(), calls) == (None, ["intent"] * 2)


@pytest.mark.parametrize("options", [{}, AUTO | {"checkpoint_after": Cost(usd=99)}])
def test_a_job_pauses_each_time_that_its_budget_is_spent(lz, options):
    bench = Bench(
        lz,
        lambda job: sum(job.map("m", int, range(10), cost=Cost(usd=0.25))),
        max_cost_usd=1,
        **options,
    )
    for done in (4, 8):
        report = bench.run()
        assert (report.state, report.units_done, "max_cost_usd" in report.why) == (
            "paused",
            done,
            True,
        )
        bench.jobs.resume("job")
    assert (bench.result(), bench.run().usd) == (45, 2.5)


class Verdict(BaseModel):
    approved: bool


@pytest.mark.parametrize("with_code", [True, False])
def test_a_review_takes_one_answer_of_the_right_type(lz, with_code):
    bench = Bench(lz, lambda job: job.review("sign", {"sum": 5}, returns=Verdict).approved)
    reviews = bench.client.acting_as("ann").reviews
    assert (bench.run().state, bench.run().current_stage) == ("waiting", "sign")
    [review] = reviews.list()
    assert (review.payload, review.answer_schema["required"]) == ({"sum": 5}, ["approved"])
    if with_code:
        with pytest.raises(LazarettoError, match="approved: Field required"):
            reviews.answer("job", {})
    else:
        assert not bench.client_without_code.reviews.answer("job", {}).checked
        assert bench.run().state == "waiting"
        assert "approved: Field required" in reviews.list()[0].refused
    with pytest.raises(LazarettoError, match="no such review"):
        reviews.answer("job", {"approved": False}, stage="other")
    bench.jobs.pause("job")
    reviews.answer("job", {"approved": True})
    with pytest.raises(LazarettoError, match="answer, by ann"):
        reviews.answer("job", {"approved": False})
    bench.jobs.resume("job")
    assert (bench.result(), reviews.list()) == (True, [])


def test_a_review_that_times_out_gives_its_default(lz):
    options = {"timeout": 60}
    bench = Bench(lz, lambda job: job.review("sign", None, returns=Verdict, **options).approved)
    assert "timeout= and default= together" in bench.parked().detail
    options["default"] = Verdict(approved=False)
    bench.queue.retry("job")
    assert bench.result() is False


def family(lz, ran, **options):
    @lz.job(name="child", **options)
    def child(job, n: int) -> Verdict:
        def work():
            ran.append(n)
            current_unit().spent(usd=1)
            current_unit().decided("ok", inputs=n)
            if n < 0:
                raise Fail("negative")
            return 1 // n

        return Verdict(approved=job.step("a", work) + job.step("b", int) > 0)

    return child


@pytest.mark.parametrize(
    ("options", "checkpoints"),
    [
        ({"steps": 2}, None),
        ({"steps": 5, "uses_tools": True}, 1),
        ({"steps": 6, "uses_tools": True}, 2),
        ({"steps": 3}, 2),
        ({}, 2),
    ],
)
def test_delegation_is_routed_by_risk(lz, options, checkpoints):
    child = family(lz, ran := [], checkpoint_after=Cost(ms=10**7, usd=9))

    def body(job):
        found = [
            job.delegate("one", child, 1, **options),
            *job.delegate_map("many", child, [2, 1], **options),
        ]
        return [each.approved for each in found]

    bench = Bench(lz, body, restless=checkpoints is None)
    assert (bench.result(), ran, bench.run().usd) == ([True, False, True], [1, 2, 1], 3)
    children = [each.id for each in bench.jobs.list() if each.id != "job"]
    assert [kinds(bench, each).count("checkpoint") for each in children] == [checkpoints] * (
        3 if checkpoints else 0
    )
    assert sum(each.kind == "decision" for each in bench.jobs.audit("job").trace) == 3


@pytest.mark.parametrize("options", [{}, {"steps": 1}])
def test_a_failed_child_raises_in_its_parent_on_every_resume(lz, options):
    child = family(lz, ran := [])

    def body(job):
        try:
            job.delegate_map("many", child, [1, -1], **options)
        except UnitFailed as error:
            return [*job.map("later", str, [error, error])]

    assert "failed: negative" in Bench(lz, body, restless=True).result()[1]
    assert ran == [1, -1]


def test_a_parked_child_shows_on_its_parent_and_is_cancelled_with_it(lz):
    child = family(lz, [])
    bench = Bench(lz, lambda job: job.delegate_map("many", child, [1, 0]))
    report = bench.run()
    [entry] = report.quarantine
    assert (report.state, report.stuck, report.progress.done) == ("waiting", True, 1)
    assert bench.jobs.show(entry.job_id).parent == "job"
    bench.jobs.cancel("job")
    assert (bench.run().state, bench.jobs.show(entry.job_id).state) == ("cancelled", "cancelled")


def test_a_child_with_side_effects_is_not_run_inline(lz):
    @lz.job
    def child(job):
        job.step("pay", pytest.fail, idempotent=False)

    assert (
        "uses_tools=True"
        in Bench(lz, lambda job: job.delegate("d", child, steps=1)).parked().detail
    )


def test_stages_may_be_added_removed_and_reordered(lz):
    ran, names = [], ["a", "b", "c", "stop"]

    def body(job):
        return [
            job.step(
                n, lambda n: ran.append(n) or ({"stop": 0}.get(n, 1) ** -1 and n), n, max_attempts=1
            )
            for n in names
        ]

    bench = Bench(lz, body)
    bench.parked()
    names[:] = ["c", "new", "a"]
    bench.queue.retry("job")
    assert (bench.result(), ran) == (names, ["a", "b", "c", "stop", "new"])


def test_an_output_of_an_old_shape_parks_until_it_has_a_migration(lz):
    options = {}

    def body(job):
        [verdict] = job.map("old", lambda n: {"ok": "yes"}, [1], **options)
        return job.review("r", None) and verdict.approved

    bench = Bench(lz, body)
    bench.run()
    options["returns"] = Verdict
    bench.reviews.answer("job", True)
    entry = bench.parked()
    assert (entry.cause, entry.stage) == ("rejected", "old")
    assert "{ok: str}" in entry.detail and "Verdict {approved: bool}" in entry.detail
    options["migrate"] = lambda old: {"approved": old["ok"] == "yes"}
    bench.queue.retry("job")
    assert bench.result() is True


def pipeline(lz, ran, items, **options):
    def unit(item) -> int:
        ran.append((current_unit().stage, int(item)))
        current_unit().decided("kept", inputs={"n": item})
        return int(item)

    def body(job):
        first = job.map("a", unit, items, **options)
        return [*job.map("b", unit, first, **options)]

    return Bench(lz, body, governance=GOVERNED)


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


def test_every_checkpoint_carries_the_governance_and_the_audit_finds_a_forged_one(lz):
    bench = pipeline(lz, [], [1, 2])
    bench.result()
    saved = [record for record in bench.jobs.log("job") if record["kind"] == "checkpoint"]
    assert [record["audit"]["governance"] for record in saved] == [vars(GOVERNED)] * 6
    fork = bench.jobs.fork("job", "b", reason="what if")
    finished(bench, fork)
    audit = bench.jobs.audit("job")
    made = [each for each in audit.trace if each.kind == "decision"]
    assert [(each.job_id, each.stage) for each in made] == [("job", s) for s in "aabb"] + [
        (fork, "b")
    ] * 2
    assert made[0].detail["inputs_sha256"] == hashlib.sha256(b'{"n":1}').hexdigest()
    assert audit.intact

    store, slot = bench.store, LogReader(None, "job").slot(3)
    forged = records.wrap(records.body_of(store.get(slot)).replace(b"kept", b"lost"))
    store.delete(slot)
    store.create(slot, forged)
    assert bench.jobs.audit("job").chains[0].problems == [
        "Record 4 does not follow from record 3 as that is now."
    ]


@pytest.mark.parametrize(
    "say",
    [
        lambda unit: unit.decided("", inputs=1),
        lambda unit: unit.accessed(" ", "read", []),
        lambda unit: unit.accessed("db", "peek", []),
        lambda unit: unit.accessed("db", "read", None),
    ],
)
def test_an_incomplete_audit_record_is_refused_before_it_is_written(lz, say):
    bench = Bench(lz, lambda job: job.step("s", lambda: say(current_unit())), governance=GOVERNED)
    assert ("is incomplete" in bench.parked().detail, "checkpoint" in kinds(bench)) == (True, False)
    with pytest.raises(LazarettoError, match="policy_version"):
        Governance("agent", "1", "", "rules")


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


def test_an_answer_is_kept_when_a_deploy_puts_another_review_first(lz):
    names = ["boss"]
    bench = Bench(lz, lambda job: [job.review(name, None) for name in names])
    for answer in ("by boss", "by legal"):
        bench.run()
        names[:] = ["legal", "boss"] if answer == "by boss" else names
        bench.client_without_code.reviews.answer("job", answer)
    assert bench.result() == ["by legal", "by boss"]


def test_a_state_that_repeats_is_still_quick_to_read(lz):
    turns = []

    def poll(state):
        turns.append(1)
        return state if len(turns) % 2 else talk(state)

    bench = Bench(
        lz, lambda job: len(job.loop("t", poll, [], lambda _: len(turns) > 420, max_turns=500))
    )
    assert (bench.result(), bench.jobs.audit("job").intact) == (210, True)


@pytest.mark.parametrize("options", [{}, {"steps": 1}])
def test_a_delegation_that_is_not_idempotent_has_its_child_keep_to_that(lz, options):
    child = family(lz, ran := [])
    report = Bench(lz, lambda job: job.delegate("d", child, 0, idempotent=False, **options)).run()
    assert (report.stuck, ran) == (True, [0])


def test_a_budget_counts_failed_calls_and_is_shared_out_to_children(lz):
    options = {"cost": Cost(usd=1), "verify": bool, "max_attempts": 9}
    report = Bench(lz, lambda job: job.step("s", int, **options), max_cost_usd=2).run()
    assert (report.state, report.usd) == ("paused", 2)

    child = family(lz, [])
    bench = Bench(
        lz, lambda job: len(job.delegate_map("d", child, [1, 1])), name="p", max_cost_usd=1.5
    )
    assert bench.run().state == "paused"
    bench.jobs.resume("job")
    assert (bench.result(), bench.run().usd) == (2, 2)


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


def test_the_decision_that_ends_a_job_is_in_its_audit(lz):
    def deny():
        current_unit().decided("denied", inputs=None)
        raise Fail("denied")

    bench = Bench(lz, lambda job: job.step("check", deny), governance=GOVERNED)
    bench.run()
    [made] = [each for each in bench.jobs.audit("job").trace if each.kind == "decision"]
    assert (made.stage, made.governance) == ("check", vars(GOVERNED))
