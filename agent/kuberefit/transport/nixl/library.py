"""Loads NIXL and starts one of its agents, leaving the host program as it was."""

import logging
import logging.config
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kuberefit.errors import TransferFailed

_STARTING = threading.Lock()
# Threads that share a UCX worker take turns to copy.
_MAX_WORKERS = 4


def start(name: str, interface: str) -> tuple[Any, Any]:
    """NIXL's bindings and an agent. Given an interface, UCX uses no other network device."""
    # With UCX's default lock, the progress thread spins for as long as another thread copies.
    settings = "USE_MT_MUTEX=y" + (f",NET_DEVICES={interface}" if interface else "")
    workers = min(_MAX_WORKERS, len(os.sched_getaffinity(0)))
    options = {"num_workers": str(workers), "engine_config": settings}
    with _STARTING, _logging_kept(), _ucx_logs_on_stderr():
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


@cache
def _bindings() -> Any:
    """`nixl` picks the build that suits torch, and may import torch to find out.

    A process without torch, such as a sidecar, has only host memory, for which any build will do.
    """
    builds = () if "torch" in sys.modules else ("nixl_cu13", "nixl_cu12")
    return import_module(next(filter(find_spec, builds), "nixl"))._bindings


@contextmanager
def _logging_kept() -> Iterator[None]:
    """On import NIXL calls dictConfig, which closes every handler and adds one for stdout."""
    configure, raise_exceptions = logging.config.dictConfig, logging.raiseExceptions

    def unless_nixl(config: Any) -> None:
        if list(config.get("loggers", ())) != ["nixl"]:
            configure(config)

    logging.config.dictConfig = unless_nixl
    try:
        yield
    finally:
        logging.config.dictConfig, logging.raiseExceptions = configure, raise_exceptions


@contextmanager
def _ucx_logs_on_stderr() -> Iterator[None]:
    """UCX reads this variable once, when it is loaded, and logs to stdout without it."""
    chosen = "UCX_LOG_FILE" in os.environ
    os.environ.setdefault("UCX_LOG_FILE", "stderr")
    try:
        yield
    finally:
        if not chosen:
            del os.environ["UCX_LOG_FILE"]
