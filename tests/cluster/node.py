"""Two nodes in two zones, in namespaces of their own that have no route out. They need root.

A node's first process is tests.cluster.node_init. When that ends, the kernel ends all the rest,
and the node's mounts, bridge and firewall rules go with its namespaces.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tests.cluster import debian
from tests.support.control_plane import Clients, eventually
from tests.support.programs import PACKAGES, ROOT, program

STATE = debian.WORK / "node"
# Both nodes have this folder as /var/lib/shared.
SHARED = STATE / "shared"
CGROUPS = Path("/sys/fs/cgroup")


class Node(NamedTuple):
    """The first one also runs the control plane and the DNS."""

    number: int

    @property
    def name(self) -> str:
        return f"node{self.number}"

    @property
    def ip(self) -> str:
        return f"10.200.{self.number}.1"

    @property
    def pods(self) -> str:
        return f"10.200.{self.number}.0/24"

    @property
    def state(self) -> Path:
        return STATE / self.name


FIRST, SECOND = NODES = Node(0), Node(1)
ALL_PODS = "10.200.0.0/16"
# The cable between the two.
LINK = "uplink"


@contextmanager
def nodes(images: list[Path]) -> Iterator[Clients]:
    """Yield clients that run in the first node's network."""
    if os.geteuid() or (CGROUPS / "cgroup.controllers").exists():
        raise RuntimeError(
            "The built-in nodes need root and cgroup v1. To use another cluster, such as kind, "
            "see CONTRIBUTING.md."
        )
    for name in PACKAGES:
        if name.startswith("kube") or name in ("etcd", "coredns"):
            program(name)  # A node cannot download them.
    shutil.rmtree(STATE, ignore_errors=True)
    (SHARED / "volume").mkdir(parents=True)  # For volume.yaml.
    with _running(FIRST, images) as first:
        _await(first, FIRST, "ready")
        enter = ["nsenter", f"--net=/proc/{first.pid}/ns/net"]
        clients = Clients(FIRST.state / "kubeconfig", STATE, enter)
        with _running(SECOND, []) as second:
            _await(second, SECOND, "isolated")
            on_first_node(clients, f"ip link add {LINK} type veth peer {LINK} netns {second.pid}")
            set_link(clients, "up")
            _await(second, SECOND, "ready")
            yield clients
    for folder in (SHARED, *(node.state / "var/lib" for node in NODES)):
        shutil.rmtree(folder)


def on_first_node(cluster: Clients, command: str) -> str:
    words = [*cluster.prefix, *command.split()]
    return subprocess.check_output(words, env=debian.environment(), text=True)


def set_link(cluster: Clients, state: str) -> None:
    """Plug the second node's cable in, or with "down" pull it out."""
    on_first_node(cluster, f"ip link set {LINK} {state}")
    if state == "up":
        route = f"{SECOND.pods} via {SECOND.ip} dev {LINK} onlink src {FIRST.ip}"
        on_first_node(cluster, f"ip route replace {route}")


@contextmanager
def _running(node: Node, images: list[Path]) -> Iterator[subprocess.Popen]:
    node.state.mkdir(parents=True, exist_ok=True)
    with _cgroups(node) as groups, (node.state / "init.log").open("w") as log:
        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        init = [sys.executable, "-m", "tests.cluster.node_init", str(node.number), *images]
        unshare = subprocess.Popen(
            ["unshare", *namespaces, "--fork", "--kill-child", "--mount-proc", *init],
            cwd=ROOT,
            env=debian.environment(),
            # The node ends when this pipe closes, also if the tests are killed.
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: [(group / "cgroup.procs").write_text("0") for group in groups],
        )
        with unshare:
            try:
                yield unshare
            finally:
                if not (node.state / "ready").exists():
                    unshare.send_signal(signal.SIGKILL)


def _await(unshare: subprocess.Popen, node: Node, mark: str) -> None:
    reached = (node.state / mark).exists
    eventually(lambda: reached() or unshare.poll() is not None, node.name, 600)
    assert reached(), (node.state / "init.log").read_text()


def hierarchies() -> Iterator[tuple[str, str, str]]:
    """Each cgroup hierarchy's controllers, its folder's name, and this process's place in it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        yield controllers, controllers.removeprefix("name=") or "unified", place


@contextmanager
def _cgroups(node: Node) -> Iterator[list[Path]]:
    """A child of our own cgroup in each hierarchy, so that the limits on us bind the node too."""
    groups = []
    try:
        for controllers, folder, place in hierarchies():
            group = CGROUPS / folder / place.lstrip("/") / f"kuberefit-{node.name}-{os.getpid()}"
            group.mkdir()
            groups.append(group)
            if controllers == "cpuset":
                for name in ("cpuset.cpus", "cpuset.mems"):
                    (group / name).write_text((group.parent / name).read_text())
        yield groups
    finally:
        eventually(lambda: all(map(_remove, groups)), "the node's cgroups to empty")


def _remove(group: Path) -> bool:
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not group.exists()
