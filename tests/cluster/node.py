"""A whole one-node cluster, in namespaces of its own that have no route out. It needs root.

The node's first process is tests.cluster.node_init. When that ends, the kernel ends all the rest,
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

from tests.cluster import debian
from tests.support.control_plane import Clients, eventually
from tests.support.programs import PACKAGES, ROOT, program

STATE = debian.WORK / "node"
READY = STATE / "ready"
CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def node(images: list[Path]) -> Iterator[Clients]:
    if os.geteuid() or (CGROUPS / "cgroup.controllers").exists():
        raise RuntimeError(
            "The built-in node needs root and cgroup v1. To use another cluster, such as kind, "
            "see CONTRIBUTING.md."
        )
    for name in PACKAGES:
        if name.startswith("kube") or name in ("etcd", "coredns"):
            program(name)  # The node cannot download them.
    shutil.rmtree(STATE, ignore_errors=True)
    STATE.mkdir(parents=True)
    with _cgroups() as groups, (STATE / "init.log").open("w") as log:
        namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        init = [sys.executable, "-m", "tests.cluster.node_init", *images]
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
                eventually(lambda: READY.exists() or unshare.poll() is not None, "the node", 600)
                assert READY.exists(), (STATE / "init.log").read_text()
                enter = ["nsenter", f"--net=/proc/{unshare.pid}/ns/net"]
                yield Clients(STATE / "kubeconfig", STATE, enter)
            finally:
                if not READY.exists():
                    unshare.send_signal(signal.SIGKILL)
    shutil.rmtree(STATE / "var/lib")


def hierarchies() -> Iterator[tuple[str, str, str]]:
    """Each cgroup hierarchy's controllers, its folder's name, and this process's place in it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        yield controllers, controllers.removeprefix("name=") or "unified", place


@contextmanager
def _cgroups() -> Iterator[list[Path]]:
    """A child of our own cgroup in each hierarchy, so that the limits on us bind the node too."""
    groups = []
    try:
        for controllers, folder, place in hierarchies():
            group = CGROUPS / folder / place.lstrip("/") / f"kuberefit-node-{os.getpid()}"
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
