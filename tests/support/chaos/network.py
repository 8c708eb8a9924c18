"""The two ways to put a network between hosts and servers: namespaces, or relays on loopback."""

import os
import shutil
import subprocess

from servers import wait_for

from chaos.relay import (
    DROPPED,
    ERRORS,
    REFUSED,
    REPLIES_DROPPED,
    REPLIES_LOST,
    REQUESTS_DROPPED,
    Relay,
)

# The run's own process, which counts as a host where a server fails everyone.
OFFICE = "office"
GATEWAY = "10.77.0.1"
# When the first process in these ends, the kernel ends the others and removes their networks.
# It is a shell, which reaps orphans.
IN_NAMESPACES = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'mount -t tmpfs none /dev/shm && ip link set lo up && "$@"; exit $?', "sh"),
]


def can_make_namespaces():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "nft"))):
        return False
    trial = "ip link add name a0 type bridge && ip link add type veth && nft add table inet a0"
    return subprocess.run([*IN_NAMESPACES, "sh", "-c", trial], capture_output=True).returncode == 0


class Network:
    """A trouble is a host's name, "redis" or "store", and one of the ways in relay.py."""

    def __init__(self):
        self._troubles = []

    def disturb(self, troubles):
        self._troubles += troubles
        self._apply()

    def mend(self, troubles):
        for each in troubles:
            self._troubles.remove(each)
        self._apply()

    def _towards(self, server):
        return {(host, way) for host, each, way in self._troubles if each == server}


class Relays(Network):
    """Each host has a port of its own for each server."""

    redis_options = ()

    def connect(self, redis_port, store_relay):
        self._relays = {"redis": Relay(redis_port), "store": store_relay}

    def add_host(self, name):
        """Returns the servers' addresses for it, and what to put before its commands."""
        ports = {
            server: relay.listen("127.0.0.1", lambda address: name)
            for server, relay in self._relays.items()
        }
        return {server: f"127.0.0.1:{port}" for server, port in ports.items()}, []

    def _apply(self):
        for server, relay in self._relays.items():
            relay.set_troubles(self._towards(server))


class Namespaces(Network):
    """Each host has a network namespace, on a bridge in the run's own. nftables drops its packets.

    The store is still behind a relay, for its errors and lost replies.
    """

    redis_options = ("--bind", "127.0.0.1", GATEWAY, "--protected-mode", "no")

    def __init__(self):
        super().__init__()
        assert os.getppid() == 1, "This must run under IN_NAMESPACES, as `python -m chaos` does it."
        _ip("link add name hosts type bridge", f"addr add {GATEWAY}/24 dev hosts")
        _ip("link set hosts up")
        self._addresses = {OFFICE: GATEWAY}
        self._rules = ""

    def connect(self, redis_port, store_relay):
        self._store_relay = store_relay
        self._ports = {"redis": redis_port, "store": store_relay.listen(GATEWAY, self._host_at)}

    def _host_at(self, address):
        return next(name for name, each in [*self._addresses.items()] if each == address)

    def add_host(self, name):
        """Returns the servers' addresses for it, and what to put before its commands."""
        servers = {server: f"{GATEWAY}:{port}" for server, port in self._ports.items()}
        if name == OFFICE:
            return servers, []
        address = self._addresses[name] = f"10.77.0.{len(self._addresses) + 1}"
        # A namespace with no name lasts as long as a process is in it.
        holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        namespace = f"/proc/{holder.pid}/ns/net"
        wait_for(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
        inside = ["nsenter", f"--net={namespace}"]
        _ip(
            f"link add name {name} type veth peer name eth0 netns {holder.pid}",
            f"link set dev {name} master hosts up",
        )
        _ip(f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up", inside=inside)
        return servers, inside

    def _apply(self):
        self._store_relay.set_troubles(
            (host, way) for host, way in self._towards("store") if way in (ERRORS, REPLIES_LOST)
        )
        requests = []
        replies = []
        for host, server, way in sorted(set(self._troubles)):
            request = f"ip saddr {self._addresses[host]} tcp dport {self._ports[server]}"
            if way == REFUSED:
                requests.append(f"{request} reject with tcp reset")
            if way in (DROPPED, REQUESTS_DROPPED):
                requests.append(f"{request} drop")
            if way in (DROPPED, REPLIES_DROPPED):
                replies.append(
                    f"ip daddr {self._addresses[host]} tcp sport {self._ports[server]} drop"
                )
        rules = "flush ruleset\ntable inet chaos {\n"
        for hook, lines in (("input", requests), ("output", replies)):
            rules += f"chain {hook} {{\ntype filter hook {hook} priority 0;\n"
            rules += "".join(f"{line}\n" for line in lines) + "}\n"
        if rules != self._rules:
            subprocess.run(["nft", "-f", "-"], input=rules + "}\n", text=True, check=True)
            self._rules = rules


def _ip(*commands, inside=()):
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
