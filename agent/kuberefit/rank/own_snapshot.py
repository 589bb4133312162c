"""The version that a trainer rank serves itself, from memory that its agent cannot map."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

from kuberefit.errors import RefitError
from kuberefit.memory.host import BorrowedArena
from kuberefit.rank.arrangement import Contents
from kuberefit.transfer.mover import Mover
from kuberefit.transfer.snapshots import ServedSnapshots
from kuberefit.v1.peer_pb2 import Contact
from kuberefit.v1.rendezvous_pb2 import PublisherState
from kuberefit.wire.protocol import own_store

log = logging.getLogger(__name__)


class OwnSnapshot:
    """It asks for the rank's mover only once it has something to serve. Any thread may call it."""

    def __init__(self, mover: Callable[[], Mover], rank: PublisherState, no_delta: bool) -> None:
        self._make_mover, self._rank, self._no_delta = mover, rank, no_delta
        self._lock = threading.Lock()
        self._mover: Mover | None = None
        self._served: ServedSnapshots | None = None
        # The id of the layout that the mover has.
        self._layout = ""
        self._lends_gpu_memory = False

    @property
    def contact(self) -> Contact | None:
        return self._mover.contact if self._mover else None

    def serve(self, contents: Contents, transport: str) -> None:
        with self._lock:
            if (arena := contents.own) is None:
                self._stop_serving()
                return
            self._mover = self._mover or self._make_mover()
            if self._served is None:
                name = own_store(self._rank.instance)
                self._served, self._layout = ServedSnapshots(self._mover, name, self._rank.rank), ""
            offer = contents.offer(arena, with_documents=contents.arrangement.id != self._layout)
            offer.no_delta = self._no_delta
            self._served.serve(offer, {arena.id: arena}, transport)
            self._layout = contents.arrangement.id
            on_gpu = contents.arrangement.tiles.device.type != "cpu"
            self._lends_gpu_memory = on_gpu and isinstance(arena, BorrowedArena)

    def use(self, transport: str) -> None:
        """The RefitJob has chosen another."""
        try:
            if self._mover:
                self._mover.serve(transport)
        except RefitError as error:
            log.error("%s", error)

    def withdraw(self) -> None:
        """The trainer may free its GPU memory for the engine, so none of it stays registered."""
        with self._lock:
            if self._served and self._lends_gpu_memory:
                self._stop_serving()
            elif self._served:
                self._served.withdraw(0)

    def _stop_serving(self) -> None:
        served, self._served = self._served, None
        if served:
            served.close()

    def close(self) -> None:
        """After the mover has been closed."""
        with self._lock:
            self._served = self._mover = None
