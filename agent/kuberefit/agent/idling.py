"""Lets a thread that waits for messages end, and starts another when the next one comes.

A job can have a thousand weight sets, and each of their ranks has a line to its agent. Most are
silent at any time. The work of such a line is then *parked*: it is kept as a function, which one
thread for the whole process resumes.
"""

from __future__ import annotations

import os
import select
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# A thread outlasts the messages of one refit, so that no install waits for one to start.
IDLE_SECONDS = 1.0


class _Worker(threading.Thread):
    pass


class Task(NamedTuple):
    """Work that runs on a thread of that name, for as long as it is not parked."""

    name: str
    run: Callable[[], None]

    def start(self) -> None:
        _Worker(target=self.run, name=self.name, daemon=True).start()

    def resume(self) -> None:
        try:
            self.start()
        except RuntimeError:  # Python starts no thread once the program is ending.
            self.run()


def _seconds_before_parking() -> float:
    """Return how long to wait before parking. A task that runs on a borrowed thread does not."""
    return IDLE_SECONDS if isinstance(threading.current_thread(), _Worker) else 0


class Mailbox(Generic[T]):
    """A queue with one reader, which can park while the queue is empty."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._arrived = threading.Condition()
        self._parked: Task | None = None

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        with self._arrived:
            self._items.append(item)
            self._arrived.notify()
            parked, self._parked = self._parked, None
        if parked:
            parked.resume()

    def get(self) -> T:
        with self._arrived:
            self._arrived.wait_for(lambda: self._items)
            return self._items.popleft()

    def park(self, reader: Task) -> bool:
        """Wait briefly for an item. If none comes, return True, and start `reader` at the next."""
        with self._arrived:
            if self._arrived.wait_for(lambda: self._items, _seconds_before_parking()):
                return False
            self._parked = reader
            return True


class SocketWatch:
    """Resumes the readers of parked sockets, on a thread that ends when there are none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._selector: selectors.BaseSelector | None = None

    def park(self, connected: socket.socket, reader: Task) -> bool:
        """Do as `Mailbox.park`. A socket that has been shut down is never parked."""
        if _is_readable(connected, _seconds_before_parking()):
            return False
        with self._lock:
            if _is_readable(connected, 0):
                return False
            if self._selector is None:
                selector = selectors.DefaultSelector()
                name = "kuberefit-idle"
                try:
                    threading.Thread(None, self._watch, name, [selector], daemon=True).start()
                except RuntimeError:
                    selector.close()
                    return False
                self._selector = selector
            self._selector.register(connected, selectors.EVENT_READ, reader)
        return True

    def resume(self, connected: socket.socket) -> None:
        """Start a socket's reader if it is parked. Call this between a shutdown and the close."""
        with self._lock:
            keys = self._selector.get_map() if self._selector else {}
            if connected.fileno() < 0 or connected not in keys:
                return
            assert self._selector is not None
            reader: Task = self._selector.unregister(connected).data
        reader.resume()

    def _watch(self, selector: selectors.BaseSelector) -> None:
        while True:
            for key, _ in selector.select(IDLE_SECONDS):
                assert isinstance(key.fileobj, socket.socket)
                self.resume(key.fileobj)
            with self._lock:
                if not selector.get_map():
                    self._selector = None
                    selector.close()
                    return

    def forget(self) -> None:
        """Begin afresh in a forked child, which has none of its parent's threads."""
        self._lock, self._selector = threading.Lock(), None


def _is_readable(connected: socket.socket, seconds: float) -> bool:
    if (descriptor := connected.fileno()) < 0:
        return True
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


sockets = SocketWatch()
os.register_at_fork(after_in_child=sockets.forget)
