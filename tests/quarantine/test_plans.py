"""What an action covers, warns of and leaves out is decided once, for every face."""

import pytest
from inline import Bench, poisoned

from lazaretto import Poison, sources
from lazaretto.errors import Refused, UsageError
from lazaretto.formatting.records import describe
from lazaretto.model import events as ev
from lazaretto.quarantine.actions import Options, carry_out_requests
from lazaretto.quarantine.plan import (
    plan_for_entries,
    plan_for_entries_of_job,
    plan_for_job,
    plan_for_jobs,
)
from lazaretto.quarantine.selection import Selection
from lazaretto.storage.log.writer import Log
from lazaretto.tasks.definition import local_owner

ROW = {"amount": "n/a", "name": "Ann", "line1": "a", "address": {"city": "Bren", "zip": "3000"}}


def with_jobs(bench, *ids):
    for job_id in ids:
        bench.catalog.create(ev.Created(id=job_id, task=bench.task.name), "test")
        bench.run(job_id)


def test_a_retry_of_deferred_units_is_one_record_and_one_run_in_their_order(lz):
    bad, calls = {2, 4}, []

    def unit(number):
        calls.append(number)
        return poisoned() if number in bad else number

    bench = Bench(lz, lambda job: job.map("m", unit, range(1, 6), on_poison="defer"))
    bench.run()
    bad.clear()
    calls.clear()
    before = len(bench.records("claimed"))
    assert bench.queue.retry("job").unit == 2
    assert (bench.result(), calls) == ([1, 2, 3, 4, 5], [2, 4])
    assert (len(bench.records("action")), len(bench.records("claimed")) - before) == (1, 1)


def test_a_jobs_whole_id_selects_no_job_whose_id_only_begins_with_it(lz):
    bench = Bench(lz, lambda job: len(job.map("m", poisoned, range(2), on_poison="defer")))
    with_jobs(bench, "batch-7", "batch-70")
    assert len(bench.queue.list(job="batch-7")) == 4
    assert [group.count for group in bench.queue.groups(job_id="batch-7")] == [2]
    assert bench.queue.list(job_id="batch") == []
    bench.queue.release("skip", bench.queue.select("skip", job_id="batch-7"))
    assert {entry.job_id for entry in bench.queue.list()} == {"batch-70"}


def park_as_unknown(bench, job_id):
    """Leave what a crash in a unit that must not run twice leaves."""
    log = bench.catalog.create(ev.Created(id=job_id, task=bench.task.name), "test")
    log.append(ev.Claimed(owner=local_owner(log)))
    place = ev.Place(part="unit", stage="pay", unit=1, key="1")
    failure = {"cause": "outcome_unknown", "verdict": "park", "fingerprint": "f" * 12}
    log.append(ev.Failure(place=place, evidence=ev.Evidence(detail="lost"), **failure))


def test_no_selection_retries_a_unit_that_may_have_had_its_effect(lz):
    bench = Bench(lz, lambda job: job.step("pay", poisoned))
    bench.run()
    queue = bench.queue
    park_as_unknown(bench, "paid-1")
    assert [each.job_id for each in queue.select("retry")] == ["job"]
    assert queue.select("retry", cause="outcome_unknown") == []
    park_as_unknown(bench, "paid-2")
    ticked = {entry.token: entry.job_id for entry in queue.list()}
    for chosen in (Selection(), Selection(tokens=ticked)):
        plan = plan_for_entries(bench.queue._operator, "retry", chosen, Options())
        assert "retry 1 entry" in plan.question and "leaves out 2 entries" in plan.question
    results = queue.release("retry", queue.list())
    assert [bool(each.refused) for each in results] == [False, True, True]
    assert len(queue.select("skip")) == 2
    alone = plan_for_entries_of_job(bench.queue._operator, "retry", Selection("paid-1"), Options())
    assert alone.must_confirm and "may have had its effect" in alone.question
    assert queue.retry("paid-1").state == "queued"


def test_a_plan_acts_on_what_it_showed_and_on_nothing_that_came_later(lz):
    bench = Bench(lz, lambda job: job.step("s", poisoned))
    with_jobs(bench, "a", "b")
    plan = plan_for_entries(bench.queue._operator, "skip", Selection(), Options())
    bench.queue.retry("a")
    with_jobs(bench, "c")
    bench.run("a")
    assert [(e.job_id, bool(e.refused)) for e in plan.carry_out()] == [("a", True), ("b", False)]
    assert {entry.job_id for entry in bench.queue.list()} == {"a", "c"}
    for chosen in (Selection(tokens={}), Selection(task="other")):
        assert (
            plan_for_entries(bench.queue._operator, "cancel", chosen, Options()).carry_out() == []
        )
    assert (
        plan_for_jobs(bench.queue._operator, "cancel", Selection(ids=[]), Options()).carry_out()
        == []
    )
    with pytest.raises(UsageError, match="must be one of"):
        bench.queue.release("pause", bench.queue.list())


@pytest.mark.parametrize("move", ["retry", "resume"])
def test_a_job_that_was_sent_to_a_mistyped_queue_can_be_moved_again(lz, move):
    bench = Bench(lz, lambda job: job.step("s", poisoned))
    bench.run()
    assert "big-memroy" in bench.queue.retry("job", queue="big-memroy").warning
    getattr(bench.queue if move == "retry" else bench.jobs, move)("job", queue=" big-memory ")
    assert (bench.jobs.show("job").queue, bench.jobs.show("job").state) == ("big-memory", "queued")
    bench.jobs.pause("job")
    with pytest.raises(Refused, match="not in quarantine"):
        bench.queue.retry("job", queue="celery")
    bench.jobs.cancel("job")  # Its errbacks have yet to be sent, by a worker.
    bench.jobs.resume("job", queue="celery")
    assert (bench.log().state.queue, bench.run().state) == ("celery", "cancelled")


