import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import Nginx


@pytest.fixture
def behind_nginx(cluster):
    """Gives a function that starts Flower behind nginx, and returns its address there."""

    def start():
        flower = cluster.start_flower("--url-prefix=ops", LAZARETTO_FLOWER_ALLOW_CHANGES="true")
        cluster.others.append(nginx := Nginx(cluster.folder, flower))
        return nginx.url

    return start


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        page = browser.new_page(
            viewport={"width": 1280, "height": 800},
            # Its offset tells the browser's times from those of the server.
            timezone_id="Asia/Kathmandu",
            # The mock of a login has a certificate of its own making.
            ignore_https_errors=True,
        )
        page.problems = []
        page.questions = []
        page.on("dialog", lambda dialog: page.questions.append(dialog.message))
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or page.problems.append(r.url))
        page.on("dialog", lambda d: d.accept() if d.type == "confirm" else page.problems.append(d))
        yield page
        browser.close()
    assert page.problems == []
