"""Watching never hurts a healthy task, and a released message is never sent twice."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import pytest
from servers import Redis, wait_for

from lazaretto.celery_internals import broker
from lazaretto.errors import Refused
from lazaretto.worker.ipc.folder import WorkerFolder
from lazaretto.worker.ipc.task_files import Report, TaskRun
from lazaretto.worker.main import task_watcher


def test_a_healthy_task_costs_no_request_of_the_store_or_redis(tasks, proxy):
    tasks.others.append(ours := Redis(tasks.folder / "ours"))
    tasks.given["conf"] = {"lazaretto_redis_url": ours.url}
    tasks.start_settled_worker()
    ours.client.config_resetstat()
    proxy.requests.clear()
    results = [tasks.shop.nothing.apply_async(ignore_result=True) for _ in range(1500)]
    tasks.drain()
    # Supervisors look now and then, however many tasks there are.
    assert sum(each["calls"] for each in ours.client.info("commandstats").values()) < len(results)
    assert len(proxy.requests) < len(results) / 10
    assert not [*tasks.dispatcher.catalog.ids("jobs")]


def test_without_the_store_tasks_run_as_they_would_and_their_failures_wait(tasks, proxy):
    tasks.start_settled_worker(slots=2)
    proxy.fault = lambda method, path: "down"
    failing = [tasks.watched.early.delay("value_error", n) for n in range(5)]
    crashing = tasks.watched.late.delay("segfault", times=1)
    assert [tasks.watched.late.delay(None, n).get(60) for n in range(20)] == [*range(20)]
    assert crashing.get(60) == 1
    assert len(tasks.waiting()) >= 5
    proxy.fault = lambda method, path: None
    wait_for(lambda: tasks.listed() == sorted(each.id for each in failing))


@pytest.mark.long
def test_without_redis_tasks_run_as_they_would_and_their_failures_are_stored(tasks):
    tasks.others.append(ours := Redis(tasks.folder / "ours"))
    tasks.given["conf"] = {"lazaretto_redis_url": ours.url}
    tasks.start_settled_worker()
    ours.kill()
    failing = tasks.watched.early.delay("value_error")
    assert tasks.watched.late.delay("segfault", times=1).get(60) == 1
    assert tasks.entry(failing).cause == "exception"
    ours.start()
    wait_for(tasks.dispatcher.rebuild.complete)
    wait_for(lambda: tasks.listed() == [failing.id])


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_that_ends_without_the_store_leaves_its_failures_to_others(tasks, proxy, number):
    worker = tasks.start_settled_worker()
    proxy.fault = lambda method, path: "down"
    failing = [tasks.watched.early.delay("value_error", n) for n in range(10, 40)]
    wait_for(lambda: len(tasks.waiting()) == 30)
    worker.process.send_signal(number)
    wait_for(lambda: not [*tasks.folder.glob("lazaretto-worker-*")])
    proxy.fault = lambda method, path: None
    tasks.start_worker()
    wait_for(lambda: tasks.listed() == sorted(each.id for each in failing))


@pytest.mark.long
def test_the_next_worker_on_a_machine_stores_what_a_killed_one_has_left(tasks, proxy):
    tasks.given["lease_seconds"] = 60
    worker = tasks.start_settled_worker()
    proxy.fault = lambda method, path: "down"
    failed, running = tasks.watched.early.delay("value_error"), tasks.watched.early.delay("hold")
    wait_for(lambda: tasks.runs(running) and not tasks.redis.client.hlen("unacked"))
    worker.kill()
    proxy.fault = lambda method, path: None
    tasks.start_worker()
    assert (tasks.entry(failed).cause, tasks.entry(running).cause) == ("exception", "worker_lost")


def test_failures_wait_in_bounded_room_and_a_dropped_one_is_logged(tmp_path, caplog):
    (folder := WorkerFolder(tmp_path)).set_up()
    backlog = task_watcher.Backlog(folder)
    message = broker.Received(bytes(40_000), None, None, {}, {}, "", "")

    def fail(*names):
        for name in names:
            backlog.add(Report("failed", TaskRun(name, name, "mail.send", message)))

    with patch.object(task_watcher, "MOST_WAITING_BYTES", 100_000):
        fail("a", "b", "c", "d")
        assert len(folder.tokens("failed")) == 3
        (tmp_path / "failed" / min(folder.tokens("failed"))).unlink()
        fail("e")
    assert sorted(name[-1] for name in folder.tokens("failed")) == ["b", "c", "e"]
    assert caplog.messages == [
        "The failure of task 'd' ('mail.send') is dropped, and will not be in quarantine: 3 "
        "earlier ones are waiting for the store"
    ]


@pytest.mark.long
def test_a_burst_is_one_group_and_one_alert(tasks, hook):
    count = 1000
    tasks.start_worker(slots=2)
    for number in range(count):
        tasks.shop.login.delay("ann", str(number))
    wait_for(lambda: [group.count for group in tasks.quarantine.groups()] == [count], 110)
    wait_for(lambda: hook.calls and not tasks.dispatcher.index.news(1))
    assert "tasks are in quarantine so far: watched.login" in hook.calls[0][1]["text"]
    wait_for(lambda: not tasks.redis.client.keys("*:burst:*"))
    assert len(hook.calls) == 1


def test_of_many_who_release_a_task_at_once_one_sends_it(tasks):
    tasks.start_worker()
    task = tasks.watched.early.apply_async(("value_error",), link=tasks.shop.callback.s())
    token = tasks.entry(task).token
    tasks.set("fixed")

    def retry(_):
        with suppress(Refused):
            return tasks.quarantine.retry(task.id, token=token)

    with ThreadPoolExecutor(6) as threads:
        assert sum(map(bool, threads.map(retry, range(6)))) == 1
    assert tasks.result(task) == 1
    wait_for(tasks.callbacks)
    tasks.drain()
    assert (len(tasks.runs(task)), tasks.callbacks()) == (2, ["after"])


@pytest.mark.long
def test_a_release_that_is_killed_while_it_sends_is_not_sent_again_unasked(tasks):
    tasks.start_worker()
    task = tasks.watched.early.delay("value_error")
    tasks.entry(task)
    tasks.set("fixed")
    tasks.workers[0].kill()
    tasks.cli_process("quarantine", "retry", task.id, expect=-9, SHOP_DIES_SENDING="1")
    tasks.start_worker()
    assert tasks.entry(task).cause == "outcome_unknown"
    assert len(tasks.runs(task)) == 2
    assert tasks.quarantine.select("retry") == []
