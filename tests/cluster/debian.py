"""The container runtime and the image builder, from Debian. They are unpacked, never installed."""

import os
import subprocess
from pathlib import Path

from tests.support.programs import TOOLS

WORK = TOOLS / "cluster"
UNPACKED = WORK / "debian"
LIBRARIES = Path("usr/lib") / f"{os.uname().machine}-linux-gnu"
PACKAGES = [
    "buildah",
    "containerd",
    "containernetworking-plugins",
    "iproute2",
    "iptables",
    "mmdebstrap",
    "nftables",
    "runc",
]


def unpack() -> None:
    """Unpack PACKAGES, and those of their dependencies that this machine lacks."""
    done = UNPACKED / ".unpacked"
    if done.exists() and done.read_text().split() == PACKAGES:
        return
    lists, cache = WORK / "apt/lists", WORK / "apt/cache"
    for folder in (lists / "partial", cache / "archives/partial", UNPACKED):
        folder.mkdir(parents=True, exist_ok=True)
    apt = ["apt-get", "-qq", f"-oDir::State::lists={lists}", f"-oDir::Cache={cache}"]
    subprocess.run([*apt, "update"], check=True)
    download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
    subprocess.run([*apt, *download, *PACKAGES], check=True)
    for package in (cache / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, UNPACKED], check=True)
    done.write_text(" ".join(PACKAGES))


def environment() -> dict[str, str]:
    """All the variables that the unpacked programs need."""
    folders = ["usr/sbin", "usr/bin", "sbin", "bin"]
    return {
        "PATH": ":".join(str(root / each) for root in (UNPACKED, Path("/")) for each in folders),
        "LD_LIBRARY_PATH": str(UNPACKED / LIBRARIES),
        "XTABLES_LIBDIR": str(UNPACKED / LIBRARIES / "xtables"),
        "HOME": str(WORK),
    }
