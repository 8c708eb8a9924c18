"""A watched task's final failure is kept, and is otherwise just what a stock task's is."""

import datetime
import os
import signal
from decimal import Decimal

import pytest
from cases import long
from celery import chain, chord
from servers import wait_for

# The task, what it does, and the cause of its entry if it gets one.
ENDINGS = [
    ("early", None, None),
    ("early", "value_error", "exception"),
    ("late", "value_error", "exception"),
    ("retrying", "value_error", "exception"),
    ("own", "key_error", "exception"),
    ("early", "unpicklable", "exception"),
    ("early", "reject", "exception"),
    ("early", "segfault", "signal"),
    ("late_once", "segfault", "signal"),
    ("early", "hard_exit", "exit"),
    ("early", "sys_exit", "exit"),
    ("limited", "sleep_long", "timeout"),
    ("expecting", "value_error", None),
    ("early", "ignore", None),
    ("early", "retry_once", None),
]


def seen(tasks, result):
    """All that the caller, the errbacks, the signals and the task itself have seen."""

    def errors(what):
        found = [each["error"] for each in tasks.traced(what, result)]
        # Celery reports a hard time limit a varying number of times.
        return {*found} if "TimeLimitExceeded" in found else found

    return {
        "state": result.state,
        "result": type(result.result).__name__,
        "runs": [(each["retries"], each["headers"]) for each in tasks.runs(result)],
        "errbacks": errors("errback"),
        "signals": errors("task_failure"),
    }


def test_each_ending_is_as_celery_alone_has_it_and_the_failures_are_kept(on_each_broker):
    tasks = on_each_broker
    worker = tasks.start_worker(slots=2)
    pairs = [
        [
            getattr(side, kind).apply_async((action,), link_error=tasks.shop.errback.s())
            for side in (tasks.watched, tasks.shop.stock)
        ]
        for kind, action, _ in ENDINGS
    ]
    kept = {ours.id: cause for (ours, _), (*_, cause) in zip(pairs, ENDINGS, strict=True) if cause}
    wait_for(lambda: {*tasks.listed()} >= {*kept} and all(each.ready() for each in pairs[-1]))
    worker.process.terminate()
    worker.process.wait(60)
    for ours, stock in pairs:
        assert seen(tasks, ours) == seen(tasks, stock)
    assert {each.job_id: each.cause for each in tasks.quarantine.list()} == kept
    assert not tasks.lz.jobs.list()

    stacks = {
        action: tasks.quarantine.show(ours.id).failures[-1].stack
        for (ours, _), (_, action, cause) in zip(pairs, ENDINGS, strict=True)
        if cause
    }
    assert 'raise ValueError("bad input")' in stacks["value_error"]
    assert "ctypes.string_at(0)" in stacks["segfault"]
    assert "time.sleep(300)" in stacks["sleep_long"]


@pytest.mark.parametrize("pool", [long("threads"), long("gevent"), long("solo")])
def test_other_pools_keep_failures_too(tasks, pool):
    if pool == "gevent":
        pytest.importorskip("gevent")
    tasks.start_worker("--pool", pool, slots=3)
    failing = [tasks.watched.retrying.delay("value_error") for _ in range(5)]
    if pool == "gevent":
        failing.append(tasks.watched.limited.delay("sleep_long"))
    assert [tasks.watched.early.delay(None, n).get(60) for n in range(5)] == [*range(5)]
    wait_for(lambda: tasks.listed() == sorted(each.id for each in failing))
    tasks.set("fixed")
    tasks.quarantine.release("retry", tasks.quarantine.list(), spread=0)
    assert [*map(tasks.result, failing)] == [1] * len(failing)


def test_a_revoked_or_expired_task_has_not_failed(tasks):
    tasks.start_worker()
    running = tasks.watched.late.delay("hold")
    wait_for(lambda: tasks.runs(running))
    expired = tasks.watched.early.apply_async(expires=-1)
    running.revoke(terminate=True, signal=signal.SIGKILL)
    wait_for(lambda: running.state == expired.state == "REVOKED")
    tasks.settle()
    assert tasks.listed() == []


def test_a_retry_sends_the_message_whole_under_any_serializer(on_each_broker):
    tasks = on_each_broker
    tasks.given["conf"] |= {"accept_content": ["json", "pickle"], "result_accept_content": ["json"]}
    tasks.start_worker(C_FORCE_ROOT="1")
    value = [Decimal("1.10"), datetime.date(2027, 1, 1), "é" * 50_000]
    options = {"headers": {"tenant": "a"}, "priority": 3, "root_id": "root", "expires": 600}
    sent = {
        chain(
            tasks.watched.retrying.s("value_error", value).set(**options, **how),
            tasks.shop.callback.si(0, name),
        )(): name
        for name, how in {
            "json": {},
            "gzip": {"compression": "gzip"},
            "pickle": {"serializer": "pickle", "compression": "bzip2"},
        }.items()
    }
    wait_for(lambda: len(tasks.listed()) == 3)
    tasks.quarantine.release("retry", tasks.quarantine.list(), spread=0)
    wait_for(lambda: [len(tasks.runs(each.parent)) for each in sent] == [6] * 3)
    wait_for(lambda: len(tasks.listed()) == 3)
    tasks.set("fixed")
    for last in sent:
        tasks.quarantine.retry(last.parent.id)
        assert tasks.result(last) == 0
        runs = tasks.runs(last.parent)
        assert [each["retries"] for each in runs] == [0, 1, 2, 0, 1, 2, 0]
        first, again = runs[0], runs[-1]
        assert again["headers"]["tenant"] == "a"
        assert all(again[name] == first[name] for name in ("value", "delivery", "root"))
    assert tasks.callbacks() == sorted(sent.values())


