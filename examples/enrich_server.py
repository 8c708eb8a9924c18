"""A stand-in for the provider in enrich.py. The argument is its port, on this machine only."""

import json
import random
import sys
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# In any two seconds. Every so often it also asks for a pause, as a provider under load does.
MOST_REQUESTS = 460
BUSY_EVERY = 1400
ERROR_RATE = 0.02
REJECTED = {404, 1999}
BROKEN = {777}

lock = threading.Lock()
recent: deque[float] = deque(maxlen=MOST_REQUESTS)
tries: Counter[int] = Counter()


def status_of(company: int) -> int:
    with lock:
        now = time.monotonic()
        is_over = len(recent) == MOST_REQUESTS and now - recent[0] < 2
        recent.append(now)
        tries[company] += 1
        if is_over or (company % BUSY_EVERY == 0 and tries[company] == 1):
            return 429
        # Seeded, so that every run meets the same errors.
        is_unlucky = random.Random(f"{company} {tries[company]}").random() < ERROR_RATE
    if company in REJECTED:
        return 422
    return 500 if company in BROKEN or is_unlucky else 200


class Provider(BaseHTTPRequestHandler):
    """Answers `GET /companies/ID`, and prints each status."""

    def do_GET(self) -> None:
        company = int(self.path.rpartition("/")[2])
        status = status_of(company)
        time.sleep(0.02)
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"employees": company * 37 % 500}).encode())


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Provider).serve_forever()
