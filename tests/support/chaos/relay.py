"""A TCP relay in front of a server, which misbehaves towards some hosts on request."""

import asyncio
import random
import socket
import struct
import threading
from contextlib import suppress

# What a network can do to a host's way to a server.
REFUSED = "refused"
DROPPED = "dropped"
REQUESTS_DROPPED = "requests dropped"
REPLIES_DROPPED = "replies dropped"
# What only a server can do, to a share of the requests.
REPLIES_LOST = "replies lost"
ERRORS = "errors"
SHARE = 0.3


def s3_error(request):
    """None in the middle of a request."""
    if not request.startswith((b"GET /", b"PUT /", b"POST /", b"DELETE /")):
        return None
    status, code = random.choice([(500, "InternalError"), (503, "SlowDown")])
    body = f"<Error><Code>{code}</Code></Error>"
    head = f"HTTP/1.1 {status} {code}\r\nConnection: close\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def postgres_error(request):
    fields = b"SFATAL\0VFATAL\0C57P01\0Mterminating connection due to administrator command\0\0"
    return b"E" + struct.pack("!I", len(fields) + 4) + fields


class Relay:
    """Runs on a thread of its own. What is dropped arrives later, as TCP would see to."""

    def __init__(self, upstream_port, error_for=None):
        self._upstream_port = upstream_port
        self._error_for = error_for
        self._troubles = frozenset()
        self._connections = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def listen(self, address, host_at):
        """Returns the port. `host_at(address)` names the host that a connection comes from."""

        async def accept(reader, writer):
            peer = writer.get_extra_info("peername")
            await self._serve(peer and host_at(peer[0]), reader, writer)

        starting = asyncio.start_server(accept, address, 0, backlog=512)
        server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        return server.sockets[0].getsockname()[1]

    def set_troubles(self, troubles):
        """Each is a host's name, and what is done to it."""
        self._troubles = frozenset(troubles)
        self._loop.call_soon_threadsafe(self._reset_the_refused)

    def _reset_the_refused(self):
        for client, host in self._connections.items():
            if self._has(host, REFUSED):
                _reset(client)

    def _has(self, host, *ways):
        return any((host, way) in self._troubles for way in ways)

    def _strikes(self, host, way):
        return self._has(host, way) and random.random() < SHARE

    async def _serve(self, host, from_client, client):
        server = None
        self._connections[client] = host
        try:
            with suppress(OSError):
                # A host may be killed while it is cut off, and never say goodbye.
                _keep_alive(client.get_extra_info("socket"))
                if not self._has(host, REFUSED):
                    from_server, server = await asyncio.open_connection(
                        "127.0.0.1", self._upstream_port
                    )
                    await _until_one_ends(
                        self._pass_requests(host, from_client, server, client),
                        self._pass_replies(host, from_server, client),
                    )
        finally:
            del self._connections[client]
            client.close()
            if server:
                server.close()

    async def _pass_requests(self, host, from_client, server, client):
        while data := await from_client.read(2**16):
            while self._has(host, DROPPED, REQUESTS_DROPPED):
                await asyncio.sleep(0.05)
            if self._strikes(host, ERRORS) and (error := self._error_for(data)):
                client.write(error)
                return
            server.write(data)
            await server.drain()

    async def _pass_replies(self, host, from_server, client):
        while data := await from_server.read(2**16):
            while self._has(host, DROPPED, REPLIES_DROPPED):
                await asyncio.sleep(0.05)
            if self._strikes(host, REPLIES_LOST):
                return
            client.write(data)
            await client.drain()


async def _until_one_ends(*coroutines):
    tasks = [asyncio.create_task(each) for each in coroutines]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _keep_alive(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 20)


def _reset(writer):
    with suppress(OSError):
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    writer.transport.abort()
