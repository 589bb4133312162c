"""Finds this machine's addresses, and which other processes could read this one's memory."""

import ctypes
import fcntl
import hashlib
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kuberefit.errors import RefitError

_SIOCGIFADDR = 0x8915
_PR_GET_DUMPABLE = 3


def addresses() -> dict[str, str]:
    """Give the address of each interface that has one: IPv4, else IPv6 of global scope."""
    found = {}
    with suppress(FileNotFoundError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, _, _, scope, _, name = line.split()
            if scope == "00":
                found[name] = socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def address_of(interface: str) -> str:
    known = addresses()
    if interface not in known:
        raise RefitError(
            f"No network interface named {interface!r} has an address. "
            f"These have one: {', '.join(sorted(known)) or 'none'}."
        )
    return known[interface]


def interface_of(address: str) -> str:
    return next((name for name, own in addresses().items() if own == address), "")


def ucx_may_use(*names: str) -> bool:
    """Whether UCX_TLS leaves UCX a transport that goes by one of these names."""
    setting = os.environ.get("UCX_TLS") or "all"
    listed = any(entry in (*names, "all") for entry in setting.lstrip("^").split(","))
    return listed != setting.startswith("^")


def attach_obstacle() -> str:
    """Say why other processes of this user could not read this one's memory, if they cannot."""
    if not ucx_may_use("cma", "sm", "shm"):
        return "UCX_TLS leaves out cma"
    libc = ctypes.CDLL(None, use_errno=True)
    byte = ctypes.c_char()
    span = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    if libc.process_vm_readv(os.getpid(), span, one, span, one, flags) != 1:
        return f"process_vm_readv fails: {os.strerror(ctypes.get_errno())}"
    if libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) != 1:
        return "the process is not dumpable"
    # At scope 1, UCX lifts the restriction for its own process.
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 1:
        return "kernel.yama.ptrace_scope is over 1"
    return ""


class Domains(NamedTuple):
    """Names the processes that can read this one's memory directly, for each kind of memory.

    Two processes can if their names are equal. A name is empty if no other process can.
    """

    # By UCX's cma.
    host: str
    # From GPU to GPU, by UCX's cuda_ipc.
    device: str

    @classmethod
    def here(cls) -> "Domains":
        status = Path("/proc/self/status").read_text().splitlines()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        pid, user, ipc = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user", "ipc"))
        rights = (line for line in status if line.startswith(("Uid:", "Gid:", "CapPrm:")))
        return cls(
            "" if attach_obstacle() else _hashed(boot, pid, user, *rights),
            _hashed(boot, pid, ipc) if ucx_may_use("cuda_ipc", "cuda") else "",
        )

    @classmethod
    def decode(cls, text: str) -> "Domains":
        host, _, device = text.partition("/")
        return cls(host, device)

    def shares_host(self, other: "Domains") -> bool:
        return bool(self.host) and self.host == other.host

    def shares_device(self, other: "Domains") -> bool:
        return bool(self.device) and self.device == other.device

    def encode(self) -> str:
        return "/".join(self)


def _hashed(*facts: str) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:32]
