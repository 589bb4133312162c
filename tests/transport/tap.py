"""A TCP relay on loopback, for tests of what crosses a connection."""

import socket
import threading
from contextlib import suppress

from kuberefit.net.protocol import copy


class Tap:
    """Stands between a reader and a holder, notes what passes, and may change it."""

    def __init__(self, contact):
        self._server, self._holder = socket.create_server(("127.0.0.1", 0)), copy(contact)
        self.contact = copy(contact)
        self.contact.port = self._server.getsockname()[1]
        self.up, self.down = bytearray(), bytearray()
        self._change = None
        threading.Thread(target=self._accept, daemon=True).start()

    def change_next(self, nbytes, change):
        """The holder's next `nbytes` pass through `change`, and then the connection ends."""
        self._change = nbytes, change

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._server.accept()[0]
                far = socket.create_connection((self._holder.host, self._holder.port))
                for way in ((near, far, self.up), (far, near, self.down)):
                    threading.Thread(target=self._pass, args=way, daemon=True).start()

    def _pass(self, source, sink, seen):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                if seen is self.down and self._change:
                    (nbytes, change), self._change = self._change, None
                    sink.sendall(change(data + source.recv(nbytes - len(data), socket.MSG_WAITALL)))
                    break
                seen += data
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
