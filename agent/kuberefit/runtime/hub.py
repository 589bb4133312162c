"""What the trainer side and the inference side of one agent share."""

import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from kuberefit.buffers.memory import Buffer
from kuberefit.errors import TransferFailed
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.runtime.metrics import Metrics
from kuberefit.runtime.uplink import Uplink
from kuberefit.transport.base import Region
from kuberefit.transport.switch import Switch
from kuberefit.v1 import documents_pb2
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.v1.rendezvous_pb2 import AgentState, Hello, View
from kuberefit.wire.address import Address
from kuberefit.wire.documents import Document, Library


class Hub:
    """One lock guards all of an agent's state. Nothing slow is done while it is held."""

    def __init__(
        self,
        address: Address,
        pod: str,
        interface: str,
        folder: Path | None,
        describe: Callable[[], AgentState],
        react: Callable[[], None],
    ) -> None:
        self.id = secrets.token_hex(6)
        # Where buffers are made that ranks in other processes map. None for an embedded agent.
        self.folder = folder
        self.lock = threading.Condition()
        self.library = Library()
        self.metrics = Metrics()
        self.switch = Switch(self.id, interface=interface, host=_facing(address))
        self.connection = RendezvousClient(address)
        hello = Hello(agent=self.id, pod=pod)
        self.uplink = Uplink(self.connection, self.library, hello, self.lock, describe, react)
        self.endpoint: Document | None = None
        self._advertising = threading.Lock()
        self._advertised: documents_pb2.Endpoint | None = None

    @property
    def view(self) -> View:
        return self.uplink.view or View()

    @property
    def policy(self) -> Policy:
        return self.view.policy

    def changed(self) -> None:
        """Call with the lock held."""
        self.lock.notify_all()
        self.uplink.touch()

    def transport(self, asked: str) -> str:
        """A rank's own choice goes before the RefitJob's."""
        return (self.policy.transport or "auto") if asked == "auto" else asked

    def serve(self, asked: str) -> None:
        """Make the memory registered so far readable, and tell the rendezvous how."""
        with self._advertising:
            self.switch.serve(self.transport(asked))
            endpoint = self.switch.endpoint()
            if endpoint is not self._advertised:
                document = self.library.seal(documents_pb2.Document(endpoint=endpoint))
                with self.lock:
                    self._advertised, self.endpoint = endpoint, document
                    self.changed()

    def fetch(self, names: Iterable[str]) -> dict[str, Document]:
        found = {name: self.library.get(name) for name in names if name}
        if missing := [name for name, document in found.items() if document is None]:
            found.update((d.id, d) for d in self.library.admit(self.connection.fetch(missing)))
        if None in found.values():
            raise TransferFailed("A holder changed its buffers just as they were looked up.")
        return {name: document for name, document in found.items() if document}


def region_of(buffer: Buffer) -> Region:
    return Region(buffer.address, buffer.nbytes, owner=buffer)


def _facing(address: Address) -> str:
    """This host's address on the way to the rendezvous. Nothing is sent to find it."""
    try:
        family, kind, _, _, peer = socket.getaddrinfo(
            address.host, address.port, 0, socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except OSError:
        # In a pod that starts before its job's Service has a name.
        return socket.gethostbyname(socket.gethostname())
