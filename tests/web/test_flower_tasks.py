"""Jobs on Flower's own Tasks list and task page."""

import signal

import pytest
import requests
from cluster import HOSTILE, LAZARETTO
from faults import fault, give_up, hold, poison, retry_later
from playwright.sync_api import expect
from servers import wait_for

pytestmark = pytest.mark.long


class Flower:
    """With a worker whose events it gets."""

    def __init__(self, cluster, prefix="", *options, **how):
        options = [*options, f"--url-prefix={prefix}"] if prefix else options
        self.url = cluster.start_flower(*options, FLOWER_UNAUTHENTICATED_API="true", **how) + prefix
        self.worker = cluster.start_worker("-E", slots=2)
        wait_for(self.workers)

    def get(self, path):
        return requests.get(f"{self.url}/{path}")

    def workers(self):
        return [*self.get("api/workers?status=1").json()]

    def wait_for(self, state, *ids):
        """By the filter, which has an index of its own."""
        wait_for(lambda: {*ids} <= {*self.get(f"api/tasks?state={state}").json()}, what=state)


@pytest.mark.parametrize("with_app", [True, False])
def test_flower_shows_each_state_of_a_job(cluster, with_app):
    alone = {"LAZARETTO_STORE": cluster.given["store"], "CELERY_BROKER_URL": cluster.redis.url}
    flower = Flower(cluster, **{} if with_app else {"command": LAZARETTO, **alone})
    shop, jobs = cluster.shop, cluster.lz.jobs
    asking, napping = shop.asking.delay("?"), shop.napping.delay(600)
    backing_off = cluster.start(1, {1: fault(retry_later, seconds=600)})
    later = shop.app.send_task("shop.squares", (1,), countdown=600)
    parked, failed = cluster.start(1, {1: fault(poison)}), cluster.start(1, {1: fault(give_up)})
    sharded = cluster.start(4, shards=2)
    flower.wait_for("WAITING", asking.id, napping.id, backing_off.id, later.id)
    flower.wait_for("QUARANTINED", parked.id)
    flower.wait_for("FAILURE", failed.id)
    sharded.get(60)
    flower.wait_for("SUCCESS", sharded.id, *jobs.show(sharded.id).stages[0].children)

    payer = shop.awaiting_payment.delay()
    parent = shop.delegating.delay("shop.squares", [], {3: fault(hold, until="never")})
    running = cluster.start(3, {1: fault(hold), 2: fault(hold, until="never")})
    cluster.wait_for_unit(1, running)
    flower.wait_for("WAITING", parent.id, payer.id)
    flower.wait_for("STARTED", running.id)
    jobs.pause(running.id)
    cluster.set("go")
    flower.wait_for("PAUSED", running.id)
    jobs.resume(running.id)
    cluster.wait_for_unit(2, running)
    flower.wait_for("STARTED", running.id)

    # Both slots are taken, so no worker says anything of these.
    cluster.wait_for_unit(3, times=2)
    jobs.send(payer.id, "paid", 1)
    wait_for(lambda: flower.get(f"api/task/info/{payer.id}").json()["state"] != "WAITING")
    doomed = [job.id for job in (asking, napping, later, parked)]
    jobs.steer("cancel", doomed)
    flower.wait_for("REVOKED", *doomed)
    family = [parent.id, *cluster.dispatcher.catalog.view(parent.id).state.open_children]
    jobs.cancel(parent.id)
    flower.wait_for("REVOKED", *family)
    flower.wait_for("SUCCESS", payer.id)

    assert flower.workers() == [flower.worker.name]
    lines = flower.get("metrics").text.splitlines()
    [successes] = [e for e in lines if 'awaiting_payment",type="task-succ' in e and "_total" in e]
    assert successes.endswith(" 1.0")

    cluster.redis.signal(signal.SIGSTOP)
    jobs.cancel(running.id)
    flower.wait_for("REVOKED", running.id)
    cluster.redis.signal(signal.SIGCONT)


def test_a_job_that_is_resumed_does_not_bring_its_dead_worker_back(cluster):
    gone = cluster.start_worker("-E")
    [job] = cluster.park(1)
    gone.kill()
    flower = Flower(cluster)
    wait_for(
        lambda: [each.worker for each in cluster.dispatcher.leases.living()] == [flower.worker.name]
    )
    cluster.set("fixed")
    cluster.lz.quarantine.retry(job.id)
    flower.wait_for("SUCCESS", job.id)
    assert flower.workers() == [flower.worker.name]


def test_in_a_browser_jobs_and_no_plain_tasks_link_to_our_page(cluster, page):
    flower = Flower(cluster, "/ops")
    asking = cluster.shop.asking.delay("?")
    done = cluster.start(1, task_id=HOSTILE + "/?#")
    plain = cluster.shop.callback.delay(1, name="plain")
    flower.wait_for("SUCCESS", done.id, plain.id)
    flower.wait_for("WAITING", asking.id)

    page.goto(f"{flower.url}/tasks")
    rows = page.locator("#tasks-table tbody tr")
    expect(rows).to_have_count(3)
    expect(rows.get_by_role("link", name="Job page")).to_have_count(2)
    expect(rows.filter(has_text="shop.asking")).to_contain_text("WAITING")
    rows.filter(has_text="shop.squares").get_by_role("link", name="Job page").click()
    expect(page.locator("#state")).to_have_text("succeeded")

    page.goto(f"{flower.url}/task/{plain.id}")
    expect(page.get_by_role("link", name="Job page")).to_have_count(0)
    page.goto(f"{flower.url}/task/{asking.id}")
    expect(page.locator("#task-page .badge")).to_have_text("WAITING")
    page.get_by_role("link", name="Job page").click()
    expect(page).to_have_url(f"{flower.url}/jobs/{asking.id}")
    assert flower.get("task/unknown").status_code == 404
