"""A chat completions API on loopback, whose replies the test decides."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(reply_to):
    """Yields the guides' variables. `reply_to(messages)` returns a message, or a status code."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = reply_to(request["messages"])
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Retry-After", "1")
            self.end_headers()
            body = {"choices": [{"message": reply}], "usage": {"total_tokens": 500}}
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            yield {"LLM_URL": url, "LLM_KEY": "dummy", "LLM_MODEL": "fake"}
        finally:
            server.shutdown()
