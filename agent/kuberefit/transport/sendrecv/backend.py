"""The transport for networks with no RDMA: a reader asks, and a thread of the holder sends.

Host memory crosses plain TCP streams. Only an end that has device memory imports torch.
"""

import threading
import time
from collections.abc import Callable

from kuberefit.errors import TransferFailed
from kuberefit.transport.registry import Registry
from kuberefit.transport.sendrecv.channel import SendRecvChannel
from kuberefit.transport.sendrecv.holder import Listener
from kuberefit.transport.sendrecv.pairings import Pairings
from kuberefit.v1.documents_pb2 import Endpoint, SendRecvEndpoint

_CLOSE_SECONDS = 2.0


class SendRecvBackend:
    """The sendrecv transport of one agent: its listener, and the threads of its own reads."""

    def __init__(self, host: str, registry: Registry) -> None:
        self._host = host
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._pairings = Pairings()
        self._listener = Listener(host, registry)

    def describe(self, endpoint: Endpoint) -> None:
        listener = self._listener
        endpoint.sendrecv.CopyFrom(
            SendRecvEndpoint(host=self._host, port=listener.port, secret=listener.secret)
        )

    def connect(self, endpoint: Endpoint) -> SendRecvChannel:
        if not 0 < endpoint.sendrecv.port < 1 << 16:
            raise TransferFailed(f"{endpoint.agent} does not serve the sendrecv transport.")
        return SendRecvChannel(endpoint, self._spawn, self._pairings)

    def close(self) -> None:
        # A thread that leaves torch while the interpreter exits would abort the process.
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in [*self._listener.close(), *self._threads]:
            thread.join(max(deadline - time.monotonic(), 0))

    def _spawn(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="kuberefit-receive", daemon=True)
        thread.start()
        with self._lock:
            self._threads = [thread, *filter(threading.Thread.is_alive, self._threads)]
