"""Lets the user's process fork. A child has copies of our objects, but none of their threads.

By default gRPC restarts its threads in a forked child. They then finish the parent's calls with
state that lay on the stacks of the parent's threads, which aborts about one child in a hundred.
"""

import ctypes
import importlib
import os
import shutil
import sys
import tempfile
import threading
from types import ModuleType
from typing import Any
from weakref import WeakSet

import grpc

from kuberefit.errors import RefitError

_SETTING = "GRPC_ENABLE_FORK_SUPPORT"

_lock = threading.Lock()
# The package that each process uses, by its id.
_started: dict[int, Any] = {}
# The parent's modules, which must not be finalised in a child.
_inherited: dict[str, ModuleType] = {}
_channels: WeakSet[Any] = WeakSet()


def for_clients() -> Any:
    """Return the `grpc` package. A child whose parent has started it gets a fresh copy."""
    with _lock:
        if os.getpid() not in _started:
            ours = _SETTING not in os.environ
            os.environ.setdefault(_SETTING, "0")
            try:
                package = _import_again() if _started else grpc
                # It reads the setting once, as it makes its first channel. This one never connects.
                package.insecure_channel("127.0.0.1:0").close()
                _started[os.getpid()] = package
            finally:
                if ours:
                    del os.environ[_SETTING]
        return _started[os.getpid()]


def start_for_server() -> None:
    if for_clients() is not grpc:
        raise RefitError(
            "A Rendezvous cannot start in a process that was forked after its parent had used "
            "kuberefit. Start the process with the method 'spawn'."
        )


def spare_in_children(channel: Any) -> Any:
    """Keep forked children from finalising a channel as they exit, which could hang in gRPC."""
    _channels.add(channel)
    return channel


def _begin_in_child() -> None:
    global _lock
    _lock = threading.Lock()  # One of the parent's threads may have held it.
    # A reference in a module would not do, since the interpreter clears those as it exits.
    for channel in _channels:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


os.register_at_fork(after_in_child=_begin_in_child)


def _import_again() -> Any:
    """Import gRPC from a copy of its shared library, which gives it state of its own."""
    names = [name for name in sys.modules if name.partition(".")[0] == "grpc"]
    _inherited.update((name, sys.modules.pop(name)) for name in names)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(str(_inherited["grpc._cython.cygrpc"].__file__), folder)
        holder = sys.modules["grpc._cython"] = ModuleType("grpc._cython")
        holder.__path__ = [folder, *_inherited["grpc._cython"].__path__]
        return importlib.import_module("grpc")
