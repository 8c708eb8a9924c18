"""Our pages in the real Flower, in a browser."""

import re

import pytest
from cluster import HOSTILE
from faults import fault, hold, poison, segfault, value_error
from playwright.sync_api import expect
from servers import wait_for
from shop import add_up, expected


@pytest.mark.long
def test_in_a_browser_find_read_and_release_a_job_and_then_a_group(cluster, page):
    cluster.start_worker(slots=2)
    crashed = cluster.start(6, {4: fault(segfault), 6: fault(hold)})
    group = [cluster.start(n, {n: fault(value_error)}, max_attempts=1) for n in (2, 3, 4)]
    hostile = cluster.shop.hostile.apply_async((HOSTILE,), task_id=HOSTILE + "/?#")
    base = cluster.start_flower("--url-prefix=ops", LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    wait_for(lambda: len(cluster.lz.quarantine.list()) == 5)

    page.goto(f"{base}/ops/")
    page.get_by_role("link", name="Quarantine").click()
    expect(page.locator("#groups tbody tr")).to_have_count(3)
    page.get_by_role("link", name=crashed.id).click()
    expect(page.locator("#attempts details[open]")).to_contain_text("ctypes.string_at(0)")
    page.locator("#value").fill('"many"')
    page.get_by_role("button", name="Supply the output").click()
    expect(page.locator("#outcome")).to_contain_text("does not fit int")
    page.locator("#value").fill("17")
    page.get_by_label("Reason").fill("by hand")
    page.get_by_role("button", name="Supply the output").click()
    expect(page.locator("#units-done")).to_have_text("5")
    cluster.set("go")
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.locator("#result")).to_have_text(str(add_up([1, 4, 9, 17, 25, 36])))
    expect(page.locator(".lz-timeline circle.lz-failure")).to_have_count(3)
    assert cluster.records(crashed, "action")[0]["why"] == "by hand"

    cluster.set("fixed")
    page.get_by_role("link", name="Quarantine").click()
    page.locator("#groups tr", has_text="bad input").get_by_text("Retry all").click()
    outcome = page.locator("#outcome")
    expect(outcome).to_contain_text("Retry: ")
    expect(page.locator("#entries tbody tr")).to_have_count(1)
    assert [job.get(60) for job in group] == [expected(n) for n in (2, 3, 4)]

    page.locator("#entries a").click()
    expect(page.locator("#diagnosis")).to_contain_text("<img src=x onerror=alert(1)> \\x1b[31m")
    page.get_by_role("button", name="Skip").click()
    expect(page.locator("#state")).to_have_text("succeeded")
    page.get_by_role("link", name="Jobs").click()
    expect(page.locator("#jobs tbody tr")).to_have_count(5)
    assert page.locator("main img").count() == 0
    assert hostile.get(60) is None

    waiting = [cluster.shop.squares.apply_async((1,), countdown=600) for _ in range(2)]
    page.reload()
    page.get_by_text("Pause, resume or cancel the whole list").click()
    for verb, state in {"Pause": "paused", "Resume": "waiting"}.items():
        page.get_by_role("button", name=f"{verb} all").click()
        expect(outcome).to_contain_text(f"{verb}: 2 done")
        expect(page.locator("#jobs .badge", has_text=state)).to_have_count(2)
    assert 500 < cluster.records(waiting[0], "action")[-1]["wait"]["seconds"] < 600

    asking = cluster.shop.asking.delay(HOSTILE)
    page.get_by_role("link", name="Reviews").click()
    expect(page.locator("[data-review] [data-payload]")).to_contain_text("<img src=x")
    page.get_by_label("The answer, as JSON").fill('"fine"')
    page.get_by_role("button", name="Answer").click()
    page.locator("[data-review]", has_text="sign").get_by_role("button", name="Yes").click()
    assert asking.get(60) == ["fine", True]


