"""A watched task that Celery would deliver for ever is held after three runs."""

import shutil
import signal
import time

import celery
import pytest
from cases import long
from celery import chain, chord
from celery.exceptions import TaskRevokedError, WorkerLostError
from servers import wait_for


def held(tasks, task):
    wait_for(lambda: task.state == "QUARANTINED", what="the hold")
    return tasks.entry(task)


def restart_until(tasks, is_done, *options, slots=1):
    """Start a worker whenever the last has died, as a process manager does."""
    worker = tasks.start_worker(*options, slots=slots)
    while wait_for(lambda worker=worker: is_done() or not worker.alive) and not is_done():
        assert len(tasks.workers) < 8
        wait_for(lambda: not [*tasks.folder.glob("lazaretto-worker-*/crash-dump")], 20)
        tasks.bring_back()
        worker = tasks.start_worker(*options, slots=slots)


def test_a_crash_loop_ends_after_three_runs_and_its_chain_and_chord_go_on_once(on_each_broker):
    tasks = on_each_broker
    shop = tasks.shop
    tasks.start_worker(slots=2)
    crashing = tasks.watched.late.s("segfault", 5).on_error(shop.errback.s())
    crashing.freeze()
    header = [chain(crashing, shop.callback.s("link")), tasks.watched.late.s(None, 6)]
    whole = chord(header)(shop.callback.s("body"))
    task = shop.app.AsyncResult(crashing.id)

    entry = held(tasks, task)
    assert (entry.cause, entry.attempts, entry.dead_letter) == ("signal", 3, False)
    assert entry.input == {"args": ["segfault", 5], "kwargs": {}}
    for attempt in entry.failures:
        assert attempt.signal == "SIGSEGV"
        assert "in segfault\n    ctypes.string_at(0)\n" in attempt.stack
        assert attempt.frames == ["faults.py:segfault", "plain_shop.py:act"]
    assert len(tasks.runs(task)) == 3

    tasks.set("fixed")
    assert not tasks.quarantine.retry(task.id).warning
    assert whole.get(60) == [5, 6]
    assert tasks.callbacks() == ["body", "link"]
    assert (len(tasks.runs(task)), tasks.listed()) == (4, [])
    assert not tasks.traced("errback") + tasks.traced("task_failure")


def test_a_hard_time_limit_that_is_redelivered_is_held_with_nothing_fired(on_each_broker):
    tasks = on_each_broker
    tasks.start_worker()
    slow = tasks.watched.limited_late.s("sleep_long").on_error(tasks.shop.errback.s())
    slow.freeze()
    whole = chord([slow, tasks.watched.early.s(None, 2)])(tasks.shop.callback.s())
    entry = held(tasks, task := tasks.shop.app.AsyncResult(slow.id))
    assert (entry.cause, entry.attempts, len(tasks.runs(task))) == ("timeout", 3, 3)
    assert all("time.sleep(300)" in attempt.stack for attempt in entry.failures)
    tasks.set("fixed")
    tasks.quarantine.retry(task.id)
    assert whole.get(60) == [1, 2]
    assert not tasks.traced("errback")


def test_two_crashes_leave_no_entry_and_a_held_task_can_be_dismissed_or_revoked(tasks):
    tasks.start_worker(slots=2)
    recovering = tasks.watched.own.delay("segfault", times=2)
    dismissed = tasks.watched.own.apply_async(("hard_exit",), link_error=tasks.shop.errback.s())
    revoked = tasks.watched.late.delay("sigkill")
    assert recovering.get(60) == 1
    wait_for(lambda: tasks.lz.jobs.show(recovering.id).state == "released")
    assert (held(tasks, dismissed).cause, held(tasks, revoked).cause) == ("exit", "signal")
    assert tasks.listed() == sorted([dismissed.id, revoked.id])
    assert len(tasks.traced("own request", dismissed)) == 3
    assert len(tasks.traced("own base", dismissed)) == 3

    tasks.quarantine.dismiss(dismissed.id, reason="not needed")
    with pytest.raises(WorkerLostError, match=r"exited with code 9.*not needed"):
        dismissed.get(60)
    [errback] = wait_for(lambda: tasks.traced("errback"))
    assert errback["job"] == dismissed.id
    revoked.revoke()
    with pytest.raises(TaskRevokedError):
        revoked.get(60)
    assert (tasks.listed(), len(tasks.runs(dismissed)), len(tasks.runs(revoked))) == ([], 3, 3)


