"""The entry of a plain task, in a browser."""

import plain_shop
import pytest
from cluster import HOSTILE
from playwright.sync_api import expect
from servers import wait_for


@pytest.mark.long
def test_an_entry_is_read_and_patched(cluster, page):
    cluster.module = plain_shop
    cluster.start_worker()
    task = cluster.shop.watched.early.delay("value_error", HOSTILE)
    wait_for(cluster.lz.quarantine.list)
    page.goto(f"{cluster.start_flower(FLOWER_UNAUTHENTICATED_API='1')}/quarantine")
    page.get_by_role("link", name=task.id).click()
    expect(page.locator("#input")).to_contain_text("<img src=x")
    expect(page.locator("#standing")).to_contain_text("given it up as failed")
    page.locator("#value").fill('{"args.1": 7}')
    page.get_by_role("button", name="Change these fields").click()
    expect(page.locator("body")).to_contain_text("Its message has been sent again")
    wait_for(lambda: cluster.shop.app.backend.get_task_meta(task.id, cache=False)["result"] == 7)
    assert not page.problems
