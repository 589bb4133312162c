"""What both ends of a stream expect of the ways in which a request's bytes can travel."""

from collections.abc import Callable
from typing import Protocol

from kuberefit.geometry.catalog import Ints
from kuberefit.transport.regions import Spans


class Carrier(Protocol):
    """Moves the bytes of one request at a time, on its stream's thread.

    A call in progress fails soon after the stream has been interrupted.
    """

    def send(self, spans: Spans, sizes: Ints) -> None:
        """The holder's part: accept the request, and send these spans of its memory."""

    def receive(self, spans: Spans, sizes: Ints, landed: Callable[[int], None]) -> None:
        """The reader's part, once accepted. Nothing lands after it has returned or raised."""
