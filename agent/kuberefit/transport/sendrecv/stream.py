"""The reader's end of one TCP stream to a holder."""

import errno
import os
import select
import socket
import threading
from contextlib import ExitStack

from kuberefit.transport import tcp
from kuberefit.transport.regions import HOST
from kuberefit.transport.sendrecv import wire
from kuberefit.transport.sendrecv.carrier import Carrier
from kuberefit.transport.sendrecv.hostbytes import HostCarrier
from kuberefit.transport.sendrecv.pairings import Pairings
from kuberefit.transport.sendrecv.transfer import Request
from kuberefit.v1.documents_pb2 import SendRecvEndpoint
from kuberefit.v1.sendrecv_pb2 import Frame

CONNECT_SECONDS = 20.0


class ReaderStream:
    """Fetches one request at a time. One thread owns it, and others may wake or interrupt it."""

    def __init__(self, holder: SendRecvEndpoint) -> None:
        self._holder = holder
        self._lock = threading.Lock()
        self._interrupted = False
        # It has begun to make an NCCL group.
        self.pairing = False
        self._carrier: Carrier | None = None
        with ExitStack() as opened:
            self._bell = os.eventfd(0)
            opened.callback(os.close, self._bell)
            self._connection = opened.enter_context(socket.socket(tcp.family(holder.host)))
            self._socket = wire.FramedSocket(self._connection)
            self._opened = opened.pop_all()
        self._events = select.poll()
        self._events.register(self._bell, select.POLLIN)

    def open(self, remote_device: int, local_device: int, pairings: Pairings) -> None:
        """Connect and show the secret, for reads from that device to this one."""
        self._dial()
        challenge = self._socket.receive("challenge", wire.PATIENCE).challenge
        hello = Frame.Hello(proof=wire.proof(self._holder.secret, challenge))
        if remote_device != HOST:
            hello.device = remote_device
        if local_device == HOST:
            self._introduce(hello)
            self._carrier = HostCarrier(self._socket)
            return

        # A process that reads into device memory has torch.
        from kuberefit import accelerators
        from kuberefit.transport.sendrecv.bounce import BounceCarrier
        from kuberefit.transport.sendrecv.paired import READER, PairedCarrier

        if remote_device != HOST and pairings.worth_trying(self._holder):
            hello.gpu = accelerators.numbered(local_device).uuid
        self._introduce(hello)
        if not (hello.gpu and self._socket.receive("paired", wire.PATIENCE).paired):
            self._carrier = BounceCarrier(self._socket, local_device)
            return
        with pairings.trying(self._holder):
            self.pairing = True
            self._carrier = PairedCarrier(self._socket, READER, local_device, hello.proof)

    @property
    def within_host(self) -> bool:
        return self._socket.within_host

    def fetch(self, request: Request) -> None:
        assert self._carrier
        read = request.read
        addresses, sizes = (c.astype("<i8").tobytes() for c in (read.remote.addresses, read.sizes))
        self._socket.send(Frame(read=Frame.Read(addresses=addresses, sizes=sizes)))
        self._socket.await_acceptance()
        self._carrier.receive(read.local, read.sizes, request.transfer.count_landed)

    def sleep(self) -> None:
        """Wait to be woken. A holder says nothing unasked, so any sign from it is its leaving."""
        if any(descriptor != self._bell for descriptor, _ in self._events.poll()):
            raise ConnectionResetError("the connection was closed")
        os.eventfd_read(self._bell)

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def interrupt(self) -> None:
        """Make the owner's call in progress fail, and all of its later ones."""
        with self._lock:
            if not self._interrupted:
                self._interrupted = True
                self._socket.interrupt()
                self.wake()

    def close(self) -> None:
        self.interrupt()
        self._carrier = None
        self._opened.close()

    def _introduce(self, hello: Frame.Hello) -> None:
        self._socket.send(Frame(hello=hello))
        self._socket.await_acceptance()

    def _dial(self) -> None:
        self._connection.setblocking(False)
        code = self._connection.connect_ex((self._holder.host, self._holder.port))
        self._events.register(self._connection, select.POLLOUT)
        if code == errno.EINPROGRESS:
            if not self._events.poll(1000 * CONNECT_SECONDS):
                raise TimeoutError(f"no connection after {CONNECT_SECONDS:g} seconds")
            code = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        self._check_not_interrupted()
        if code:
            raise OSError(code, os.strerror(code))
        self._events.modify(self._connection, select.POLLIN)
        self._connection.setblocking(True)

    def _check_not_interrupted(self) -> None:
        if self._interrupted:
            raise ConnectionAbortedError("the stream was interrupted")
