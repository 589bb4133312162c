"""An agent's way to the rendezvous, which can be cut so that nothing passes and nothing closes."""

import socket
import threading
from contextlib import suppress


class Cable:
    def __init__(self, port):
        self._upstream = "127.0.0.1", port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.whole = threading.Event()
        self.whole.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.whole.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        self.whole.wait()
        with near, suppress(OSError), socket.create_connection(self._upstream) as far:
            back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.whole.wait()
                sink.sendall(data)
        self.whole.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
