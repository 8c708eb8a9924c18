"""The pages of jobs in a browser, behind a real reverse proxy."""

import re
import signal
import threading
from zoneinfo import ZoneInfo

import pytest
from cluster import HOSTILE
from playwright.sync_api import expect

pytestmark = pytest.mark.long

# The zone that the `page` fixture gives the browser.
LOCAL_TIME = r"[\d-]{10} [\d:]{8} GMT\+5:45"


def local_creation_time(cluster, job):
    created = cluster.lz.jobs.show(job.id).created_at
    return f"{created.astimezone(ZoneInfo('Asia/Kathmandu')):%Y-%m-%d %H:%M:%S}"


def assert_fits(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for card in page.locator(".detail-card").all():
        assert card.evaluate("card => card.scrollWidth <= card.clientWidth")


def test_find_a_job_by_keyboard_and_watch_it_to_its_end(cluster, behind_nginx, page):
    cluster.start_worker(slots=2)
    base = behind_nginx()
    for number in range(60):
        cluster.shop.long_name.apply_async((f"customer {number}", "hunter22"), countdown=600)
    cluster.shop.invoices.delay(HOSTILE).get(60)
    page.goto(f"{base}/jobs")
    rows = page.locator("#jobs tbody tr")
    expect(rows).to_have_count(50)
    assert "hunter22" not in page.content()
    assert page.locator("main img").count() == 0
    for width in (390, 1280):
        assert_fits(page, width)
        assert page.locator("#jobs .lz-id").first.bounding_box()["width"] > 200
    page.get_by_role("link", name="Next").click()
    expect(rows).to_have_count(11)

    page.get_by_role("searchbox").fill("ustomer 17")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    expect(rows).to_contain_text('"customer 17", "***"')
    page.goto(f"{base}/jobs?task=RECONCIL")
    page.get_by_text("Pause, resume or cancel the whole list").press("Enter")
    page.get_by_role("button", name="Pause all").press("Enter")
    expect(page.locator("#outcome")).to_contain_text("60 done")

    page.goto(f"{base}/jobs?search=pipel")
    job = cluster.shop.pipeline.delay(60, pace=0.03, slow=7, held_from=41)
    page.get_by_role("link", name=job.id).press("Enter")
    expect(page.locator("#progress")).to_contain_text("embed: 40 of 60")
    expect(page.locator("#running")).to_contain_text("unit 41 (doc-41)")
    expect(page.locator("#slowest")).to_contain_text("unit 7 (doc-7)")
    expect(page.locator("#rate")).to_contain_text("units/")
    expect(page.locator("#time-left")).to_contain_text(re.compile(rf"about .* until {LOCAL_TIME}"))
    expect(page.locator("#stages tbody tr").first).to_contain_text("$0.6000")
    expect(page.locator("#fact-created")).to_contain_text(local_creation_time(cluster, job))
    times = page.locator("time").all_text_contents()
    assert times
    assert [each for each in times if not re.fullmatch(LOCAL_TIME, each)] == []
    assert page.locator("#throughput rect").count() > 2
    assert_fits(page, 390)
    cluster.set("go")
    expect(page.locator("#progress")).to_contain_text("publish: 0 of 1")
    cluster.set("publish")
    expect(page.locator("#fact-result")).to_contain_text("the first 2,000 of 3,002 characters")


def test_shards_and_children_have_a_table_and_crashes_are_on_the_timeline(
    cluster, behind_nginx, page
):
    cluster.set("crash")
    cluster.start_worker(slots=2)
    base = behind_nginx()
    page.goto(f"{base}/jobs/{cluster.shop.sharded.delay().id}")
    rows = page.locator("#children tbody tr")
    expect(rows).to_contain_text(["30 of 30", "30 of 30", "0 of 30"])
    expect(page.locator("#state")).to_have_text("running")
    expect(page.locator(".lz-timeline circle.lz-failure")).to_contain_text("SIGSEGV")
    sharded = page.url
    rows.last.get_by_role("link").click()
    page.get_by_label("Dry run").check()
    page.get_by_role("button", name="Cancel the whole job").click()
    expect(page.locator("#outcome")).to_contain_text("whole job")
    page.goto(sharded)
    cluster.set("go")
    expect(page.locator("#state")).to_have_text("succeeded")

    (parent := cluster.shop.family.delay(55)).get(120)
    page.goto(f"{base}/jobs/{parent.id}")
    expect(rows.filter(has_text="succeeded")).to_have_count(50)
    expect(page.get_by_label("Pages of children")).to_contain_text("1 to 50 of 55")
    page.get_by_role("link", name="Next").click()
    expect(rows).to_have_count(5)


def test_a_refresh_keeps_the_focus_the_selection_a_draft_and_a_click(cluster, behind_nginx, page):
    cluster.start_worker()
    base = behind_nginx()
    job = cluster.shop.pipeline.delay(100_000, pace=0.02)
    page.goto(f"{base}/jobs/{job.id}")
    expect(page.locator("#rate")).to_be_visible()

    def refreshes():
        before = page.locator("#units-done").inner_text()
        expect(page.locator("#units-done")).not_to_have_text(before)

    page.get_by_label("Reason").fill("a draft")
    refreshes()
    expect(page.get_by_label("Reason")).to_be_focused()
    page.locator("#fact-arguments code").select_text()
    refreshes()
    assert page.evaluate("getSelection().toString()") == "100000, pace=0.02"

    page.get_by_role("button", name="Pause").hover()
    page.mouse.down()
    with page.expect_response(page.url):
        pass
    page.mouse.up()
    expect(page.locator("#state")).to_have_text("paused")
    assert cluster.records(job, "action")[0]["why"] == "a draft"
    expect(page.get_by_label("Reason")).to_have_value("")
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()


def test_a_page_names_what_is_down_and_recovers(cluster, proxy, behind_nginx, page):
    cluster.start_worker()
    base = behind_nginx()
    flower = cluster.others[0]
    job = cluster.shop.pipeline.delay(5, held_from=3)
    page.goto(f"{base}/jobs/{job.id}")
    expect(page.locator("#state")).to_have_text("running")
    stale = page.locator("#lz-stale")

    back = threading.Event()
    for fault in (lambda *_: "down", lambda *_: back.wait(120) and None):
        proxy.fault = fault
        expect(stale).to_contain_text(re.compile("out of date.* The store s3://"))
        page.get_by_role("button", name="Pause").click()
        expect(page.locator("#outcome")).to_contain_text("Nothing was changed.")
        other = page.context.browser.new_page()
        assert other.goto(f"{base}/jobs").status == 503
        proxy.fault = lambda *_: None
        expect(stale).to_be_hidden()
        expect(other.locator("#jobs")).to_contain_text(job.id)
        other.close()
    back.set()

    for number in (signal.SIGSTOP, signal.SIGKILL):
        cluster.redis.signal(number)
        expect(page.locator("#redis-down")).to_be_visible()
        expect(stale).to_be_hidden()
        finished = page.context.browser.new_page()
        finished.goto(f"{base}/jobs/{job.id}/outputs?stage=fetch")
        expect(finished.locator("#redis-down")).to_be_visible()
        if number == signal.SIGSTOP:
            cluster.redis.signal(signal.SIGCONT)
        else:
            cluster.redis.kill()
            cluster.redis.start()
        for each in (page, finished):
            expect(each.locator("#redis-down")).to_be_hidden()
        finished.close()

    flower.signal(signal.SIGSTOP)
    expect(stale).to_contain_text("Flower")
    flower.signal(signal.SIGCONT)
    expect(stale).to_be_hidden()
    flower.kill()
    expect(stale).to_contain_text("Flower does not answer")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#outcome")).to_contain_text("Flower does not answer")
    assert not cluster.records(job, "action")
