"""What the switch expects of each transport."""

from typing import Protocol

from kuberefit.transport.base import Transfer
from kuberefit.transport.regions import Read
from kuberefit.v1.documents_pb2 import Endpoint


class Channel(Protocol):
    """One transport's way to one holder. After a failure, the next read connects again."""

    def update(self, endpoint: Endpoint) -> None:
        """Take the holder's newer endpoint, without disturbing the reads in flight."""

    def start(self, read: Read) -> Transfer: ...

    def close(self) -> None:
        """Give up the reads in flight, without waiting for them to settle."""


class Backend(Protocol):
    """One transport of one agent: it serves the agent's regions and connects to holders."""

    def describe(self, endpoint: Endpoint) -> None:
        """Fill in this transport's part of the agent's endpoint."""

    def connect(self, endpoint: Endpoint) -> Channel: ...

    def close(self) -> None: ...
