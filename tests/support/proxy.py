"""An S3 server that misbehaves on request: a proxy in front of a real one."""

import http.client
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

CODES = {409: "ConditionalRequestConflict", 500: "InternalError", 503: "SlowDown"}


class Bill(NamedTuple):
    writes: float
    reads: float
    dollars: float


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, "down", "lose reply" or "ignore condition".

    It may also give a whole error, as its status, code and message.
    """

    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream_port, self.requests, self.times = upstream_port, [], []
        self.fault = lambda method, path: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request all the time."""

    def bill(self, share=1):
        """At S3 Standard's prices, where a listing counts as a write and a delete is free."""
        paid = [(method, path) for method, path in self.requests if method != "DELETE"]
        writes = sum(method in ("PUT", "POST") or "list-type" in path for method, path in paid)
        reads = len(paid) - writes
        return Bill(writes * share, reads * share, (writes * 0.005 + reads * 0.0004) / 1000 * share)

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            # Its sender was killed. MinIO would lock the key, and wait for more.
            self.close_connection = True
            return None
        self.server.times.append(time.time())
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, tuple):
            status, code, message = fault
            error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
            return self.answer(status, [], error.encode())
        if fault in CODES:
            return self.answer(fault, [], f"<Error><Code>{CODES[fault]}</Code></Error>".encode())
        self.close_connection = fault in ("down", "lose reply")
        if fault == "down":
            return None
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        content = reply.read()
        upstream.close()
        if fault == "lose reply":
            return None
        if fault == "ignore condition" and reply.status == 412:
            return self.answer(200, [], b"")
        return self.answer(reply.status, reply.getheaders(), content)

    def answer(self, status, headers, content):
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                    self.send_header(name, value)
            stated = dict(headers).get("Content-Length", 0)
            self.send_header("Content-Length", stated if self.command == "HEAD" else len(content))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = relay
