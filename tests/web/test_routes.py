"""Our routes in the real Flower, over HTTP."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from cluster import CELERY
from faults import fault, hold, poison, sigkill
from servers import KEY, SECRET, wait_for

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


def xsrf_headers(answer):
    token = answer.cookies.get("_xsrf", "")
    return {"X-XSRFToken": token, "Cookie": f"_xsrf={token}"}


def post(base, path, auth=None, headers=(), **body):
    headers = xsrf_headers(requests.get(f"{base}/api/lazaretto/jobs", auth=auth)) | dict(headers)
    return requests.post(f"{base}/{path}", json=body, auth=auth, headers=headers)


@pytest.fixture
def job(shared):
    shared.parked(job := shared.start(3, {2: fault(poison)}))
    return job


def test_every_route_honours_the_login_the_prefix_and_xsrf_from_flowerconfig(shared, job):
    config = shared.folder / "flowerconfig.py"
    config.write_text("import lazaretto.web.plugin\n")
    options = [f"--conf={config}", "--basic-auth=ann:pw", "--url-prefix=ops", "--address=127.0.0.1"]
    base = shared.start_flower(*options, command=CELERY) + "/ops"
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
    assert listed == shared.json("quarantine", "list")
    assert requests.get(f"{base}/api/lazaretto/jobs/nope", auth=LOGIN).status_code == 404
    assert post(base, changes[0], LOGIN, unit="x").status_code == 400
    assert post(base, "api/lazaretto/selection/skip", LOGIN).status_code == 400
    assert not shared.records(job, "action")

    assert post(base, changes[0], LOGIN, reason="a & b").status_code == 200
    assert post(base, changes[0], LOGIN).status_code == 409
    [record] = shared.records(job, "action")
    assert (record["who"], record["why"]) == ("ann (Flower)", "a & b")


def test_changes_are_refused_when_read_only_or_with_no_login(shared, job):
    allowed = {"LAZARETTO_FLOWER_ALLOW_CHANGES": "true"}
    cases = [
        (shared.start_flower("--read-only", **allowed), {}, "read-only"),
        (shared.start_flower(), {}, "--basic-auth"),
        (shared.start_flower(**allowed), {"Host": "evil.example"}, "only at http://127.0.0.1"),
    ]
    for base, headers, message in cases:
        for path in routes(job)[1]:
            answer = post(base, path, headers=headers)
            assert (answer.status_code, message in answer.json()["error"]) == (403, True)
    for path in ("quarantine", f"quarantine/{job.id}"):
        page = requests.get(f"{cases[0][0]}/{path}").text
        assert (job.id in page, "data-act=" in page, "checkbox" in page) == (True, False, False)
    assert not shared.records(job, "action")


def test_a_login_by_oauth_guards_every_route_too(shared, job):
    provider = "--auth-provider=flower.views.auth.GithubLoginHandler"
    base = shared.start_flower("--auth=.*@example.org", provider)
    for path in routes(job)[0]:
        answer = requests.get(f"{base}/{path}", allow_redirects=False)
        assert answer.status_code == (403 if "api/" in path else 302)


def test_a_store_that_hangs_does_not_block_flower(cluster, proxy):
    base, asked, answer = cluster.start_flower(), threading.Event(), threading.Event()
    proxy.fault = lambda method, path: "slow" in path and (asked.set() or answer.wait(60)) and None
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(requests.get, f"{base}/jobs/slow")
        assert asked.wait(60)
        assert requests.get(f"{base}/healthcheck").text == "OK"
        assert not slow.done()
        answer.set()
    assert slow.result().status_code == 404


@pytest.mark.long
def test_flowers_own_task_list_shows_a_parked_job_and_then_its_release(cluster):
    base = cluster.start_flower(FLOWER_UNAUTHENTICATED_API="true")
    worker = cluster.start_worker("-E")
    wait_for(lambda: requests.get(f"{base}/api/workers?status=1").json())
    job = cluster.start(3, {1: fault(poison, times=1), 2: fault(hold)})

    def shown():
        return requests.get(f"{base}/api/tasks").json().get(job.id, {}).get("state")

    wait_for(lambda: shown() == "QUARANTINED")
    cluster.lz.quarantine.retry(job.id)
    wait_for(lambda: shown() == "STARTED")
    cluster.set("go")
    wait_for(lambda: shown() == "SUCCESS")
    assert list(requests.get(f"{base}/api/workers?status=1").json()) == [worker.name]
    assert "Access-Control-Allow-Origin" not in requests.get(f"{base}/quarantine").headers


def test_a_check_that_crashes_leaves_flower_up(shared):
    shared.parked(job := shared.shop.fragile_check.delay())
    base = shared.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    refused = post(base, f"api/lazaretto/quarantine/{job.id}/supply", output=0)
    assert (refused.status_code, "SIGSEGV" in refused.json()["error"]) == (409, True)
    assert post(base, f"api/lazaretto/quarantine/{job.id}/supply", output=5).ok
    assert job.get(60) == 5


def test_routes_pick_an_entry_by_stage_and_refuse_a_stale_token(shared):
    base = shared.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    (job := shared.shop.two_maps.delay()).get(60)
    path = f"api/lazaretto/quarantine/{job.id}"
    assert requests.get(f"{base}/{path}?unit=1").status_code == 409
    entry = requests.get(f"{base}/{path}?unit=1&stage=second").json()
    assert entry == shared.json("quarantine", "show", job.id, "--unit=1", "--stage=second")
    codes = [post(base, f"{path}/dismiss", token=entry["token"]).status_code for _ in range(2)]
    assert (codes, [each.stage for each in shared.lz.quarantine.list()]) == ([200, 409], ["first"])


def test_secrets_stay_out_of_the_log_route_and_typed_numbers_and_rows_are_whole(shared):
    (path := shared.folder / "in.csv").write_text("Id,Price\n1,2.00\n2,oops\n")
    shared.parked(job := shared.shop.priced.delay(str(path), "hunter22"))
    base = shared.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    assert "hunter22" not in requests.get(f"{base}/api/lazaretto/jobs/{job.id}/log").text
    assert f"/jobs/{job.id}/failures?rows=1" in requests.get(f"{base}/jobs/{job.id}").text
    rows = requests.get(f"{base}/jobs/{job.id}/failures?rows=1").content.decode("utf-8-sig")
    assert rows.startswith("Id,Price,lazaretto_error\r\n2,oops,")
    headers = xsrf_headers(requests.get(f"{base}/api/lazaretto/jobs"))
    body = '{"input": {"id": "2", "price": 12345678901234567.10}}'
    requests.post(
        f"{base}/api/lazaretto/quarantine/{job.id}/patch", body, headers=headers
    ).raise_for_status()
    assert job.get(60) == ["2.00", "12345678901234567.10"]


@pytest.mark.long
def test_a_client_that_is_slow_to_set_up_is_no_outage(cluster):
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    (helper := cluster.folder / "keys.sh").write_text(f"sleep 7; echo '{keys}'")
    (config := cluster.folder / "aws").write_text(f"[default]\ncredential_process = sh {helper}")
    job = cluster.start(1)
    base = cluster.start_flower(
        "--basic-auth=ann:pw", AWS_CONFIG_FILE=str(config), AWS_ACCESS_KEY_ID=""
    )
    assert job.id in requests.get(f"{base}/api/lazaretto/jobs", auth=LOGIN).text


@pytest.mark.long
def test_a_store_that_is_silent_from_the_start_is_told_of_by_the_clients_timeout(cluster, proxy):
    base = cluster.start_flower("--basic-auth=ann:pw")
    back = threading.Event()
    proxy.fault = lambda *_: back.wait(60) and None
    answer = requests.get(f"{base}/api/lazaretto/jobs", auth=LOGIN)
    back.set()
    assert (answer.status_code, "ReadTimeoutError" in answer.text) == (503, True)


def test_a_change_that_meets_an_outage_says_whether_it_may_have_been_made(cluster, proxy):
    job = cluster.start(1)
    base = cluster.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")

    def pause_while(is_down):
        """The request just before it finds the store well."""
        proxy.fault = lambda *_: None
        headers = xsrf_headers(wait_for(lambda: requests.get(f"{base}/api/lazaretto/jobs")))
        proxy.fault = lambda method, path: "down" if is_down(method) else None
        answer = requests.post(f"{base}/api/lazaretto/jobs/{job.id}/pause", headers=headers)
        assert answer.status_code == 503
        return answer.text

    assert "Nothing was changed." in pause_while(lambda method: True)
    assert "may have been recorded" in pause_while(lambda method: method == "PUT")
    proxy.fault = lambda *_: None
    assert not cluster.records(job, "action")


def test_no_face_repeats_a_payment_whose_process_was_killed_for_a_whole_group(shared):
    base = shared.start_flower(LAZARETTO_FLOWER_ALLOW_CHANGES="true")
    jobs = [shared.start(1, {1: fault(sigkill)}, idempotent=False) for _ in range(2)]
    [fingerprint] = {shared.parked(job).fingerprint for job in jobs}
    path = "api/lazaretto/selection/retry"
    plan = post(base, path, fingerprint=fingerprint, preview=True).json()
    assert (plan["count"], len(plan["left"]), plan["body"]) == (0, 2, {"tokens": {}})
    by_route = post(base, path, fingerprint=fingerprint).json()
    by_cli = shared.cli("quarantine", "retry", "--all", "--yes", "--json", expect=1).stdout
    assert by_route == json.loads(by_cli) and all(each["refused"] for each in by_route)
    assert not any(shared.records(job, "action") for job in jobs)

    path = f"api/lazaretto/quarantine/{jobs[0].id}/retry"
    plan = post(base, path, preview=True).json()
    assert plan["must_confirm"] and "may have had its effect" in plan["question"]
    shared.set("fixed")
    assert post(base, path, **plan["body"]).json()["message"].startswith("Recorded: retry")
    assert jobs[0].get(60) == 1
