"""Installs the programs that tests need from conda-forge into .tools/, with no conda and no root.

`python -m tests.support.programs buf` prints a program's path.
"""

import asyncio
import fcntl
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"

KUBERNETES = "1.34.*"
PACKAGES = {
    "buf": "buf",
    "coredns": "coredns",
    "etcd": "etcd",
    "garage": "garage",
    "helm": "kubernetes-helm",
    "kube-apiserver": f"kubernetes-server {KUBERNETES}",
    "kube-controller-manager": f"kubernetes-server {KUBERNETES}",
    "kube-proxy": f"kubernetes-node {KUBERNETES}",
    "kube-scheduler": f"kubernetes-server {KUBERNETES}",
    "kubectl": f"kubernetes-client {KUBERNETES}",
    "kubelet": f"kubernetes-node {KUBERNETES}",
    "prometheus": "prometheus",
    "weed": "seaweedfs",
    # Of this one's release, so that it can import the same packages.
    "python": f"python {sys.version_info.major}.{sys.version_info.minor}.*",
    # For the packages that need it.
    "python3.12": "python 3.12.*",
}


def program(name: str) -> Path:
    """The path of a program, which is installed on first use."""
    spec = PACKAGES[name]
    prefix = TOOLS / "conda" / (name if name.startswith("python") else spec.split()[0])
    installed = prefix / ".installed"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != spec:
            asyncio.run(_install(spec, prefix))
            installed.write_text(spec)
    return prefix / "bin" / name


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    cache = TOOLS / "conda" / ".cache"
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in PACKAGES:
        sys.exit(f"Name one of: {', '.join(PACKAGES)}")
    print(program(sys.argv[1]))
