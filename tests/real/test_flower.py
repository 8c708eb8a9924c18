"""Our routes in the real Flower, over HTTP and in a browser."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from cluster import CELERY, HOSTILE
from playwright.sync_api import expect, sync_playwright
from servers import wait_for
from shop import add_up, expected

LOGIN = ("ann", "pw")


def routes(job):
    api = ["quarantine", f"quarantine/{job.id}", "jobs", f"jobs/{job.id}", f"jobs/{job.id}/log"]
    pages = [
        "quarantine",
        f"quarantine/{job.id}",
        "jobs",
        f"jobs/{job.id}",
        "lazaretto/lazaretto.js",
        "reviews",
    ]
    api.append("reviews")
    changes = [f"quarantine/{job.id}/skip", f"quarantine/{job.id}/note", f"jobs/{job.id}/cancel"]
    return (
        [*pages, *(f"api/lazaretto/{path}" for path in api)],
        [
            f"api/lazaretto/{path}"
            for path in (
                *changes,
                "selection/retry",
                "selection/jobs/cancel",
                f"reviews/{job.id}/answer",
            )
        ],
    )


def post(base, path, auth=None, headers=(), **body):
    token = requests.get(f"{base}/api/lazaretto/jobs", auth=auth).cookies.get("_xsrf", "")
    headers = {"X-XSRFToken": token, "Cookie": f"_xsrf={token}", **dict(headers)}
    return requests.post(f"{base}/{path}", json=body, auth=auth, headers=headers)


@pytest.fixture
def job(cluster):
    cluster.start_worker("-E")
    cluster.parked(job := cluster.start(3, {"2": "poison"}))
    return job


def test_every_route_honours_the_login_the_prefix_and_xsrf_from_flowerconfig(cluster, job):
    config = cluster.folder / "flowerconfig.py"
    config.write_text("import lazaretto.web.plugin\n")
    options = [f"--conf={config}", "--basic-auth=ann:pw", "--url-prefix=ops", "--address=127.0.0.1"]
    base = cluster.start_flower(*options, command=CELERY) + "/ops"
    reads, changes = routes(job)
    for path in reads:
        assert requests.get(f"{base}/{path}").status_code == 401, path
        assert requests.get(f"{base}/{path}", auth=LOGIN).status_code == 200, path
    for path in changes:
        assert post(base, path).status_code == 401
        assert "XSRF" in requests.post(f"{base}/{path}", json={}, auth=LOGIN).json()["error"]
        assert requests.get(f"{base}/{path}", auth=LOGIN).status_code == 405
    assert 'href="/ops/quarantine"' in requests.get(f"{base}/workers", auth=LOGIN).text
    listed = requests.get(f"{base}/api/lazaretto/quarantine", auth=LOGIN).json()
    assert listed == cluster.json("quarantine", "list")
    assert requests.get(f"{base}/api/lazaretto/jobs/nope", auth=LOGIN).status_code == 404
    assert post(base, changes[0], LOGIN, unit="x").status_code == 400
    assert post(base, "api/lazaretto/selection/skip", LOGIN).status_code == 400
    assert not cluster.records(job, "action")

    assert post(base, changes[0], LOGIN, reason="a & b").status_code == 200
    assert post(base, changes[0], LOGIN).status_code == 409
    [record] = cluster.records(job, "action")
    assert (record["who"], record["why"]) == ("ann (Flower)", "a & b")


def test_changes_are_refused_when_read_only_or_with_no_login(cluster, job):
    allowed = {"LAZARETTO_FLOWER_ALLOW_CHANGES": "true"}
    cases = [
        (cluster.start_flower("--read-only", **allowed), {}, "read-only"),
        (cluster.start_flower(), {}, "--basic-auth"),
        (cluster.start_flower(**allowed), {"Host": "evil.example"}, "only at http://127.0.0.1"),
    ]
    for base, headers, message in cases:
        for path in routes(job)[1]:
            answer = post(base, path, headers=headers)
            assert (answer.status_code, message in answer.json()["error"]) == (403, True)
    assert "data-post" not in requests.get(f"{cases[0][0]}/quarantine/{job.id}").text
    assert not cluster.records(job, "action")


def test_a_login_by_oauth_guards_every_route_too(cluster, job):
    provider = "--auth-provider=flower.views.auth.GithubLoginHandler"
    base = cluster.start_flower("--auth=.*@example.org", provider)
    for path in routes(job)[0]:
        answer = requests.get(f"{base}/{path}", allow_redirects=False)
        assert answer.status_code == (403 if "api/" in path else 302)


def test_a_store_that_hangs_does_not_block_flower(cluster, proxy, job):
    base, asked, answer = cluster.start_flower(), threading.Event(), threading.Event()
    proxy.fault = lambda method, path: "slow" in path and (asked.set() or answer.wait(60)) and None
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(requests.get, f"{base}/jobs/slow")
        assert asked.wait(60)
        assert requests.get(f"{base}/healthcheck").text == "OK"
        assert not slow.done()
        answer.set()
    assert slow.result().status_code == 404


def test_flowers_own_task_list_shows_a_parked_job_and_then_its_release(cluster):
    base = cluster.start_flower(FLOWER_UNAUTHENTICATED_API="true")
    worker = cluster.start_worker("-E")
    wait_for(lambda: requests.get(f"{base}/api/workers?status=1").json())
    job = cluster.start(3, {"1": "poison*1", "2": "hold"})

    def shown():
        return requests.get(f"{base}/api/tasks").json().get(job.id, {}).get("state")

    wait_for(lambda: shown() == "QUARANTINED")
    cluster.lz.quarantine.retry(job.id)
    wait_for(lambda: shown() == "STARTED")
    cluster.set("go")
    wait_for(lambda: shown() == "SUCCESS")
    assert list(requests.get(f"{base}/api/workers?status=1").json()) == [worker.name]
    assert "Access-Control-Allow-Origin" not in requests.get(f"{base}/quarantine").headers


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.problems = []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or page.problems.append(r.url))
        page.on("dialog", lambda d: d.accept() if d.type == "confirm" else page.problems.append(d))
        yield page
        browser.close()
    assert page.problems == []


@pytest.mark.long
def test_in_a_browser_find_read_and_release_a_job_and_then_a_group(cluster, page):
    cluster.start_worker(slots=2)
    crashed = cluster.start(6, {"4": "segfault", "6": "hold"})
    group = [cluster.start(n, {str(n): "raise"}, max_attempts=1) for n in (2, 3, 4)]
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
    expect(page.locator("[data-outcome]").first).to_contain_text("does not fit int")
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
    for button, state in {"Pause all": "paused", "Resume all": "waiting"}.items():
        page.get_by_text("Pause, resume or cancel several").click()
        page.get_by_role("button", name=button).click()
        expect(page.locator("#jobs .badge", has_text=state)).to_have_count(2)
    assert 500 < cluster.records(waiting[0], "action")[-1]["wait"]["seconds"] < 600

    asking = cluster.shop.asking.delay(HOSTILE)
    for name, press in {"words": "Answer", "sign": "Yes"}.items():
        wait_for(lambda name=name: [each.stage for each in cluster.lz.reviews.list()] == [name])
        page.get_by_role("link", name="Reviews").click()
        expect(page.locator("[data-review] pre").first).to_contain_text("<img src=x")
        page.get_by_label("The answer, as JSON").fill('"fine"')
        with page.expect_navigation():
            page.get_by_role("button", name=press).click()
    assert asking.get(60) == ["fine", True]


def test_a_check_that_crashes_leaves_flower_up(cluster):
    cluster.start_worker()
    cluster.parked(job := cluster.shop.fragile_check.delay())
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    refused = post(base, f"api/lazaretto/quarantine/{job.id}/supply", output=0)
    assert (refused.status_code, "SIGSEGV" in refused.json()["error"]) == (409, True)
    assert post(base, f"api/lazaretto/quarantine/{job.id}/supply", output=5).ok
    assert job.get(60) == 5


def test_routes_pick_an_entry_by_stage_and_refuse_a_stale_token(cluster):
    cluster.start_worker()
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    (job := cluster.shop.two_maps.delay()).get(60)
    path = f"api/lazaretto/quarantine/{job.id}"
    assert requests.get(f"{base}/{path}?unit=1").status_code == 409
    entry = requests.get(f"{base}/{path}?unit=1&stage=second").json()
    assert entry == cluster.json("quarantine", "show", job.id, "--unit=1", "--stage=second")
    codes = [post(base, f"{path}/dismiss", token=entry["token"]).status_code for _ in range(2)]
    assert (codes, [each.stage for each in cluster.lz.quarantine.list()]) == ([200, 409], ["first"])


@pytest.mark.long
def test_in_a_browser_an_action_takes_only_what_the_page_showed(cluster, page):
    cluster.start_worker(slots=2)
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    questions, outcome = [], page.locator("[data-last-outcome]")
    page.on("dialog", lambda dialog: questions.append(dialog.message))

    paused, *others = (cluster.shop.squares.apply_async((1,), countdown=600) for _ in range(4))
    cluster.lz.jobs.pause(paused.id)
    page.goto(f"{base}/jobs?state=paused")
    cluster.lz.jobs.pause(others[0].id)
    page.get_by_text("Pause, resume or cancel").click()
    page.get_by_role("button", name="Cancel").click()
    expect(outcome).to_contain_text("1 done, 0 refused")
    states = [cluster.state(job) for job in (paused, *others)]
    assert states == ["cancelled", "paused", "waiting", "waiting"]

    shown = [cluster.start(1, {"1": "poison"}) for _ in range(2)]
    wait_for(lambda: len(cluster.lz.quarantine.list()) == 2)
    page.goto(f"{base}/quarantine")
    cluster.parked(late := cluster.start(1, {"1": "poison"}))
    page.locator("#groups").get_by_role("button", name="Cancel").click()
    expect(outcome).to_contain_text("2 done, 0 refused")
    assert [cluster.state(job) for job in (*shown, late)] == [*["cancelled"] * 2, "quarantined"]
    assert questions == ["This will cancel 1 job.", "This will cancel 2 jobs."]

    cluster.parked(job := cluster.shop.two_steps.delay())
    page.goto(f"{base}/quarantine/{job.id}")
    page.locator("#value").fill('"meant for enrich"')
    cluster.lz.quarantine.skip(job.id)
    assert cluster.parked(job).stage == "pay"
    page.get_by_role("button", name="Skip").click()
    expect(page.locator("[data-outcome]").first).to_contain_text("skip, by")
    page.get_by_role("link", name="Jobs").click()
    page.go_back()
    assert "meant for enrich" not in page.evaluate("document.querySelector('#value')?.value || ''")
    assert cluster.lz.quarantine.show(job.id).stage == "pay"
