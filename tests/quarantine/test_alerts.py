"""Who is told of a parking, and that hostile text stays text."""

import pytest
from cluster import HOSTILE
from faults import fault, poison
from servers import wait_for
from shop import expected

from lazaretto.operations.upkeep.metrics import Metrics


def test_a_burst_is_one_message_retried_and_a_failing_webhook_holds_nothing_up(cluster, hook):
    hook.status = 500
    workers = [cluster.start_worker() for _ in range(2)]
    jobs = cluster.park(5)
    wait_for(lambda: hook.calls and len(cluster.traced("signal")) == 5)
    assert cluster.start(2).get(60) == expected(2)
    hook.status = 200
    [body] = wait_for(lambda: [body for status, body in hook.calls if status == 200])
    assert body["text"].startswith("5 jobs were parked in quarantine: shop.squares")
    assert not any("s3cr3t" in worker.output for worker in workers)

    cluster.redis.client.flushall()
    dispatcher = cluster.dispatcher
    wait_for(lambda: dispatcher.rebuild.complete() and not dispatcher.index.news(1))
    assert sorted(each["job"] for each in cluster.traced("signal")) == sorted(j.id for j in jobs)


def test_all_that_needs_a_person_is_told_as_what_it_is(cluster, hook):
    cluster.given["flower_url"] = "https://flower.example.org/ops/"
    worker = cluster.start_worker()
    jobs = {
        "over_budget": cluster.shop.on_a_budget.delay([*range(1, 6)]),
        "review": cluster.shop.asking.delay("All right?"),
        "skipped": cluster.start(3, {2: fault(poison)}, on_poison="skip"),
        "deferred": (deferring := cluster.start(3, {2: fault(poison)}, on_poison="defer")),
        "parked": deferring,
    }
    wait_for(lambda: len(hook.calls) == len(jobs))
    told = {body["event"]: body for _, body in hook.calls}
    assert {event: body["job_id"] for event, body in told.items()} == {
        event: job.id for event, job in jobs.items()
    }
    assert [event for event, body in told.items() if "parked" in body["text"]] == ["parked"]
    assert (told["skipped"]["stage"], told["skipped"]["unit"]) == ("square", 2)
    assert (
        told["review"]["url"] == f"https://flower.example.org/ops/reviews?job={jobs['review'].id}"
    )
    assert all(body["url"] in body["text"] for body in told.values())
    assert worker.output.count(f"Job {jobs['over_budget'].id} is paused: it has spent") == 1
    assert worker.output.count(f"Job {jobs['review'].id} waits for a person") == 1

    metrics, client = Metrics(), cluster.lz._client
    metrics.refresh(client.channel)
    values = {each.name: each.samples[0].value for each in metrics.collect() if each.samples}
    assert values["lazaretto_jobs_over_budget"] == 1
    assert values["lazaretto_reviews_oldest_age_seconds"] > 0


@pytest.mark.long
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

    cluster.cli_process("quarantine", "export", job.id, "case")
    [test] = (cluster.folder / "case").glob("test_*.py")
    assert "onerror" not in test.read_text()
    assert "````text" in (cluster.folder / "case/postmortem.md").read_text()
    assert "(exception): ValueError" in cluster.run_exported_test("case").stdout