@pytest.mark.parametrize("in_chain", [False, long(True)])
def test_a_retry_says_that_a_chord_has_failed_and_does_not_count_its_part_again(tasks, in_chain):
    shop = tasks.shop
    tasks.start_worker(slots=2)
    failing = tasks.watched.early.s("value_error").on_error(shop.errback.s())
    task = failing.freeze()
    part = chain(failing, shop.callback.s("link")) if in_chain else failing
    whole = chord([part, shop.stock.early.s("hold")])(shop.callback.s("body"))
    tasks.entry(task)
    [counted] = tasks.redis.client.keys("celery-taskset-meta-*.j")
    warning = tasks.quarantine.patch(task.id, {"args.0": None}, partial=True).warning
    assert "chord has counted it as failed" in warning
    assert "errbacks have been called" in warning
    wait_for(lambda: shop.app.AsyncResult(task.id).state == "SUCCESS")
    assert shop.callback.delay("up", "drain").get(60)
    assert (tasks.redis.client.zcard(counted), whole.state) == (1, "PENDING")
    tasks.set("go")
    wait_for(lambda: whole.state == "FAILURE")
    assert tasks.callbacks() == ["link"] * in_chain


def test_a_task_that_no_worker_knows_or_can_read_is_kept_and_can_go_to_another_queue(
    on_each_broker,
):
    tasks = on_each_broker
    app = tasks.shop.app
    tasks.start_worker()
    unknown = app.send_task("watched.gone", (1,), {"size": 2})
    app.send_task("stock.gone")
    unreadable = tasks.watched.early.apply_async((None, 9), serializer="pickle")
    entry = tasks.entry(unknown)
    assert entry.input == {"args": [1], "kwargs": {"size": 2}}
    assert entry.detail.startswith("NotRegistered")
    wait_for(lambda: unknown.state == "FAILURE")
    assert tasks.entry(unreadable).detail.startswith("ContentDisallowed")
    assert len(tasks.listed()) == 2

    queue = f"pickles-{unknown.id}"
    assert "No worker takes" in tasks.quarantine.retry(unreadable.id, queue=queue).warning
    wait_for(lambda: tasks.lz.jobs.show(unreadable.id).state == "released")
    tasks.given["conf"] |= {"accept_content": ["json", "pickle"]}
    tasks.start_worker("-Q", queue, C_FORCE_ROOT="1")
    assert tasks.result(unreadable) == 9


def test_odd_tasks_and_odd_text_are_kept_and_sent_again_as_they_came(tasks):
    tasks.start_worker()
    odd = os.fsdecode(b"caf\xe9.png")
    headers = {"file": odd, odd: [float("inf")], "long": "x" * 100_000}
    task = tasks.watched.early.apply_async(("value_error", [{odd: odd}]), headers=headers)
    others = [tasks.shop.classy.delay(0), tasks.shop.app.send_task("watched.shared", (0,))]
    with tasks.shop.app.producer_or_acquire() as producer:
        foreign = {"task": "watched.gone", "id": "foreign"}
        producer.publish([[], {}, {"chain": [1]}], routing_key="celery", headers=foreign)
    wait_for(lambda: len(tasks.listed()) == 4)
    for each in others:
        tasks.quarantine.patch(each.id, {"args.0": 2}, partial=True)
        assert tasks.result(each) == 0.5
    assert "caf" in tasks.cli("quarantine", "show", task.id).output
    tasks.quarantine.retry(task.id)
    first, again = wait_for(lambda: len(tasks.runs(task)) == 2 and tasks.runs(task))
    assert (again["value"], again["headers"]) == (first["value"], first["headers"])


def test_messages_that_share_an_id_are_all_kept(tasks):
    tasks.start_worker()
    for value in (1, 2, 2):
        tasks.watched.early.apply_async(("value_error", value), task_id="Nightly report/1")
    wait_for(lambda: sorted(each.attempts for each in tasks.quarantine.list()) == [1, 2])
    for entry in tasks.quarantine.list():
        shown = tasks.quarantine.show("Nightly report/1", token=entry.token)
        assert shown.input["args"] == ["value_error", entry.attempts]
    for _ in range(2):
        tasks.quarantine.dismiss("Nightly report/1")
    assert tasks.listed() == []


@pytest.mark.long
def test_the_first_version_of_celerys_protocol_is_kept_too(tasks):
    tasks.given["conf"] |= {"task_protocol": 1}
    tasks.start_worker()
    task = tasks.watched.retrying.delay("value_error", 3)
    assert tasks.entry(task).input == {"args": ["value_error", 3], "kwargs": {}}
    tasks.quarantine.patch(task.id, {"args.1": 7}, partial=True)
    assert (tasks.result(task), tasks.runs(task)[-1]["retries"]) == (7, 0)
