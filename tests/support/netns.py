"""Hosts on one machine: network namespaces around a bridge. This needs root.

Nothing changes in the machine's own namespace. A namespace lasts as long as a process that waits on
a pipe from us, so none outlives us, however we end.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

CLONE_NEWNET = 0x40000000
# tests/conftest.py sets these to keep traffic on loopback, which a host must leave.
LOOPBACK_SETTINGS = ("UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME")


@dataclass(frozen=True)
class Host:
    """Its first interface is eth0, at `address`. It can be sent to another process."""

    pid: int
    address: str = ""

    def command(self, *argv):
        """The command line that runs `argv` on this host, in the process that it starts."""
        unset = [f"--unset={name}" for name in LOOPBACK_SETTINGS]
        return ["nsenter", f"--target={self.pid}", "--net", "env", *unset, *map(str, argv)]

    def run(self, line):
        subprocess.run(self.command(*line.split()), check=True)

    def enter(self):
        """Move the calling thread here, and so the threads that it starts later."""
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns failed")
        for name in LOOPBACK_SETTINGS:
            os.environ.pop(name, None)

    def sent_bytes(self, interface="eth0"):
        """As the kernel counts them, with headers."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()[2:]
        counters = dict(line.strip().split(":") for line in lines)
        return int(counters[interface].split()[8])


class Network(ExitStack):
    """The subnet 10.77.`number`.0/24. With `rate`, such as "1gbit", every link is held to it."""

    def __init__(self, rate=None, number=0):
        super().__init__()
        _require_tools()
        self._rate, self._number, self._ports = rate, number, 0
        self._selector = Host(self._namespace())
        self._selector.run("ip link add bridge0 type bridge")
        self._selector.run("ip link set bridge0 up")

    def add_zone(self, name, rate):
        """A bridge of its own, behind a link that is held to `rate` each way."""
        self._selector.run(f"ip link add bridge{name} type bridge")
        self._selector.run(f"ip link set bridge{name} up")
        self._selector.run(f"ip link add into{name} type veth peer name outof{name}")
        for end, bridge in ((f"into{name}", "bridge0"), (f"outof{name}", f"bridge{name}")):
            self._selector.run(f"ip link set {end} master {bridge} up")
            self._selector.run(f"tc qdisc add dev {end} {_limit(rate)}")

    def bytes_into(self, zone):
        return self._selector.sent_bytes(f"into{zone}")

    def host(self, zone="0"):
        pid = self._namespace()
        Host(pid).run("ip link set lo up")
        return Host(pid, self.attach(Host(pid), "eth0", zone))

    def attach(self, host, interface, zone="0"):
        """Give a host an interface on this network, and return its address."""
        self._ports += 1
        port, address = f"port{self._ports}", f"10.77.{self._number}.{self._ports}"
        self._selector.run(f"ip link add {port} type veth peer name {interface} netns {host.pid}")
        self._selector.run(f"ip link set {port} master bridge{zone} up")
        host.run(f"ip address add {address}/24 dev {interface}")
        host.run(f"ip link set {interface} up")
        if self._rate:
            limit = _limit(self._rate)
            host.run(f"tc qdisc add dev {interface} {limit}")
            self._selector.run(f"tc qdisc add dev {port} {limit}")
        return address

    def plug(self, address, connected):
        """Pull a link's cable, or put it back. The host at its end is not told."""
        bridge = "master bridge0" if connected else "nomaster"
        self._selector.run(f"ip link set port{address.rsplit('.', 1)[1]} {bridge}")

    def _namespace(self):
        command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(keeper)
        if not keeper.stdout.readline():
            raise PermissionError("Network namespaces need root.")
        return keeper.pid


def _limit(rate):
    return f"root tbf rate {rate} burst 256kb latency 50ms"


def _require_tools():
    if os.geteuid():
        raise PermissionError("Network namespaces need root.")
    if not all(map(shutil.which, ("ip", "tc", "nsenter", "unshare"))):
        for action in (["update"], ["install", "--yes", "iproute2", "util-linux"]):
            subprocess.run(["apt-get", "-qq", *action], check=True, stdout=subprocess.DEVNULL)
