import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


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
