"""The holder's side: a listening socket, and a thread that answers each stream.

Host memory crosses plain TCP streams. Only an end that has device memory imports torch.
"""

import hmac
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kuberefit.errors import InvalidMessage, RefitError, TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net import peers
from kuberefit.net.transports.regions import Registry, Spans
from kuberefit.net.transports.sendrecv import wire
from kuberefit.net.transports.sendrecv.reader import Pairings, SendRecvChannel
from kuberefit.net.transports.sendrecv.wire import Carrier, HostCarrier
from kuberefit.v1.transport_pb2 import Endpoint, Frame, SendRecvEndpoint

log = logging.getLogger(__name__)

# Enough for 4,096 readers with four streams each.
MAX_CALLERS = 16384
# Callers that have not yet shown the secret. A new one pushes out the oldest.
MAX_STRANGERS = 256
HELLO_SECONDS = 20.0


class Listener:
    """Accepts readers' streams on a thread of its own, and limits how many there are."""

    def __init__(self, host: str, registry: Registry) -> None:
        self.secret = secrets.token_bytes(32)
        self._registry = registry
        try:
            self._socket = socket.create_server(
                (host, 0), family=peers.family(host), backlog=MAX_CALLERS
            )
        except OSError as error:
            raise TransferFailed(f"The sendrecv transport cannot listen: {error}") from None
        self._socket.setblocking(True)
        self.port: int = self._socket.getsockname()[1]
        self._closed = False
        self._streams: list[HolderStream] = []
        self._thread = threading.Thread(target=self._accept, name="kuberefit-listen", daemon=True)
        self._thread.start()

    def close(self) -> list[threading.Thread]:
        """End all streams, and give the threads that are about to finish."""
        self._closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()
        for stream in self._streams:
            stream.interrupt()
        return [stream.thread for stream in self._streams]

    def _accept(self) -> None:
        while not self._closed:
            try:
                self._admit(self._socket.accept()[0])
            except (OSError, RuntimeError) as error:
                if not self._closed:
                    log.warning("A reader could not be accepted: %s", error)
                    time.sleep(0.1)

    def _admit(self, connection: socket.socket) -> None:
        self._streams = [stream for stream in self._streams if stream.thread.is_alive()]
        strangers = [stream for stream in self._streams if not stream.trusted]
        for stranger in strangers[: 1 - MAX_STRANGERS]:
            stranger.interrupt()
        if len(self._streams) < MAX_CALLERS:
            framed = wire.FramedSocket(connection)
            self._streams.append(HolderStream(framed, self.secret, self._registry))
        else:
            connection.close()


class HolderStream:
    """The holder's end of one stream, whose thread checks the secret and then answers requests."""

    def __init__(self, framed: wire.FramedSocket, secret: bytes, registry: Registry) -> None:
        self._socket = framed
        self._secret = secret
        self._registry = registry
        self.trusted = False
        self.thread = threading.Thread(target=self._run, name="kuberefit-send", daemon=True)
        self.thread.start()

    def interrupt(self) -> None:
        self._socket.interrupt()

    def _run(self) -> None:
        try:
            carrier = self._open()
            while True:
                self._answer(carrier, self._socket.receive("read", None, wire.READ_FRAME).read)
        except RefitError as error:
            self._refuse(str(error))
        except (OSError, RuntimeError) as error:
            log.debug("A reader has left: %s", error)
        finally:
            self.interrupt()
            self._socket.close()

    def _open(self) -> Carrier:
        challenge = secrets.token_bytes(32)
        self._socket.send(Frame(challenge=challenge))
        hello = self._socket.receive("hello", HELLO_SECONDS).hello
        if not hmac.compare_digest(hello.proof, wire.proof(self._secret, challenge)):
            raise InvalidMessage("the secret is wrong")
        self.trusted = True
        self._socket.tune_for_sending()
        if not hello.HasField("device"):
            self._socket.accept()
            return HostCarrier(self._socket)
        if hello.device not in self._registry.table().devices:
            raise InvalidMessage(f"no memory is registered on device {hello.device}")

        # A process that has registered device memory has torch.
        from kuberefit.net.transports.sendrecv.gpu import HOLDER, BounceCarrier, PairedCarrier
        from kuberefit.tiles import accelerators

        paired = hello.gpu not in ("", accelerators.numbered(hello.device).uuid)
        self._socket.accept()
        if hello.gpu:
            self._socket.send(Frame(paired=paired))
        if not paired:
            return BounceCarrier(self._socket, hello.device)
        return PairedCarrier(self._socket, HOLDER, hello.device, hello.proof)

    def _answer(self, carrier: Carrier, request: Frame.Read) -> None:
        addresses, sizes = _columns(request)
        registered = self._registry.table()
        spans = Spans.within(registered, addresses, sizes)
        # These regions stay mapped during the send even if they are deregistered, and no others.
        _sending = registered.touched(spans)
        del registered
        carrier.send(spans, sizes)

    def _refuse(self, cause: str) -> None:
        with suppress(OSError):
            self._socket.send(Frame(refusal=cause), socket.MSG_DONTWAIT)


def _columns(request: Frame.Read) -> tuple[Ints, Ints]:
    addresses, sizes = request.addresses, request.sizes
    count, rest = divmod(len(sizes), 8)
    if rest or len(addresses) != len(sizes) or not 0 < count <= wire.MAX_SPANS:
        raise InvalidMessage(f"a read needs 1 to {wire.MAX_SPANS} spans, each with a size")
    lengths = np.frombuffer(sizes, "<i8")
    listed = lengths.tolist()
    if min(listed) < 1 or sum(listed) > wire.MAX_BYTES:
        raise InvalidMessage(f"a read must be of 1 to {wire.MAX_BYTES} bytes, with no empty span")
    return np.frombuffer(addresses, "<i8"), lengths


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
