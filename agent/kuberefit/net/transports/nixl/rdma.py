"""Finds out whether NIXL can use RDMA here. Where it cannot, UCX would take TCP in silence."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kuberefit.errors import TransferFailed
from kuberefit.net.transports.nixl import library

LOCK_REMEDY = (
    "Give the agent's container the IPC_LOCK capability (agent.ipcLock in the chart), or run "
    "ulimit -l unlimited."
)
_CAP_IPC_LOCK = 14
# UCX's names for the transports that could stand in for RDMA when an agent connects to itself.
_STAND_INS = ("tcp", "mm", "sm", "shm", "posix", "sysv", "xpmem")


class Verdict(NamedTuple):
    """The devices that work, or why none does. It is all empty on a machine that has none."""

    devices: tuple[str, ...] = ()
    problem: str = ""
    remedy: str = ""


def probe(root: Path = Path("/")) -> Verdict:
    """Start UCX with nothing but RDMA to connect by, unless sysfs already shows that it cannot."""
    verdict = survey(root)
    if not verdict.devices:
        return verdict
    names = ", ".join(verdict.devices)
    if (limit := lock_limit(root)) is not None:
        problem = f"{names} would lock every buffer, and only {limit >> 10:,} KiB may be locked"
        return Verdict((), problem, LOCK_REMEDY)
    try:
        library.start("kuberefit-probe", without=_STAND_INS)
    except TransferFailed:
        settings = ", ".join(name for name in os.environ if name.startswith("UCX_"))
        remedy = "NIXL's wheel has a driver only for mlx5 devices. UCX_LOG_LEVEL=debug says more."
        remedy = f"Check {settings}. {remedy}" if settings else remedy
        return Verdict((), f"UCX does not start on {names} without TCP", remedy)
    return verdict


def survey(root: Path = Path("/")) -> Verdict:
    """Judge by sysfs alone, where a container also sees the devices that it was not given."""
    if not (devices := sorted(root.glob("sys/class/infiniband/*"))):
        return Verdict()
    for passes, problem, remedy in (
        (
            lambda device: (device / "device/driver").resolve().name != "efa",
            "NIXL's UCX does not support EFA ({})",
            "sendrecv uses the pod's ordinary network, and needs no EFA device.",
        ),
        (
            lambda device: _is_given(root, device),
            "This process may not open {}",
            "In a pod, request the RDMA device plugin's resource.",
        ),
        (_active_ports, "No port of {} is active", "Check the links with ibstat."),
        (
            lambda device: any(map(_has_address, _active_ports(device))),
            "RoCE has no address (GID) on {} in this network namespace",
            "Give the pod an interface on that device, by Multus with macvlan or SR-IOV, or use "
            "hostNetwork.",
        ),
    ):
        if not (left := list(filter(passes, devices))):
            return Verdict((), problem.format(", ".join(each.name for each in devices)), remedy)
        devices = left
    return Verdict(tuple(device.name for device in devices))


def lock_limit(root: Path = Path("/")) -> int | None:
    """Give the number of bytes that this process may lock, or None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    status = (root / "proc/self/status").read_text(errors="replace")
    fields = dict(line.split(":", 1) for line in status.splitlines())
    exempt = int(fields["CapEff"], 16) >> _CAP_IPC_LOCK & 1
    return None if limit == resource.RLIM_INFINITY or exempt else limit


def _is_given(root: Path, device: Path) -> bool:
    return any(
        os.access(root / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK)
        for verbs in device.glob("device/infiniband_verbs/uverbs*")
    )


def _active_ports(device: Path) -> list[Path]:
    return [port for port in device.glob("ports/*") if "ACTIVE" in _text(port / "state")]


def _has_address(port: Path) -> bool:
    """Look for a GID. One of another network namespace reads as zeros, or cannot be read."""
    if _text(port / "link_layer") != "Ethernet":
        return True
    return any(_text(gid).strip("0:") for gid in port.glob("gids/*"))


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text().strip()
    return ""
