"""The holder's side: a listening socket, and a thread that answers each reader."""

from __future__ import annotations

import hmac
import logging
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from kuberefit.errors import InvalidMessage, RefitError, TransferFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import HOST, Spans
from kuberefit.transport.registry import Registry
from kuberefit.transport.sendrecv import channel as wire
from kuberefit.v1.sendrecv_pb2 import Frame

if TYPE_CHECKING:
    from torch import Tensor

    from kuberefit.transport.sendrecv.group import Group

MAX_READERS = 4096
# Callers that have not yet shown the secret. A new one pushes out the oldest.
MAX_STRANGERS = 256
HELLO_SECONDS = 20.0

log = logging.getLogger(__name__)


class Server:
    def __init__(self, host: str, registry: Registry) -> None:
        self.secret = secrets.token_bytes(32)
        self.registry = registry
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, 0), family=family, backlog=MAX_READERS)
        except OSError as error:
            raise TransferFailed(f"The sendrecv transport cannot listen: {error}") from None
        self.port: int = self._listener.getsockname()[1]
        self._closed = False
        self._sessions: list[_Session] = []
        self._thread = threading.Thread(target=self._accept, name="kuberefit-listen", daemon=True)
        self._thread.start()

    def close(self) -> list[threading.Thread]:
        """End all sessions, and give the threads that are about to finish."""
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for session in self._sessions:
            session.interrupt()
        return [session.thread for session in self._sessions]

    def _accept(self) -> None:
        while not self._closed:
            try:
                self._admit(self._listener.accept()[0])
            except (OSError, RuntimeError) as error:
                if not self._closed:
                    log.warning("A reader could not be accepted: %s", error)
                    time.sleep(0.1)

    def _admit(self, connection: socket.socket) -> None:
        self._sessions = [session for session in self._sessions if session.thread.is_alive()]
        strangers = [session for session in self._sessions if not session.trusted]
        for stranger in strangers[: 1 - MAX_STRANGERS]:
            stranger.interrupt()
        if len(self._sessions) < MAX_READERS:
            self._sessions.append(_Session(self, wire.Channel(connection)))
        else:
            connection.close()


class _Session:
    def __init__(self, server: Server, channel: wire.Channel) -> None:
        self._server = server
        self._channel = channel
        self._group: Group | None = None
        self._scratch: Tensor | None = None
        # What a send in flight reads from, even if it is deregistered meanwhile.
        self._sending: object = None
        self.trusted = False
        self.thread = threading.Thread(target=self._run, name="kuberefit-send", daemon=True)
        self.thread.start()

    def interrupt(self) -> None:
        self._channel.interrupt()
        if group := self._group:
            group.abort()

    def _run(self) -> None:
        try:
            group = self._join()
            while True:
                self._answer(group, self._channel.receive("read", None, wire.READ_FRAME).read)
        except RefitError as error:
            with suppress(OSError):
                self._channel.send(Frame(refusal=str(error)), timeout=1)
        except ImportError as error:
            log.error("The sendrecv transport needs torch: %s", error)
        except (OSError, RuntimeError) as error:
            log.debug("A reader has left: %s", error)
        finally:
            self.interrupt()
            self._channel.close()
            self._group = self._scratch = self._sending = None

    def _join(self) -> Group:
        challenge = secrets.token_bytes(32)
        self._channel.send(Frame(challenge=challenge))
        hello = self._channel.receive("hello", HELLO_SECONDS).hello
        if not hmac.compare_digest(hello.proof, wire.proof(self._server.secret, challenge)):
            raise InvalidMessage("the secret is wrong")
        self.trusted = True
        if hello.device != HOST and hello.device not in self._server.registry.table().devices:
            raise InvalidMessage(f"no memory is registered on device {hello.device}")

        from kuberefit.transport.sendrecv.group import HOLDER, Group

        self._group = group = Group(self._channel, HOLDER, hello.device, hello.proof)
        group.greet()
        return group

    def _answer(self, group: Group, request: Frame.Read) -> None:
        from kuberefit.transport.sendrecv.views import pack, views

        addresses, sizes = _columns(request)
        registered = self._server.registry.table()
        spans, whole = Spans.within(registered, addresses, sizes), request.whole
        self._sending = registered.touched(spans)
        del registered
        works = [group.send(message) for message in views(spans[:whole], sizes[:whole])]
        if nbytes := int(sizes[whole:].sum()):
            if self._scratch is None or len(self._scratch) < nbytes:
                self._scratch = group.buffer(nbytes)
            pack(spans[whole:], sizes[whole:], self._scratch)
            works.append(group.send(self._scratch[:nbytes]))
        group.finish(works)
        self._sending = None


def _columns(request: Frame.Read) -> tuple[Ints, Ints]:
    addresses, sizes = request.addresses, request.sizes
    count, rest = divmod(len(sizes), 8)
    if rest or len(addresses) != len(sizes) or not 0 < count <= wire.MAX_SPANS:
        raise InvalidMessage(f"a read needs 1 to {wire.MAX_SPANS} spans, each with a size")
    if request.whole > min(count, wire.MAX_WHOLE):
        raise InvalidMessage(f"a read of {count} spans cannot take {request.whole} messages")
    lengths = np.frombuffer(sizes, "<i8")
    if lengths.min() < 1 or lengths.max() > wire.MAX_BYTES or lengths.sum() > wire.MAX_BYTES:
        raise InvalidMessage(f"a read must be of 1 to {wire.MAX_BYTES} bytes, with no empty span")
    return np.frombuffer(addresses, "<i8"), lengths
