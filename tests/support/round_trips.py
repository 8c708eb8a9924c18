"""A relay in front of Redis, which notes each request. A pipeline is one request."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class RoundTrips(list):
    def of_job(self, job_id):
        """With Celery's own, of which the fetch and the acknowledgement do not name the job.

        The worker's lease lists all its jobs ten times a second, and does not count.
        """
        return 2 + sum(job_id.encode() in each and b":leases" not in each for each in self)


@contextmanager
def counting_round_trips(cluster):
    """Have all that the cluster starts from now on reach Redis through the relay."""
    trips = RoundTrips()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            client = self.request
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                while True:
                    for source in select.select([client, server], [], [])[0]:
                        if not (data := source.recv(2**20)):
                            return
                        if source is client:
                            trips.append(data)
                        (server if source is client else client).sendall(data)

    port = cluster.redis.port
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads, relay.block_on_close = True, False
        url = cluster.redis.url.replace(f":{port}", f":{relay.server_address[1]}")
        cluster.given |= {"broker": url, "redis_url": url}
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield trips
        finally:
            relay.shutdown()
