"""A machine's files as the RDMA probe reads them, and stand-ins for its network and GPUs."""

import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kuberefit.net.transports.nixl import agent, rdma
from kuberefit.tiles.arena import Region

NO_GID = ":".join(["0000"] * 8)
IPC_LOCK = 1 << 14
_ANCHOR = np.zeros(1, np.uint8)


def add_device(
    root: Path,
    number: int = 0,
    *,
    state: str = "4: ACTIVE",
    given: bool = True,
    layer: str = "InfiniBand",
    gid: str = NO_GID,
    driver: str = "mlx5_core",
    capabilities: int = IPC_LOCK,
) -> Path:
    device = f"sys/class/infiniband/{driver.removesuffix('_core')}_{number}"
    files = {
        f"{device}/device/infiniband_verbs/uverbs{number}/dev": "",
        f"{device}/ports/1/state": state,
        f"{device}/ports/1/link_layer": layer,
        f"{device}/ports/1/gids/0": NO_GID,
        f"{device}/ports/1/gids/1": gid,
        f"dev/infiniband/{'uverbs' if given else 'other'}{number}": "",
        "proc/self/status": f"Name:\tpython\nCapEff:\t{capabilities:016x}",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    (root / device / "device/driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    return root


def pretend_gpus(monkeypatch) -> threading.local:
    """Any GPU can be visited. The result's `devices` are those that this thread is visiting."""
    visit = threading.local()

    @contextmanager
    def visiting(devices):
        visit.devices = list(map(str, devices))
        yield
        del visit.devices

    monkeypatch.setattr("kuberefit.tiles.accelerators.visiting", visiting)
    monkeypatch.setattr(agent, "_anchor", lambda device: Region(_ANCHOR.ctypes.data, 1, device))
    return visit


def pretend_rdma(monkeypatch) -> None:
    """With this variable, the real UCX connects agents by shared memory, and needs no TCP."""
    monkeypatch.setenv("UCX_MM_ERROR_HANDLING", "y")
    monkeypatch.setattr(rdma, "probe", lambda: rdma.Verdict(("mlx5_0",)))
