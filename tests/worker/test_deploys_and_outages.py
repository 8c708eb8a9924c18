"""Deploys, outages and bad neighbours park nobody."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from cases import long
from faults import fault, hold, poison_and_cut_off_the_report, segfault
from servers import wait_for
from shop import expected

from lazaretto.model import events as ev
from lazaretto.storage.cache.workers import Lease
from lazaretto.storage.log.writer import Log
from lazaretto.worker.ipc.folder import WorkerFolder


def test_sigterm_finishes_the_unit_and_hands_over(cluster):
    worker = cluster.start_worker()
    job = cluster.start(10, {4: fault(hold)}, max_attempts=1)
    cluster.wait_for_unit(4)
    worker.process.terminate()
    wait_for(lambda: "Warm shutdown" in worker.output)
    wait_for(lambda: list(cluster.folder.glob("lazaretto-worker-*/stopping")))
    cluster.set("go")
    assert worker.process.wait(60) == 0
    assert cluster.units() == [1, 2, 3, 4]
    assert not list(cluster.folder.glob("lazaretto-worker-*"))

    cluster.start_worker()
    assert job.get(60) == expected(10)
    assert cluster.units() == list(range(1, 11))


@pytest.mark.parametrize("pool", ["prefork", long("threads")])
def test_a_soft_shutdown_is_a_warm_one(cluster, pool):
    cluster.given["conf"] = {"worker_soft_shutdown_timeout": 120}
    worker = cluster.start_worker("--pool", pool, REMAP_SIGTERM="SIGQUIT")
    job = cluster.start(10, {4: fault(hold)}, idempotent=False)
    cluster.wait_for_unit(4)
    prefetched = cluster.start(2)
    wait_for(lambda: f"[{prefetched.id}] received" in worker.output)
    worker.process.terminate()
    wait_for(lambda: "Initiating Soft Shutdown" in worker.output)
    cluster.set("go")
    wait_for(lambda: cluster.records(job, "released"))
    assert cluster.units() == [1, 2, 3, 4]

    cluster.start_worker()
    assert (job.get(60), prefetched.get(60)) == (expected(10), expected(2))
    assert cluster.units(job) == list(range(1, 11))
    assert worker.alive


def too_short_a_grace(cluster, worker):
    worker.process.terminate()
    leases = cluster.dispatcher.leases
    wait_for(lambda: any(lease.stopping for lease in leases.living()))
    worker.kill()


@pytest.mark.parametrize(
    "deploy",
    [
        too_short_a_grace,
        long(lambda cluster, worker: worker.process.send_signal(signal.SIGQUIT), id="SIGQUIT"),
        long(lambda cluster, worker: worker.signal(signal.SIGTERM), id="SIGTERM to the group"),
    ],
)
def test_a_rough_deploy_uses_no_attempt(cluster, deploy):
    job = cluster.start(4, {2: fault(hold)}, max_attempts=1)
    for deploys in (1, 2):
        worker = cluster.start_worker()
        cluster.wait_for_unit(2, times=deploys)
        deploy(cluster, worker)
        worker.process.wait(60)
    cluster.set("go")
    cluster.start_worker()
    assert job.get(60) == expected(4)
    assert cluster.units() == [1, 2, 2, 2, 3, 4]
    assert not [record for record in cluster.records(job, "released") if record.get("suspect")]


def test_all_in_a_workers_folder_is_kept_from_looking_unused(tmp_path):
    (tmp_path / "held").mkdir()
    (tmp_path / "held" / "ticket").touch()
    paths = [tmp_path, tmp_path / "held", tmp_path / "held" / "ticket"]
    for path in paths:
        os.utime(path, (0, 0))
    WorkerFolder(str(tmp_path)).keep_fresh()
    assert [path for path in paths if not path.stat().st_mtime] == []


@pytest.mark.parametrize("leaves_folders", [False, long(True)])
def test_a_worker_whose_temporary_folder_is_emptied_goes_on(cluster, leaves_folders):
    worker = cluster.start_settled_worker()
    crashing = cluster.start(2, {2: fault(segfault, times=1, after_flag="go")})
    cluster.wait_for_unit(2)
    prefetched = cluster.start(2)
    wait_for(lambda: len(cluster.dispatcher.leases.living()[0].held) == 2)
    wait_for(lambda: cluster.lz.jobs.show(crashing.id).running)
    [folder] = cluster.folder.glob("lazaretto-worker-*")
    if leaves_folders:
        for path in [Path(here, name) for here, _, names in os.walk(folder) for name in names]:
            path.unlink(missing_ok=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    wait_for(lambda: "is being restored" in worker.output)
    cluster.set("go")
    later = cluster.start(2, {2: fault(segfault, times=1)})
    assert [job.get(60) for job in (crashing, prefetched, later)] == [expected(2)] * 3
    for job in (crashing, later):
        [failure] = cluster.records(job, "failure")
        assert (failure["cause"], failure["place"]["unit"]) == ("signal", 2)
    wait_for(lambda: not cluster.dispatcher.leases.living()[0].held)
    worker.process.terminate()
    assert (worker.process.wait(60), folder.exists()) == (0, False)


@pytest.mark.long
def test_a_crash_in_the_last_write_is_recorded_though_the_folder_was_emptied(cluster, proxy):
    worker = cluster.start_worker().ready()

    def refuse_the_delivered_record(method, path):
        has_result = b"SUCCESS" in (cluster.redis.client.get("celery-task-meta-job") or b"")
        return "down" if method == "PUT" and "/records/" in path and has_result else None

    proxy.fault = refuse_the_delivered_record
    job = cluster.start(1, task_id="job")
    wait_for(lambda: "Job job waits. The store" in worker.output)
    [folder] = cluster.folder.glob("lazaretto-worker-*")
    shutil.rmtree(folder, ignore_errors=True)
    wait_for(lambda: "is being restored" in worker.output)
    cluster.kill_process_of_unit(job)
    wait_for(lambda: "Lazaretto will try again. The store" in worker.output)  # to record the crash
    proxy.fault = lambda method, path: None
    cluster.delivered(job)
    assert [each["place"]["part"] for each in cluster.records(job, "failure")] == ["delivery"]


@pytest.mark.long
def test_a_unit_that_must_not_repeat_is_named_though_its_position_is_lost(cluster):
    worker = cluster.start_worker().ready()
    job = cluster.start(3, {2: fault(hold)}, idempotent=False)
    cluster.wait_for_unit(2)
    [monitor] = [each for each in worker.children() if each.pid != cluster.traced("unit")[0]["pid"]]
    [folder] = cluster.folder.glob("lazaretto-worker-*")
    shutil.rmtree(folder, ignore_errors=True)
    wait_for(lambda: "is being restored" in worker.output)
    monitor.suspend()  # It alone still has the position.
    cluster.kill_process_of_unit(job)
    wait_for(lambda: WorkerFolder(folder).tokens("over"))
    monitor.kill()
    entry = cluster.parked(job)
    assert (entry.cause, entry.part, entry.unit) == ("outcome_unknown", "unit", 2)
    cluster.lz.quarantine.supply(job.id, 4)
    assert job.get(60) == expected(3)
    assert cluster.units() == [1, 2, 3]


@pytest.mark.long
def test_a_job_that_its_living_worker_knows_nothing_of_is_taken_from_it(cluster):
    cluster.start_worker().ready()
    [lease] = wait_for(cluster.dispatcher.leases.living)
    job = cluster.shop.squares.apply_async((2,), countdown=3600)
    log = Log(cluster.dispatcher.catalog.store, job.id, "test").load()
    log.append(ev.Claimed(owner=ev.Owner(lease=lease.id, run="gone", worker=lease.worker, pid=0)))
    cluster.dispatcher.sync(log)
    assert job.get(60) == expected(2)
    assert "has lost track of it" in cluster.records(job, "released")[0]["why"]


def test_any_process_can_use_a_folder_that_has_just_been_emptied(tmp_path):
    folder = WorkerFolder(tmp_path / "worker")
    with folder.lock("alone"):
        shutil.rmtree(folder.path)
    folder.report_unknown("job")
    assert len(folder.tokens("unknown")) == 1
    assert not folder.is_whole()  # so the main process still puts back the rest


def test_jobs_wait_out_a_store_outage(cluster, proxy):
    worker = cluster.start_worker()
    job = cluster.start(6, {3: fault(hold)}, max_attempts=1, unit_timeout=4)
    cluster.wait_for_unit(3)
    proxy.fault = lambda method, path: "down"
    cluster.set("go")
    wait_for(lambda: worker.output.count(f"Job {job.id} waits") >= 2)
    proxy.fault = lambda method, path: None
    assert job.get(60) == expected(6)
    assert cluster.units() == [1, 2, 3, 4, 5, 6]


def test_redis_coming_back_does_not_look_like_every_worker_dying(cluster):
    # A queue for each, or one worker might prefetch both messages.
    workers = [cluster.start_worker("-Q", queue).ready() for queue in "ab"]
    squares = cluster.shop.squares
    jobs = [squares.apply_async((3, {2: fault(hold)}), queue=queue) for queue in "ab"]
    cluster.wait_for_unit(2, times=2)
    cluster.redis.signal(signal.SIGSTOP)
    wait_for(lambda: all("unreachable" in worker.output for worker in workers))
    cluster.redis.signal(signal.SIGCONT)
    # Supervisors clear a dead lease away only once they are judging again.
    leases = cluster.dispatcher.leases
    leases.renew(Lease(id="decoy", worker="nobody"), 0)
    wait_for(lambda: not leases.find("decoy"))
    cluster.set("go")
    for job in jobs:
        assert job.get(60) == expected(3)
        assert len(cluster.records(job, "claimed")) == 1


def test_a_result_waits_out_a_redis_outage(cluster):
    worker = cluster.start_worker()
    link = cluster.shop.callback.s(name="link")
    job = cluster.shop.squares.apply_async((3, {3: fault(hold)}), link=link)
    cluster.wait_for_unit(3)
    cluster.redis.kill()
    cluster.set("go")
    wait_for(lambda: f"Job {job.id} waits" in worker.output)
    cluster.redis.start()
    cluster.delivered(job)
    assert job.get(60) == expected(3)
    cluster.drain()
    assert cluster.callbacks() == ["link"]
    assert not cluster.records(job, "failure")


def test_a_pool_process_is_still_heard_if_the_broker_is_lost_while_it_reports(cluster):
    worker = cluster.start_worker()
    cluster.start(1, {1: fault(poison_and_cut_off_the_report, redis_url=cluster.redis.url)})
    wait_for(lambda: cluster.traced("cut off") and "Connection to broker lost" in worker.output)
    for _ in range(2):
        assert cluster.start(3).get(60) == expected(3)
