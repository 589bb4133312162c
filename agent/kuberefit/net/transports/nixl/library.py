"""Loads NIXL and starts one of its agents, leaving the host program as it was."""

import logging
import logging.config
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kuberefit.errors import TransferFailed
from kuberefit.tiles.cores import usable_cores

# The packages among which `nixl` chooses. The agent's image has one of them, and no `nixl`.
_BUILDS = ("nixl_cu13", "nixl_cu12")

_STARTING = threading.Lock()
# Threads that share a UCX worker take turns to copy.
_MAX_WORKERS = 4
# NIXL's own limit is 2, which would hold a replica that has one parent to 2 of its node's NICs.
_MAX_RAILS = 8
_READS_BY_IPC = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"


def start(
    name: str, interface: str = "", *, rails: int = 0, without: Sequence[str] = ()
) -> tuple[Any, Any]:
    """Give NIXL's bindings and a new agent, whose UCX leaves out the transports in `without`.

    Given an interface, UCX uses no other network device. It spreads a read over `rails` of them.
    The user's UCX_NET_DEVICES and UCX_MAX_RMA_RAILS win over both.
    """
    # With UCX's default lock, the progress thread spins for as long as another thread copies.
    settings = "USE_MT_MUTEX=y" + (f",NET_DEVICES={interface}" if interface else "")
    # NIXL connects only by transports that report a dead peer. Shared memory does so on request,
    # and with no RDMA it is all that lets two agents of one host meet without a TCP port.
    settings += f",MAX_RMA_RAILS={min(rails, _MAX_RAILS)}" if rails else ",MM_ERROR_HANDLING=y"
    # Where UCX has no direct way, it would else copy 8 KiB at a time, and say nothing. That is also
    # how it reads over TCP.
    settings += ",PROTO_EMULATION_ENABLE=n" if "tcp" in without else ""
    workers = min(_MAX_WORKERS, usable_cores())
    options = {"num_workers": str(workers), "engine_config": settings}
    cuda = has_cuda()
    with _STARTING, _logging_kept(), _environment(_ucx_variables(without)), beside_graphs(cuda):
        if cuda:
            # UCX would keep a peer's memory mapped after the peer has freed it. All of a process's
            # users of UCX must agree on this setting, so it stays.
            os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
        try:
            bindings = _bindings()
            config = bindings.nixlAgentConfig()
            config.syncMode = bindings.NIXL_THREAD_SYNC_RW
            config.useProgThread = True
            # In microseconds. Traffic wakes the thread at once; with no delay it spins for ever.
            config.pthrDelay = 100_000
            agent = bindings.nixlAgent(name, config)
            agent.createBackend("UCX", options)
        except Exception as error:  # NIXL's errors have no common base.
            raise TransferFailed(
                f"NIXL does not start: {error}. `kuberefit doctor` may say why."
            ) from error
    return bindings, agent


def has_cuda() -> bool:
    """Whether this process can have an NVIDIA GPU's memory. A sidecar imports no torch."""
    if sys.modules.get("torch") is None:
        return False
    from kuberefit.tiles.accelerators import reachable_kinds

    return bool(reachable_kinds())


@contextmanager
def beside_graphs(cuda: bool) -> Iterator[None]:
    """Let UCX allocate and free on a GPU while another thread records a CUDA graph.

    The caller keeps the answer of has_cuda(), since torch may ask NVML anew for each count.
    """
    with ExitStack() as stack:
        if cuda:
            from kuberefit.tiles.accelerators import DriverError, relaxed_capture

            # Where the driver does not start, as in a forked child, UCX cannot use it either.
            with suppress(DriverError):
                stack.enter_context(relaxed_capture())
        yield


def is_installed() -> bool:
    return any(map(find_spec, ("nixl", *_BUILDS)))


@cache
def _bindings() -> Any:
    """Import a build of NIXL.

    `nixl` picks the one that suits torch, and may import torch to find out. A process without
    torch, such as a sidecar, has only host memory, for which any build will do.
    """
    builds = () if "torch" in sys.modules else _BUILDS
    return import_module(next(filter(find_spec, builds), "nixl"))._bindings


@contextmanager
def _logging_kept() -> Iterator[None]:
    """Ignore NIXL's call of dictConfig, which would close every handler and add one for stdout."""
    configure, raise_exceptions = logging.config.dictConfig, logging.raiseExceptions

    def unless_nixl(config: Any) -> None:
        if list(config.get("loggers", ())) != ["nixl"]:
            configure(config)

    logging.config.dictConfig = unless_nixl
    try:
        yield
    finally:
        logging.config.dictConfig, logging.raiseExceptions = configure, raise_exceptions


def _ucx_variables(without: Sequence[str]) -> dict[str, str]:
    """Give the settings that NIXL cannot pass on: it drops any with a comma, or a set variable."""
    # UCX reads this once, when it is loaded, and logs to stdout without it.
    variables = {"UCX_LOG_FILE": os.environ.get("UCX_LOG_FILE", "stderr")}
    if has_cuda():
        # With no NVLink, UCX turns its reads by CUDA IPC off, and we only ever read.
        variables[_READS_BY_IPC] = os.environ.get(_READS_BY_IPC, "on")
    if without:
        chosen = os.environ.get("UCX_TLS") or "all"
        if chosen == "all":
            variables["UCX_TLS"] = "^" + ",".join(without)
        elif chosen.startswith("^"):
            variables["UCX_TLS"] = ",".join([chosen, *without])
        else:
            # An entry may be written as `\name` or `name:aux`.
            entries = chosen.split(",")
            left = [each for each in entries if each.lstrip("\\").split(":")[0] not in without]
            variables["UCX_TLS"] = ",".join(left) or "self"
    return variables


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set variables for C code alone, so that threads that read `os.environ` are not misled."""
    for name, value in variables.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in variables:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
