"""A TCP path that can be slowed, or cut so that nothing passes and nothing closes."""

import multiprocessing
import socket
import threading
import time
import weakref
from contextlib import suppress
from functools import cache

from kuberefit.net.connection import Connection
from kuberefit.net.protocol import copy


class Valve:
    """The state of some cables, which other processes can change."""

    def __init__(self):
        self._cut, self._delay = (multiprocessing.RawValue("d", 0) for _ in range(2))

    def cut(self):
        self._cut.value = 1

    def slow(self, seconds):
        """For each 64 KiB or less."""
        self._delay.value = seconds

    def open(self):
        self._cut.value = self._delay.value = 0

    def wait(self):
        time.sleep(self._delay.value)
        while self._cut.value:
            time.sleep(0.01)


class Cable:
    def __init__(self, port, valve):
        self._upstream, self.valve = ("127.0.0.1", port), valve
        self._open = weakref.WeakSet()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def lead_to(self, port):
        """Hang up, and take the next connections there."""
        self._upstream = "127.0.0.1", port
        for near in list(self._open):
            with suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.valve.open()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        self._open.add(near)
        self.valve.wait()
        with near, suppress(OSError), socket.create_connection(self._upstream) as far:
            back = threading.Thread(target=self._carry, args=(far, near), daemon=True)
            back.start()
            self._carry(near, far)
            back.join()

    def _carry(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self.valve.wait()
                sink.sendall(data)
        self.valve.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def lay_data_links(valve):
    """From now on, this process reaches its peers through cables. NIXL's reads use no socket."""
    dial = Connection.dial
    cable_to = cache(lambda port: Cable(port, valve))

    def dial_through_cable(connection, contact, hello):
        contact = copy(contact)
        contact.port = cable_to(contact.port).port
        dial(connection, contact, hello)

    Connection.dial = dial_through_cable