@pytest.mark.long
@pytest.mark.skipif(celery.VERSION < (5, 7), reason="the option is new in Celery 5.7")
def test_a_task_is_listed_although_the_reply_to_its_hold_was_lost(tasks):
    assert tasks.dispatcher.cache.try_lock("sweep", 3600)
    tasks.start_worker(SHOP_LOSES_REPLY="1")
    task = tasks.watched.late.delay("segfault")
    assert held(tasks, task).attempts == 3
    assert len(tasks.runs(task)) == 3


def test_endless_retries_on_a_lost_process_end_too(tasks):
    tasks.start_worker()
    task = tasks.watched.restarting.delay("segfault")
    assert held(tasks, task).attempts == 3
    assert len(tasks.runs(task)) == 3


@pytest.mark.long
@pytest.mark.skipif(celery.VERSION < (5, 7), reason="the option is new in Celery 5.7")
def test_the_end_of_a_long_run_that_has_crashed_does_not_reset_the_count(tasks):
    tasks.given["lease_seconds"] = 2
    tasks.start_worker(SHOP_COUNTS_LATE="1")
    task = tasks.watched.restarting.delay("segfault_after_a_nap")
    wait_for(lambda: task.state == "QUARANTINED" or len(tasks.runs(task)) > 3)
    assert (task.state, len(tasks.runs(task))) == ("QUARANTINED", 3)


def test_a_task_that_takes_its_worker_down_is_held_and_its_neighbours_are_not(on_each_broker):
    tasks = on_each_broker
    tasks.given["lease_seconds"] = 2
    # Not at once: kombu loses a message that it is killed in the act of fetching from Redis.
    task = tasks.watched.late.delay("kill_worker_soon")
    prefetched = [tasks.watched.late.delay(None, n) for n in range(3)]
    restart_until(tasks, lambda: task.state == "QUARANTINED")
    entry = tasks.entry(task)
    assert (entry.cause, entry.attempts, len(tasks.runs(task))) == ("worker_lost", 3, 3)
    assert [each.get(60) for each in prefetched] == [0, 1, 2]
    assert tasks.listed() == [task.id]
    tasks.set("fixed")
    tasks.quarantine.retry(task.id)
    assert (task.get(60), len(tasks.runs(task))) == (1, 4)


@pytest.mark.long
def test_a_task_that_ran_beside_the_cause_of_each_loss_is_not_held(on_each_broker):
    tasks = on_each_broker
    tasks.given["lease_seconds"] = 2
    beside = tasks.watched.late.delay("nap")
    task = tasks.watched.late.delay("kill_worker_soon")
    restart_until(tasks, lambda: task.state == "QUARANTINED" and beside.ready(), slots=2)
    assert (beside.get(), tasks.listed(), len(tasks.runs(task))) == (1, [task.id], 3)


@pytest.mark.long
def test_a_task_that_only_waited_is_never_counted(tasks):
    tasks.given["lease_seconds"] = 2
    hog = tasks.shop.stock.late.delay("hold")
    waiting = tasks.watched.late.delay()
    for round in range(1, 5):
        worker = tasks.start_worker()
        wait_for(lambda n=round: len(tasks.runs(hog)) == n or waiting.ready())
        wait_for(lambda worker=worker: waiting.id in worker.output or waiting.ready())
        worker.kill()
        tasks.bring_back()
    tasks.set("go")
    tasks.start_worker()
    assert waiting.get(60) == 1
    assert not [*tasks.dispatcher.catalog.ids("jobs")]


