"""Failures reach the log, Sentry and OpenTelemetry, with no code of the app's."""

import os
import re
import subprocess
import sys

import observed
import pytest
from cases import long
from cluster import HOSTILE
from faults import fault, hold, poison, segfault, value_error
from inline import Bench, poisoned
from servers import wait_for
from shop import expected

from lazaretto.storage.log.reader import LogReader
from lazaretto.telemetry.traces import StageSpans
from lazaretto.worker.reporting import report_from_run


def errors_about(worker, job):
    """Each with the lines that follow it."""
    entries = re.split(r"\n(?=\[\d{4}-)", worker.output)
    return [each for each in entries if "ERROR" in each[:40] and job.id in each]


def events(cluster, job=None):
    found = [each["event"] for each in cluster.traced("sentry")]
    found = [each for each in found if each["exception"]]  # The pool logs each death too.
    return [e for e in found if not job or (e["tags"] or {}).get("lazaretto.job_id") == job.id]


def last_frame(event):
    [*_, raised] = event["exception"]["values"]
    return raised["type"], [frame["function"] for frame in raised["stacktrace"]["frames"]]


def spans(cluster, job):
    return [each for each in cluster.traced("span") if job.id in each["about"].values()]


def test_a_parking_is_one_error_with_its_stack_and_earlier_attempts_are_warnings(shared):
    [worker] = shared.workers
    for action, last_line in ((value_error, "ValueError: bad input"), (segfault, "in segfault")):
        entry = shared.parked(job := shared.start(3, {2: fault(action)}))
        [error] = wait_for(lambda job=job: errors_about(worker, job))
        assert f'Job {job.id} is parked at stage "square", unit 2, after 3 attempts' in error
        assert entry.fingerprint in error
        assert last_line in error.partition("\n")[2]
        assert len(re.findall(f"WARNING.*Job {job.id} failed at", worker.output)) == 2


def test_a_deferred_unit_is_an_error_and_so_is_the_parking_that_follows(shared):
    job = shared.start(3, {2: fault(poison)}, on_poison="defer")
    wait_for(lambda: len(errors_about(shared.workers[0], job)) == 2)
    deferred, parked = errors_about(shared.workers[0], job)
    assert 'has deferred stage "square", unit 2, after 1 attempt' in deferred
    assert 'is parked: stage "square" is done except for 1 unit deferred' in parked


def test_the_error_is_masked_and_stays_text(shared):
    [worker] = shared.workers
    secrets, hostile = shared.shop.secrets.delay(), shared.shop.hostile.delay(HOSTILE)
    [error] = wait_for(lambda: errors_about(worker, secrets))
    assert "cannot log in with" in error
    assert "hunter22" not in error
    [error] = wait_for(lambda: errors_about(worker, hostile))
    assert "\x1b" not in error


def test_a_formatter_of_the_apps_own_cannot_print_what_was_masked(lz, caplog):
    (bench := Bench(lz, lambda job: job.step("s", poisoned))).parked()
    failure = bench.log().reader.read(3).event
    for detail, leaks in (("bad", True), ("bad ***", False)):
        evidence = failure.evidence.model_copy(update={"detail": detail})
        told = failure.model_copy(update={"evidence": evidence})
        report_from_run(bench.log(), told, ValueError("hunter22"), StageSpans("job"))
        assert ("hunter22" in str(caplog.records[-1].exc_info[1])) == leaks


def test_a_parking_for_a_damaged_log_is_an_error_too(shared):
    job = shared.start(3, {2: fault(poison)})
    shared.parked(job)
    store = shared.dispatcher.catalog.store
    store.delete(LogReader(store, job.id).slot(3))
    shared.dispatcher.sync(shared.dispatcher.catalog.view(job.id).load())
    wait_for(lambda: "corrupt_log" in "".join(errors_about(shared.workers[0], job)))


@pytest.mark.parametrize(
    "how",
    [
        {"TOOLS_AT": "worker_process_init"},
        long({"SENTRY_HEARS_LOG": "1"}, id="at import"),
        long({"TOOLS_AT": "celeryd_init"}, id="celeryd_init"),
    ],
)
def test_sentry_and_traces_hear_of_a_job_as_they_do_of_a_plain_task(cluster, how):
    cluster.module = observed
    cluster.start_worker(**how)
    # By then Celery has prepared its tasks, and Sentry hears nothing of a plain one.
    if how.get("TOOLS_AT") != "worker_process_init":
        cluster.shop.plain.delay()
        [plain] = wait_for(lambda: events(cluster))
        assert (last_frame(plain)[0], last_frame(plain)[1][-1]) == ("ValueError", "value_error")
    before = len(events(cluster))

    raising = cluster.start(3, {1: fault(value_error, times=1), 2: fault(value_error)})
    entry = cluster.parked(raising)
    [event] = wait_for(lambda: events(cluster, raising))
    assert (last_frame(event)[0], last_frame(event)[1][-1]) == ("ValueError", "value_error")
    told = [str(event["tags"][f"lazaretto.{name}"]) for name in ("stage", "unit", "fingerprint")]
    assert told == ["square", "2", entry.fingerprint]

    cluster.parked(crashing := cluster.start(3, {2: fault(segfault)}))
    [event] = wait_for(lambda: events(cluster, crashing))
    assert "segfault" in last_frame(event)[1]

    cluster.set("fixed")
    for job, failures, kind in ((raising, 4, "ValueError"), (crashing, 3, "signal")):
        cluster.lz.quarantine.retry(job.id)
        assert job.get(60) == expected(3)
        cluster.drain()

        def recorded(job=job):
            return [event for span in spans(cluster, job) for event in span["events"]]

        wait_for(lambda failures=failures: len(recorded()) >= failures)
        assert [each["exception.type"] for each in recorded()] == [kind] * failures
        assert all("in misbehave" in each["exception.stacktrace"] for each in recorded())
        found = spans(cluster, job)
        assert len({each["trace"] for each in found}) == 1
        stages = {(e["name"], e["failed"]) for e in found if e["name"].startswith("stage/")}
        assert stages == {("stage/square", True), ("stage/square", False), ("stage/add", False)}
    assert len(events(cluster)) == before + 2


SEND_IN_A_TRACE = """
import shop_app
from opentelemetry import trace
with trace.get_tracer("web").start_as_current_span("request") as span:
    task = shop_app.app.tasks["shop.squares"]
    task.apply_async((4, {faults}), {{"shards": 2}}, task_id="traced")
print(span.context.trace_id)
"""


@pytest.mark.long
def test_a_job_stays_in_its_callers_trace_through_shards_and_a_lost_worker(cluster):
    cluster.module = observed
    worker = cluster.start_worker()
    command = [sys.executable, "-c", SEND_IN_A_TRACE.format(faults={3: fault(hold)})]
    trace_id = int(subprocess.check_output(command, env=os.environ | cluster.environment))
    cluster.wait_for_unit(3)
    worker.kill()
    cluster.set("go")
    cluster.start_worker()
    assert cluster.shop.app.AsyncResult("traced").get(60) == expected(4)
    assert {each["trace"] for each in cluster.traced("span")} == {trace_id}
    assert "stage/add" in {each["name"] for each in cluster.traced("span")}
