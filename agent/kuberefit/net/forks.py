"""Keeps a forked child from using its parent's objects, or from holding its sockets open."""

import os
import socket
from weakref import WeakSet

from kuberefit.errors import RefitError


class ForkGuard:
    """Remembers the process that made an object."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def here(self) -> bool:
        return self._pid == os.getpid()

    def check(self) -> None:
        if not self.here:
            raise RefitError("It was made before this process was forked. Make a new one here.")


_sockets: WeakSet[socket.socket] = WeakSet()


def close_on_fork(opened: socket.socket) -> socket.socket:
    """Have forked children close this socket, or they would hide this process's death."""
    _sockets.add(opened)
    return opened


def _close_in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
