"""A read's outcome, which the streams that carry its requests write and the caller waits for."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from kuberefit.errors import TransferFailed
from kuberefit.transport.regions import Read


class SendRecvTransfer:
    """A read that was cut into requests. It has settled once each of them has ended."""

    def __init__(self, requests: int, connecting: Callable[[], bool] = bool) -> None:
        self._left, self._connecting = requests, connecting
        self._changed = threading.Condition(threading.Lock())
        self._error = ""
        self.landed_bytes = 0

    @property
    def settled(self) -> bool:
        return not self._left

    @property
    def connecting(self) -> bool:
        return self._connecting()

    def wait(self, timeout: float) -> bool:
        with self._changed:
            settled = self._changed.wait_for(lambda: not self._left, timeout)
            if self._error:
                raise TransferFailed(self._error)
        return settled

    def count_landed(self, nbytes: int) -> None:
        with self._changed:
            self.landed_bytes += nbytes

    def end_request(self, error: str = "") -> None:
        with self._changed:
            self._error = self._error or error
            self._left -= 1
            if not self._left:
                self._changed.notify_all()


@dataclass(frozen=True)
class Request:
    """The part of a transfer that one stream asks for at once."""

    transfer: SendRecvTransfer
    read: Read