@pytest.mark.long
def test_a_redelivery_of_a_task_that_still_runs_does_not_count(tasks):
    workers = [tasks.start_worker(slots=5) for _ in range(2)]
    task = tasks.watched.late.delay("hold")
    for runs in range(1, 6):
        wait_for(lambda runs=runs: len(tasks.runs(task)) == runs)
        tasks.bring_back()
    tasks.set("go")
    assert task.get(60) == 1
    assert all(worker.alive for worker in workers)
    assert not [*tasks.dispatcher.catalog.ids("jobs")]


@pytest.mark.parametrize("pool", ["threads", long("gevent"), long("solo")])
def test_a_crash_of_a_pool_without_processes_is_charged_to_its_task_with_its_stack(tasks, pool):
    if pool == "gevent":
        pytest.importorskip("gevent")
    task = tasks.watched.late.delay("segfault")
    restart_until(tasks, lambda: task.state == "QUARANTINED", "--pool", pool, slots=2)
    entry = tasks.entry(task)
    assert (entry.cause, entry.attempts, len(tasks.runs(task))) == ("signal", 3, 3)
    assert all("ctypes.string_at(0)" in attempt.stack for attempt in entry.failures)


@pytest.mark.long
@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery 5.5 logs that error, and goes on")
def test_a_memory_error_that_keeps_ending_workers_is_kept(tasks):
    task = tasks.watched.late.delay("memory_error")
    restart_until(tasks, tasks.listed)
    entry = tasks.entry(task)
    assert (entry.cause, entry.dead_letter, len(tasks.runs(task))) == ("out_of_memory", True, 3)


def test_a_long_task_of_a_lost_worker_is_listed_and_runs_again_only_if_asked(on_each_broker):
    tasks = on_each_broker
    worker = tasks.start_worker(slots=2)
    task = chain(tasks.watched.early.s("hold", 4), tasks.shop.callback.s())()
    late = tasks.watched.late.delay("hold")
    wait_for(lambda: tasks.runs(task.parent) and tasks.runs(late))
    time.sleep(tasks.given["lease_seconds"])
    worker.kill()
    shutil.rmtree(*tasks.folder.glob("lazaretto-worker-*"))  # Its machine is gone.
    tasks.set("go")
    tasks.start_worker()
    entry = tasks.entry(task.parent)
    assert (entry.cause, entry.input["args"]) == ("worker_lost", ["hold", 4])
    tasks.settle()
    assert (tasks.listed(), len(tasks.runs(task.parent))) == ([task.parent.id], 1)
    assert "may have had its effect" in tasks.quarantine.retry(task.parent.id).warning
    assert task.get(60) == 4


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGQUIT])
def test_a_task_that_ends_with_the_main_process_is_listed_however_short(tasks, number):
    tasks.given["lease_seconds"] = 60
    worker = tasks.start_worker()
    task = tasks.watched.early.delay("hold")
    wait_for(lambda: tasks.runs(task) and not tasks.redis.client.hlen("unacked"))
    worker.process.send_signal(number)
    wait_for(lambda: [*tasks.dispatcher.catalog.ids("parked")])
    assert tasks.quarantine.show(task.id).task == "watched.early"


@pytest.mark.long
def test_the_entry_goes_if_a_worker_that_seemed_lost_finishes_the_task(tasks):
    frozen = tasks.start_worker()
    task = tasks.watched.early.delay("hold")
    wait_for(lambda: tasks.redis.client.keys("*long-runs*"))
    frozen.signal(signal.SIGSTOP)
    tasks.start_worker()
    assert tasks.entry(task).cause == "worker_lost"
    frozen.signal(signal.SIGCONT)
    tasks.set("go")
    assert task.get(60) == 1
    wait_for(lambda: not tasks.listed())
