"""Logging in to Flower by OAuth, against a mock of GitLab on loopback."""

import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from faults import fault, poison
from playwright.sync_api import expect
from servers import make_certificate


class GitLab(BaseHTTPRequestHandler):
    """Logs everybody in as the server's `email`, and sends them back to its `flower`."""

    def do_GET(self):
        address = urlsplit(self.path)
        if address.path == "/api/v4/user":
            self.answer({"email": self.server.email})
            return
        query = urlencode({"code": "code", "state": dict(parse_qsl(address.query))["state"]})
        self.send_response(302)
        self.send_header("Location", f"{self.server.flower}/login?{query}")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({"access_token": "token"})

    def answer(self, value):
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def gitlab(tmp_path):
    """Flower reaches GitLab only by HTTPS."""
    key, certificate = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), GitLab) as server:
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        server.certificate = certificate
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_in_a_browser_only_who_has_logged_in_acts_and_the_log_names_them(shared, gitlab, page):
    shared.parked(job := shared.start(2, {2: fault(poison)}))
    base = gitlab.flower = shared.start_flower(
        "--auth=.*@example.com",
        "--auth-provider=flower.views.auth.GitLabLoginHandler",
        "--oauth2-key=key",
        "--oauth2-secret=secret",
        # Flower's port is not chosen yet, so the mock is told where to go back to.
        "--oauth2-redirect-uri=/login",
        FLOWER_GITLAB_OAUTH_DOMAIN=f"127.0.0.1:{gitlab.server_port}",
        SSL_CERT_FILE=str(gitlab.certificate),
    )
    entry = f"{base}/quarantine/{job.id}"
    skip, outcome = page.get_by_role("button", name="Skip"), page.locator("#outcome")

    gitlab.email = "stranger@example.org"
    assert page.goto(entry).status == 403
    assert job.id not in page.content()

    gitlab.email = "ada@example.com"
    page.goto(f"{base}/login")
    page.goto(entry)
    page.context.clear_cookies(name="user")
    expect(page.locator("#lz-stale")).to_contain_text("Your login to Flower has ended")
    skip.click()
    expect(outcome).to_contain_text("Log in to Flower first.")
    assert not shared.records(job, "action")

    page.reload()
    page.goto(entry)
    skip.click()
    expect(page.locator("#state")).to_have_text("succeeded")
    assert shared.records(job, "action")[0]["who"] == "ada@example.com (Flower)"