def test_a_queue_of_spaces_moves_nothing(lz):
    bench = Bench(lz, lambda job: job.step("s", poisoned))
    bench.run()
    assert (bench.queue.retry("job", queue=" ").warning, bench.log().state.queue) == ("", None)


def test_a_patch_names_what_it_drops_and_the_original_input_can_be_used_again(lz):
    seen = []
    bench = Bench(lz, lambda job: job.map("m", lambda row: seen.append(row) or poisoned(), [ROW]))
    bench.run()
    plan = plan_for_entries_of_job(
        bench.queue._operator, "patch", Selection("job"), Options(value={"amount": 5})
    )
    assert (
        plan.must_confirm
        and "drops these fields of the input: name, line1, address" in plan.question
    )
    whole = Options(value=ROW | {"amount": 5})
    assert not plan_for_entries_of_job(
        bench.queue._operator, "patch", Selection("job"), whole
    ).must_confirm
    plan.carry_out()
    bench.run()
    bench.queue.retry("job")
    bench.run()
    bench.queue.retry("job", original=True)
    assert bench.parked().changes == []
    assert "original input" in describe(bench.records("action")[-1])
    bench.queue.patch("job", {"amount": 6}, partial=True)
    bench.run()
    assert seen == [ROW, {"amount": 5}, {"amount": 5}, ROW, ROW | {"amount": 6}]


@pytest.mark.parametrize("has_code", [True, False])
@pytest.mark.parametrize(
    ("fields", "partial", "meant"),
    [
        ({"amuont": 5}, True, "amount"),
        ({"nmae": "Bo"}, True, "name"),
        ({"address.cty": "Bern"}, True, "address.city"),
        ({"ammount": 5, "name": "Ann"}, False, "amount"),
        ({"amounts": [5], "amount": 5}, True, None),
        ({"line2": "b"}, True, None),
        ({"currency": "CHF"}, True, None),
        # The unit's error names it, so it is the input that has the slip.
        ({"names": "Ann"}, True, None),
    ],
)
def test_a_misspelt_field_fails_the_dry_run_and_a_new_one_is_pointed_out(
    lz, has_code, fields, partial, meant
):
    def unit(row):
        raise Poison("There are no 'names'.")

    bench = Bench(lz, lambda job: job.map("m", unit, [ROW]))
    bench.run()
    queue = (bench.client if has_code else bench.client_without_code).quarantine
    if meant:
        with pytest.raises(Refused, match=f'Did you mean "{meant}"'):
            queue.patch("job", fields, partial=partial, dry_run=True)
    else:
        assert next(iter(fields)) in queue.patch("job", fields, partial=partial).warning


def test_a_rows_column_may_still_be_patched_in_another_spelling(lz, write):
    path = write("Unit Price\noops\n")
    bench = Bench(lz, lambda job: job.map("m", lambda r: float(r["Unit Price"]), sources.csv(path)))
    bench.run()
    bench.queue.patch("job", {"unit price": 2}, partial=True)
    assert bench.result() == [2.0]


def family(lz, kind):
    """A job that waits for two others, which no worker has started."""
    member = lz.job(member_job)
    bodies = {
        "shards": lambda job: sum(job.map("m", abs, [1, 2], shards=2)),
        "children": lambda job: sum(job.delegate_map("m", member, [1, 2])),
    }
    bench = Bench(lz, bodies[kind])
    log = bench.log()
    bench.task._definition.run_here(log, bench._hooks())
    return bench, log.state.open_children


def member_job(job, number):
    return job.step("s", abs, number)


@pytest.mark.parametrize("kind", ["shards", "children"])
def test_pause_and_resume_reach_shards_and_children_alike(lz, kind):
    bench, members = family(lz, kind)

    def states():
        return [bench.jobs.show(each).state for each in ("job", *members)]

    bench.jobs.pause("job")
    assert states() == ["paused"] * 3
    bench.jobs.resume("job")
    assert states() == ["queued"] * 3
    for each in members:
        bench.jobs.pause(each)
    bench.jobs.resume("job")
    assert states() == ["queued"] * 3
    with pytest.raises(Refused, match="not paused"):
        bench.jobs.resume("job")
    for verb in ("pause", "resume"):
        assert not any(e.refused for e in bench.jobs.steer(verb, bench.jobs.select(verb)))
    assert bench.result() == 3


@pytest.mark.parametrize("kind", ["shards", "children"])
def test_a_pause_that_was_asked_for_before_they_were_started_reaches_them(lz, kind):
    bench, members = family(lz, kind)
    bench.catalog.inbox.leave("job", ev.Action(action="pause", who="ann", request="1"))
    for each in ("job", *members):
        carry_out_requests(Log(bench.store, each, "test").load(), bench.catalog.inbox)
    assert [bench.jobs.show(each).state for each in ("job", *members)] == ["paused"] * 3


@pytest.mark.parametrize(("kind", "told"), [("shards", "whole job"), ("children", "then fails")])
def test_a_cancel_of_a_shard_or_child_says_what_else_it_ends(lz, kind, told):
    bench, members = family(lz, kind)
    plan = plan_for_job(bench.queue._operator, "cancel", members[0], Options())
    assert plan.must_confirm and told in plan.question
    [done] = plan.carry_out()
    assert (done.job_id, done.state) == ("job" if kind == "shards" else members[0], "cancelled")
