"""Which transports work here, found by reading through them, and which `auto` would take."""

import os
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

from kuberefit.errors import RefitError, TransferFailed
from kuberefit.tools.doctor.diagnosis import Diagnosis, Level
from kuberefit.transport import host
from kuberefit.transport.base import Region
from kuberefit.transport.nixl import library, rdma
from kuberefit.transport.switch import Switch

_BYTES = 32 << 20
_PATIENCE = 60.0
_INSTALL = "Install kuberefit's agent extra wherever an agent runs."


@cache
def nixl() -> Diagnosis:
    if not library.is_installed():
        return Diagnosis(Level.WARNING, "Not installed, so every read takes sendrecv.", _INSTALL)
    settings = ", ".join(name for name in os.environ if name.startswith(("UCX_", "NIXL_")))
    remedy = f"Check these variables: {settings}." if settings else "Install nixl again."
    return _trial("nixl", Level.WARNING, f"Until then, reads take sendrecv. {remedy}")


def sendrecv() -> Diagnosis:
    level = Level.WARNING if nixl().level == Level.OK else Level.FAILED
    return _trial(
        "sendrecv", level, "Check that this process may listen on and connect to a TCP port."
    )


def on_this_host() -> Diagnosis:
    if nixl().level != Level.OK:
        return Diagnosis(Level.WARNING, "auto takes sendrecv, because NIXL does not work.")
    if obstacle := host.attach_obstacle():
        return Diagnosis(
            Level.WARNING,
            f"auto cannot read another agent's memory directly, because {obstacle}.",
            "Change that if agents on one host share a PID namespace and a user.",
        )
    return Diagnosis(Level.OK, "auto takes nixl between agents of one PID namespace and user.")


def between_hosts(root: Path = Path("/")) -> Diagnosis:
    present = rdma.survey(root).devices
    if present and nixl().level != Level.OK:
        problem, remedy = f"{', '.join(present)} would need NIXL", "Mend NIXL first."
    else:
        devices, problem, remedy = rdma.probe(root)
        if devices:
            works = f"UCX starts on {', '.join(devices)} without TCP."
            return Diagnosis(Level.OK, f"{works} auto takes nixl with peers that have RDMA too.")
        if not problem:
            return Diagnosis(Level.OK, "No device, so between hosts auto takes sendrecv, over TCP.")
    return Diagnosis(Level.WARNING, f"{problem}, so between hosts auto takes sendrecv.", remedy)


def _trial(transport: str, level: Level, remedy: str) -> Diagnosis:
    try:
        rate = _read_through(transport)
    except RefitError as error:
        return Diagnosis(level, str(error), remedy)
    return Diagnosis(Level.OK, f"A read within this process ran at {rate / 1e9:.1f} GB/s.")


def _read_through(transport: str) -> float:
    """Bytes a second between two agents on loopback, once they have connected."""
    source, target = np.arange(_BYTES // 8), np.zeros(_BYTES // 8, np.int64)
    spans = np.array([[source.ctypes.data], [target.ctypes.data], [_BYTES]])
    with closing(Switch("doctor-holder")) as holder, closing(Switch("doctor-reader")) as reader:
        holder.register(Region(source.ctypes.data, _BYTES, owner=source))
        reader.register(Region(target.ctypes.data, _BYTES, owner=target))
        holder.serve(transport)
        link = reader.link(holder.endpoint(), transport)
        for _ in range(2):
            start = time.monotonic()
            if not link.read(*spans).wait(_PATIENCE):
                raise TransferFailed(f"A read on loopback has not landed in {_PATIENCE:.0f} s.")
        seconds = time.monotonic() - start
    if not np.array_equal(source, target):
        raise TransferFailed("A read on loopback brought the wrong bytes.")
    return _BYTES / seconds
