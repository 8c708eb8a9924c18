"""See what broke, reproduce it, and release all that it held up."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from cluster import HOSTILE, LAZARETTO
from servers import wait_for
from shop import add_up, expected

from lazaretto.errors import Refused


def park(cluster, count, plan="raise"):
    jobs = [cluster.start(n + 1, {str(n + 1): plan}, max_attempts=1) for n in range(count)]
    for job in jobs:
        wait_for(lambda job=job: job.state == "QUARANTINED")
    return jobs


@pytest.mark.parametrize("redis", ["with its index", "from the store alone"])
def test_one_bug_is_one_row_and_the_queue_is_oldest_first(cluster, redis):
    worker = cluster.start_worker()
    jobs = [*park(cluster, 4), *park(cluster, 2, "raise-other"), *park(cluster, 1, "segfault")]
    if redis == "from the store alone":
        worker.kill()
        cluster.redis.client.flushall()
    queue = cluster.lz.quarantine
    groups = cluster.json("quarantine", "list", "--group")
    assert [(g["count"], g["cause"]) for g in groups] == [
        (4, "exception"),
        (2, "exception"),
        (1, "signal"),
    ]
    assert [entry.job_id for entry in queue.list()] == [job.id for job in jobs]
    assert [entry.job_id for entry in queue.list(offset=3, limit=2)] == [
        job.id for job in jobs[3:5]
    ]
    assert len(queue.list(fingerprint=groups[1]["fingerprint"][:6])) == 2
    assert (len(queue.list(cause="signal")), queue.list(task="other")) == (1, [])
    assert len(cluster.cli("quarantine", "list").stdout.splitlines()) == 8


def test_a_group_is_released_in_turn_after_a_dry_run(cluster):
    cluster.start_worker()
    jobs, [other] = park(cluster, 4), park(cluster, 1, "raise-other")
    mark = cluster.lz.quarantine.groups()[0].fingerprint
    release = ("quarantine", "retry", "--fingerprint", mark, "--spread", 3)
    assert len(cluster.json(*release, "--dry-run")) == 4
    assert "--yes" in cluster.cli(*release, expect=2).stderr
    assert not any(cluster.records(job, "action") for job in jobs)

    cluster.set("fixed")
    cluster.cli(*release, "--yes")
    assert [job.get(60) for job in jobs] == [expected(n) for n in (1, 2, 3, 4)]
    claims = [cluster.records(job, "claimed")[-1]["at"] for job in jobs]
    assert (claims[-1] - cluster.records(jobs[0], "action")[0]["at"]).total_seconds() > 2
    assert cluster.state(other) == "quarantined"
    cluster.cli("cancel", "--all", "--yes")
    assert cluster.state(other) == "cancelled"


def test_retry_can_move_a_job_to_another_queue(cluster):
    cluster.start_worker()
    [job] = park(cluster, 1, "raise*1")
    big = cluster.start_worker("-Q", "big")
    cluster.cli("quarantine", "retry", job.id, "--queue", "big")
    assert job.get(60) == 1
    assert cluster.records(job, "claimed")[-1]["owner"]["worker"] == big.name


def test_patch_runs_the_unit_on_a_new_input_under_a_new_idempotency_key(cluster):
    cluster.start_worker()
    cluster.parked(job := cluster.start(3, {"2": "poison"}))
    refused = cluster.cli("quarantine", "patch", job.id, "--input", '"many"', expect=1)
    assert "does not fit its type int" in refused.stderr
    assert cluster.json("quarantine", "patch", job.id, "--input", 10)["checked"]
    assert job.get(60) == add_up([1, 100, 9])
    before, after = cluster.traced("unit")[1:3]
    assert (before["n"], after["n"], before["key"] != after["key"]) == (2, 2, True)


def test_supply_is_checked_against_the_type_and_verify_here_and_by_the_worker(cluster):
    cluster.start_worker()
    cluster.parked(job := cluster.start(3, {"2": "poison"}, verify=True))
    for output, message in {'"x"': "does not fit int", "-1": "verify= turned"}.items():
        refused = cluster.cli("quarantine", "supply", job.id, "--output", output, expect=1)
        assert message in refused.stderr
    assert not cluster.records(job, "action")

    without_code = os.environ | cluster.environment | {"LAZARETTO_STORE": cluster.given["store"]}
    command = [*LAZARETTO, "quarantine", "supply", job.id, "--output", "-1"]
    assert "its worker will" in subprocess.check_output(command, env=without_code, text=True)
    wait_for(lambda: len(cluster.records(job, "failure")) == 2)
    assert cluster.parked(job).cause == "rejected"

    cluster.cli("quarantine", "supply", job.id, "--output", 7)
    assert (job.get(60), cluster.units()) == (add_up([1, 7, 9]), [1, 2, 3])


def test_of_operators_acting_at_once_one_wins_and_the_others_are_told(cluster):
    worker = cluster.start_worker()
    [job] = park(cluster, 1)
    worker.kill()
    queue = cluster.lz.quarantine

    def attempt(act):
        try:
            return act(job.id).action
        except Refused as error:
            return str(error)

    with ThreadPoolExecutor(4) as threads:
        outcomes = list(threads.map(attempt, [queue.retry, queue.skip] * 2))
    [record] = cluster.records(job, "action")
    outcomes.remove(record["action"])
    assert all(f"{record['action']}, by {record['who']}" in told for told in outcomes)


def test_a_note_is_shown_the_next_time_that_failure_appears(cluster):
    cluster.start_worker()
    [first] = park(cluster, 1)
    cluster.lz.quarantine.skip(first.id)
    first.get(60)
    cluster.cli("quarantine", "note", first.id, "Ask the supplier for a new file.")
    [_, same], [other] = park(cluster, 2), park(cluster, 1, "raise-other")
    assert "Ask the supplier" in cluster.cli("quarantine", "show", same.id).stdout
    assert cluster.lz.quarantine.show(other.id).notes == []


def test_replay_runs_just_the_unit_reports_a_segfault_and_writes_nothing(cluster):
    cluster.start_worker(slots=2)
    job = cluster.start(5, {"3": "segfault"}, max_attempts=1)
    cluster.parked(job)
    log = cluster.records(job)
    report = cluster.cli("quarantine", "replay", job.id, expect=1).stdout
    assert "killed by SIGSEGV" in report
    assert "ctypes.string_at(0)" in report

    cluster.set("fixed")
    debugged = cluster.cli("quarantine", "replay", job.id, "--pdb", typed="p number * 111\nc\n")
    assert "square()" in debugged.stdout
    assert "(Pdb) 333" in debugged.stdout
    assert cluster.json("quarantine", "replay", job.id)["output"] == 9
    assert (cluster.units(), cluster.records(job)) == ([1, 2, 3, 3, 3, 3], log)


def test_replay_keeps_to_the_units_timeout_and_works_outside_units(cluster):
    cluster.start_worker(slots=2)
    stuck = cluster.start(1, {"1": "hold"}, max_attempts=1, unit_timeout=1)
    broken = cluster.shop.outside_units.delay("code", "raise")
    for job, cause, frame in ((stuck, "timeout", "in hold"), (broken, "exception", "in outside_")):
        cluster.parked(job)
        outcome = cluster.json("quarantine", "replay", job.id, expect=1)
        assert (outcome["cause"], frame in outcome["stack"]) == (cause, True)
    cluster.set("fixed")
    assert cluster.json("quarantine", "replay", broken.id)["passed"]


def exported_test(cluster, folder):
    environment = os.environ | cluster.environment | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    command = [sys.executable, "-m", "pytest", "-q", cluster.folder / folder]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, cwd=cluster.folder
    )


def test_an_export_fails_until_the_bug_is_fixed_and_needs_no_servers(cluster):
    worker = cluster.start_worker()
    cluster.parked(job := cluster.start(5, {"3": "segfault"}, max_attempts=1))
    cluster.cli("quarantine", "export", job.id, "case")
    assert "not empty" in cluster.cli("quarantine", "export", job.id, "case", expect=1).stderr
    worker.kill()
    cluster.redis.kill()

    folder = cluster.folder / "case"
    assert json.loads((folder / "input.json").read_text()) == 3
    assert len((folder / "log.jsonl").read_text().splitlines()) == len(cluster.records(job))
    assert "ctypes.string_at(0)" in (folder / "postmortem.md").read_text()
    failing = exported_test(cluster, "case")
    assert (failing.returncode, "killed by SIGSEGV" in failing.stdout) == (1, True), failing.stdout
    cluster.set("fixed")
    assert exported_test(cluster, "case").returncode == 0


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.server.status, body))
        self.send_response(self.server.status)
        self.end_headers()


@pytest.fixture
def hook(cluster):
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.calls, server.status = [], 200
        cluster.given["webhook_url"] = f"http://127.0.0.1:{server.server_port}/s3cr3t"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_burst_is_one_message_retried_and_a_failing_webhook_holds_nothing_up(cluster, hook):
    hook.status = 500
    workers = [cluster.start_worker() for _ in range(2)]
    jobs = park(cluster, 5)
    wait_for(lambda: hook.calls and len(cluster.traced("signal")) == 5)
    assert cluster.start(2).get(60) == expected(2)
    hook.status = 200
    [body] = wait_for(lambda: [body for status, body in hook.calls if status == 200])
    assert body["text"].startswith("5 jobs were parked in quarantine: shop.squares")
    assert not any("s3cr3t" in worker.output for worker in workers)

    cluster.redis.client.flushall()
    dispatcher = cluster.lz._wiring.dispatcher
    wait_for(lambda: dispatcher.rebuild.complete() and not dispatcher.index.news(1))
    assert sorted(each["job"] for each in cluster.traced("signal")) == sorted(j.id for j in jobs)


def test_hostile_text_stays_text_in_the_terminal_the_webhook_and_the_export(cluster, hook):
    cluster.start_worker()
    cluster.parked(job := cluster.shop.hostile.apply_async((HOSTILE,), task_id=HOSTILE))
    commands = [("jobs",), ("quarantine", "list"), ("quarantine", "list", "--group")]
    commands += [("show", job.id), ("log", job.id), ("quarantine", "show", job.id)]
    for command in commands:
        shown = cluster.in_terminal(*command)
        assert "[bold]x[/]" in shown, command
        assert "\x1b[31m [bold]" not in shown
        assert "\u202e" not in shown

    [(_, body)] = wait_for(lambda: hook.calls)
    assert "&lt;!here&gt;" in body["text"]
    assert not set("<\x1b") & set(body["text"])

    cluster.cli("quarantine", "export", job.id, "case")
    [test] = (cluster.folder / "case").glob("test_*.py")
    assert "onerror" not in test.read_text()
    assert "````text" in (cluster.folder / "case/postmortem.md").read_text()
    assert "(exception): ValueError" in exported_test(cluster, "case").stdout


def test_ids_complete_in_the_shell_and_a_closed_pipe_is_no_error(cluster):
    cluster.start_worker()
    cluster.start(800, task_id="abc-1").get(120)
    environment = os.environ | cluster.environment
    words = {"COMP_WORDS": "lazaretto -A shop_app show ab", "COMP_CWORD": "4"}
    completing = environment | words | {"_LAZARETTO_COMPLETE": "bash_complete"}
    assert subprocess.check_output(LAZARETTO, env=completing, text=True) == "plain,abc-1\n"

    command = [*LAZARETTO, "-A", "shop_app", "log", "abc-1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        assert json.loads(process.stdout.readline())["seq"] == 1
        process.stdout.close()
        assert process.stderr.read() == b""
    assert "units 1 to 800" in cluster.cli("log", "abc").stdout
