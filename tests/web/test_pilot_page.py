"""A job's page after a pilot, in a browser."""

import pytest
from cluster import HOSTILE
from faults import fault, poison
from playwright.sync_api import expect

pytestmark = pytest.mark.long


def test_it_shows_the_pilot_and_goes_on(cluster, page):
    cluster.start_worker()
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    job = cluster.start(40, {2: fault(poison)}, pilot=5, on_poison="skip")
    cluster.wait_for_state(job, "paused")
    page.goto(f"{base}/jobs/{job.id}")
    expect(page.locator("#pilot")).to_contain_text("Forecast for all 40 units")
    expect(page.locator("#first-outputs tbody tr").last).to_have_text("5525")
    expect(page.locator("#pilot-failures li")).to_have_count(1)

    page.get_by_label("Units of a further pilot").fill("3")
    page.get_by_role("button", name="Go on").click()
    expect(page.locator("#pilot")).to_contain_text("the first 8 units")
    page.get_by_label("Budget in dollars").fill("2.5")
    page.get_by_role("button", name="Go on").click()
    job.get(60)
    assert cluster.starts(job) == dict.fromkeys(range(1, 41), 1)
    assert cluster.records(job, "action")[-1]["budget"] == 2.5


def test_inputs_and_outputs_stay_text(cluster, page):
    cluster.start_worker()
    base = cluster.start_flower()
    for name in (HOSTILE.replace("/", ""), "z"):
        (cluster.folder / f"{name}.txt").write_text("word")
    job = cluster.shop.words.apply_async((str(cluster.folder),), pilot=1)
    cluster.wait_for_state(job, "paused")
    page.goto(f"{base}/jobs/{job.id}")
    expect(page.locator("#first-outputs")).to_contain_text("<img src=x")
    expect(page.get_by_role("button", name="Go on")).to_have_count(0)
    assert "\x1b[31m [bold]" not in cluster.in_terminal("show", job.id)
