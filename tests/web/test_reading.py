"""The pages and downloads of a job's outputs, result, log and failures, in the real Flower."""

import http.client
import json
from email.message import Message
from unittest.mock import patch

import pytest
import requests
from cluster import HOSTILE
from faults import fault, hold, poison
from inline import Bench, poisoned
from playwright.sync_api import expect

from lazaretto.storage.backends.base import all_names


def stored(cluster, lz, body):
    """Run a job here, and put its log into the cluster's store as that of the job "job"."""
    (bench := Bench(lz, body)).result()
    bench.log().reader.copy_to(store := cluster.dispatcher.catalog.store)
    return store


def get_as_nginx_does(url):
    with patch.multiple(http.client.HTTPConnection, _http_vsn=10, _http_vsn_str="HTTP/1.0"):
        return requests.get(url)


@pytest.mark.long
def test_downloads_are_what_the_commands_print_and_a_broken_one_fails(cluster, lz):
    def body(job):
        items = [{"a": "=é", "unit": 1}, HOSTILE, None, 0]
        job.map(HOSTILE, lambda item: poisoned() if item == 0 else item, items, on_poison="skip")
        job.map("large", lambda n: f"{n:02}" * 150_000, range(40))
        return {"text": "é" * 5000}

    store = stored(cluster, lz, body)
    base = f"{cluster.start_flower('--url-prefix=ops')}/ops/jobs/job"
    for path, query, arguments in (
        ("outputs", {"format": "jsonl"}, []),
        ("outputs", {"format": "csv"}, []),
        ("outputs", {"format": "csv", "flat": 1}, ["--flat"]),
        ("outputs", {"format": "jsonl", "key": 2}, ["--key", 2]),
        ("failures", {"format": "csv"}, []),
        ("failures", {"format": "jsonl"}, []),
    ):
        stage = [HOSTILE] * (path == "outputs")
        printed = cluster.cli(path, "job", *stage, "--format", query["format"], *arguments)
        answer = requests.get(f"{base}/{path}", query | {"stage": stage})
        assert answer.content == printed.stdout_bytes
        header = Message()
        header["Content-Disposition"] = answer.headers["Content-Disposition"]
        assert header.get_filename().replace("_", "").replace("-", "").replace(".", "").isalnum()
    assert requests.get(f"{base}/result?format=json").json() == {"text": "é" * 5000}
    for path, status in {
        "outputs?stage=large&format=xls": 400,
        "outputs?stage=large&after=x": 400,
        "outputs?format=csv": 400,
        "outputs?stage=other": 404,
        "outputs?stage=other&format=csv": 404,
        "outputs?stage=large&key=99&format=csv": 404,
        "outputs?stage=large&after=999": 200,
        "log?from=999": 200,
        "log?to=0": 200,
    }.items():
        assert requests.get(f"{base}/{path}").status_code == status, path

    large = f"{base}/outputs?stage=large&format=jsonl"
    whole = cluster.cli("outputs", "job", "large").stdout_bytes
    assert requests.get(large).content == whole
    answer = get_as_nginx_does(large)
    assert (answer.content, answer.headers["Content-Length"]) == (whole, str(len(whole)))
    last = [r for r in cluster.lz.jobs.log("job") if r.get("units")][-1]["units"][-1]["blob"]
    assert last in all_names(store, "logs/job/values")
    store.delete(f"logs/job/values/{last}")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        requests.get(large)
    assert get_as_nginx_does(large).status_code == 503
    assert "Traceback" not in (cluster.folder / "flower.log").read_text()


@pytest.mark.long
def test_in_a_browser_read_the_outputs_result_and_log_of_a_job(cluster, page):
    cluster.start_worker()
    job = cluster.start(120, {7: fault(poison), 110: fault(hold)}, on_poison="skip")
    base = f"{cluster.start_flower('--url-prefix=ops')}/ops/jobs/{job.id}"
    cluster.wait_for_unit(110)

    def look_up(key):
        page.get_by_label("Key").fill(key)
        with page.expect_navigation():
            page.keyboard.press("Enter")

    page.goto(f"{base}/outputs?stage=square")
    outputs = page.locator("#outputs tbody code")
    squares = [str(n * n) for n in range(1, 121) if n != 7]
    expect(outputs).to_have_text(squares[:50])
    page.get_by_role("link", name="Next").first.click()
    expect(outputs).to_have_text(squares[50:100])
    page.get_by_role("link", name="Previous").first.click()
    expect(outputs).to_have_text(squares[:50])
    for key, said in {"7": "was skipped", "115": "not done yet", HOSTILE: "<img src=x"}.items():
        look_up(key)
        expect(page.locator("#no-output")).to_contain_text(said)
    look_up("12")
    expect(page.locator("#output")).to_have_text("144")

    page.goto(f"{base}/outputs?stage=square&before=end")
    cluster.set("go")
    expect(outputs).to_have_text(squares[-50:])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download as JSON lines").click()
    lines = download.value.path().read_text().splitlines()
    assert [str(json.loads(line)["output"]) for line in lines] == squares
    page.goto(f"{base}/result")
    expect(page.locator("#result")).to_have_text(str(job.get(60)))


@pytest.mark.long
def test_in_a_browser_what_is_long_says_so_and_leads_to_the_rest(cluster, lz, page):
    values = ["\n" + HOSTILE, "a" * 999 + "z", "b" * 30_000 + "z", "c" * 2**21]

    def body(job):
        job.map("long", str, values)
        return [job.step(f"step {n}", abs, n) for n in range(900)]

    stored(cluster, lz, body)
    base = f"{cluster.start_flower()}/jobs/job"
    page.set_viewport_size({"width": 390, "height": 800})

    def fits():
        return page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    page.goto(f"{base}/outputs?stage=long")
    assert page.locator("main img").count() == 0
    page.get_by_text("Show all").click()
    expect(page.locator("#unit-2 pre")).to_have_text(values[1])
    assert fits()
    page.get_by_text("Show more").click()
    page.get_by_role("link", name="Open the whole output").click()
    expect(page.locator("#output")).to_have_text(values[2])

    page.goto(f"{base}/result")
    assert json.loads(page.locator("#result").text_content()) == [*range(900)]

    page.goto(base)
    expect(page.locator("#log")).to_contain_text("not the whole log")
    page.get_by_role("link", name="Read the whole log").click()
    page.wait_for_url("**/log")
    assert fits()
    numbers = page.locator(".lz-log td:first-child")
    seen = numbers.all_text_contents()
    while (following := page.get_by_role("link", name="Next")).count():
        with page.expect_navigation():
            following.first.click()
        seen += numbers.all_text_contents()
    assert seen == [str(record["seq"]) for record in cluster.lz.jobs.log("job")]
