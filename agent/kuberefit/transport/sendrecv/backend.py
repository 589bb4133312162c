"""Paired send and receive on torch.distributed, for networks with no RDMA.

torch is imported when a reader is expected, or else when the first one connects.
"""

import sys
import threading
import time
from importlib import import_module
from importlib.util import find_spec
from weakref import WeakSet

from kuberefit.errors import TransferFailed
from kuberefit.transport.registry import Registry
from kuberefit.transport.sendrecv.holder import Server
from kuberefit.transport.sendrecv.reader import Route
from kuberefit.v1.documents_pb2 import Endpoint, SendRecvEndpoint

_CLOSE_SECONDS = 2.0


def expect_readers() -> None:
    """Import torch in the background, or the first read would stall for seconds."""
    if "torch" not in sys.modules and find_spec("torch"):
        threading.Thread(target=import_module, args=("torch",), daemon=False).start()


class SendRecvBackend:
    def __init__(self, host: str, registry: Registry) -> None:
        self._host = host
        self._threads: WeakSet[threading.Thread] = WeakSet()
        self._server = Server(host, registry)

    def describe(self, endpoint: Endpoint) -> None:
        server = self._server
        endpoint.sendrecv.CopyFrom(
            SendRecvEndpoint(host=self._host, port=server.port, secret=server.secret)
        )

    def connect(self, endpoint: Endpoint) -> Route:
        if not 0 < endpoint.sendrecv.port < 1 << 16:
            raise TransferFailed(f"{endpoint.agent} does not serve the sendrecv transport.")
        return Route(endpoint, self._threads)

    def close(self) -> None:
        # A thread that leaves torch while the interpreter exits would abort the process.
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in [*self._server.close(), *self._threads]:
            thread.join(max(deadline - time.monotonic(), 0))
