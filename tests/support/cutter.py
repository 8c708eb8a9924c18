"""A TCP relay in front of a database, which lets a test step in at a commit."""

import select
import socket
import socketserver
import threading
from contextlib import suppress

# What `at_commit` may return. The commit never arrives; its answer never does; or the client is cut
# off while the server is left with the open transaction.
LOSE_COMMIT, LOSE_ANSWER, LEAVE_OPEN = "lose commit", "lose answer", "leave open"


class Cutter(socketserver.ThreadingTCPServer):
    """Calls `at_commit(client_port)` before it passes on the commit of a receipt."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.port = upstream_port, self.server_address[1]
        self.at_commit = lambda client_port: None
        self.clients = set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def cut_all(self):
        for client in [*self.clients]:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.cut_all()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        self.server.clients.add(client)
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.upstream_port)) as server,
        ):
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            fault = self._relay(client, server)
            client.shutdown(socket.SHUT_RDWR)
            if fault in (LOSE_ANSWER, LEAVE_OPEN):
                server.recv(2**16)
        self.server.clients.discard(client)

    def _relay(self, client, server):
        has_receipt = False
        while True:
            sender = select.select([client, server], [], [])[0][0]
            if not (data := sender.recv(2**16)):
                return None
            fault = None
            has_receipt |= sender is client and b"SET receipt" in data
            if sender is client and has_receipt and data.strip(b"\0").endswith(b"COMMIT"):
                has_receipt = False
                fault = self.server.at_commit(self.client_address[1])
            if fault not in (LOSE_COMMIT, LEAVE_OPEN):
                (server if sender is client else client).sendall(data)
            if fault:
                return fault