@pytest.mark.long
def test_in_a_browser_an_action_takes_only_what_the_page_showed(cluster, page):
    cluster.start_worker(slots=2)
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    outcome = page.locator("#outcome")

    paused, *others = (cluster.shop.squares.apply_async((1,), countdown=600) for _ in range(4))
    cluster.lz.jobs.pause(paused.id)
    page.goto(f"{base}/jobs?state=paused")
    page.get_by_label(f"Select {paused.id}").check()
    cluster.lz.jobs.pause(others[0].id)
    cancel = page.get_by_role("button", name="Cancel selected")
    cancel.click()
    expect(outcome).to_contain_text(paused.id)
    states = [cluster.state(job) for job in (paused, *others)]
    assert states == ["cancelled", "paused", "waiting", "waiting"]

    page.goto(f"{base}/jobs")
    page.get_by_label(f"Select {others[0].id}").check()
    # The ticked job ends while the button is held down, which holds the refresh back.
    cancel.hover()
    page.mouse.down()
    cluster.lz.jobs.cancel(others[0].id)
    page.mouse.up()
    expect(outcome).to_be_visible()
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    assert [cluster.state(job) for job in others] == ["cancelled", "waiting", "waiting"]

    shown = [cluster.start(1, {1: fault(poison)}) for _ in range(2)]
    wait_for(lambda: len(cluster.lz.quarantine.list()) == 2)
    page.goto(f"{base}/quarantine")
    cluster.parked(late := cluster.start(1, {1: fault(poison)}))
    page.locator("#groups").get_by_role("button", name="Cancel").click()
    expect(outcome).to_contain_text("2 done, 0 refused")
    assert [cluster.state(job) for job in (*shown, late)] == [*["cancelled"] * 2, "quarantined"]
    assert [re.search(r"\d+ jobs?", each)[0] for each in page.questions] == ["1 job", "2 jobs"]

    cluster.parked(job := cluster.shop.two_steps.delay())
    page.goto(f"{base}/quarantine/{job.id}")
    page.locator("#value").fill('"meant for enrich"')
    # While the button is held down, the page does not refresh and learn of the other's skip.
    page.get_by_role("button", name="Skip").hover()
    page.mouse.down()
    cluster.lz.quarantine.skip(job.id)
    assert cluster.parked(job).stage == "pay"
    page.mouse.up()
    # The refusal outlasts the refresh, which takes the buttons away.
    expect(page.locator("#release")).to_have_count(0)
    expect(outcome).to_contain_text("skip, by")
    page.get_by_role("link", name="Jobs").click()
    page.go_back()
    assert "meant for enrich" not in page.evaluate("document.querySelector('#value')?.value || ''")
    assert cluster.lz.quarantine.show(job.id).stage == "pay"


@pytest.mark.long
def test_in_a_browser_no_button_is_offered_before_its_script_has_come(cluster, page):
    cluster.start_worker()
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    cluster.parked(parked := cluster.start(2, {2: fault(poison)}))
    waiting = cluster.shop.squares.apply_async((1,), countdown=600)
    asking = cluster.shop.asking.delay("sign")
    wait_for(cluster.lz.reviews.list)
    cluster.lz.reviews.answer(asking.id, "fine")
    wait_for(lambda: [each.stage for each in cluster.lz.reviews.list()] == ["sign"])
    outcome = page.locator("#outcome")

    def press(button, path, script, *before):
        held = []
        page.route(f"**/{script}", lambda route: held.append(route), times=1)
        page.goto(base + path, wait_until="commit")
        # The browser's events are handled only while it is being talked to.
        wait_for(lambda: page.evaluate("document.readyState") == "interactive" and held)
        expect(page.locator("#lz-page")).to_be_visible()
        expect(page.locator("#lz-page button:visible")).to_have_count(0)
        for selector in before:
            page.locator(selector).click()
        held[0].continue_()
        page.get_by_role("button", name=button).click()

    press("Pause", f"/jobs/{waiting.id}", "lazaretto.js")
    cluster.wait_for_state(waiting, "paused")
    press("Cancel selected", "/jobs", "lazaretto.js", f'[aria-label="Select {waiting.id}"]')
    expect(outcome).to_contain_text(waiting.id)
    assert cluster.state(waiting) == "cancelled"
    press("Skip selected", "/quarantine", "lazaretto.js", "#entries tbody [type=checkbox]")
    expect(outcome).to_contain_text("unit 2")
    assert parked.get(60) == 1
    press("Yes", "/reviews", "reviews.js")
    assert asking.get(60) == ["fine", True]
