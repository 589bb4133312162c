"""Pulls whole tiles in a rank's own process, into memory that its agent cannot reach."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from kuberefit.errors import CorruptTransfer, TransferFailed, Unreachable
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import decode_ints
from kuberefit.net.fetch import Abandoned, AddressSink, AvailabilityCheck, fetch
from kuberefit.net.mover import Mover
from kuberefit.net.sources import Attempt, Holders, Lookup, Sources
from kuberefit.net.timing import Limits, Silent
from kuberefit.net.transports.base import Transfer
from kuberefit.tiles.arena import Mask
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.v1.rendezvous_pb2 import Route
from kuberefit.v1.sidecar_pb2 import Handover

# Holders come and go, and one that a transport cannot reach is next read by another.
TRIES, RETRY_SECONDS = 3, 0.2


class TileReader:
    """Pulls for one thread at a time. It outlives plans, as a read that was given up does."""

    def __init__(self, mover: Mover, lookup: Lookup) -> None:
        self.mover, self._holders = mover, Holders(mover, lookup)
        self._abandoned: list[Transfer] = []
        self._suspects: frozenset[str] = frozenset()
        self.begin(Handover(), Refit(), Limits(lambda: None, bool))

    def get_ready(self, handover: Handover) -> None:
        """Do now what a pull would otherwise have to do first, perhaps in the pause."""
        self.mover.encrypt = not handover.no_encrypt
        self.mover.serve(handover.transport)
        self.mover.drop_departed_peers()
        with suppress(Unreachable):
            next(self._holders.each_list(handover.commit))

    def begin(self, handover: Handover, refit: Refit, limits: Limits) -> None:
        """Pull that handover's version from now on, and add the figures to `refit`."""
        self._handover, self._refit, self._limits = handover, refit, limits
        self._digests = decode_ints(handover.digests)

    def check_quiet(self) -> None:
        self._abandoned = [transfer for transfer in self._abandoned if not transfer.settled]
        if self._abandoned:
            raise TransferFailed(
                "A read that was given up may still land in this rank's memory, so no refit can "
                "start until its holder answers or dies."
            )

    def check_held(self, tiles: Tiling, rows: Ints) -> None:
        """Raise unless somebody offers each of these tiles."""
        if len(rows):
            self._fetch(tiles, AvailabilityCheck(tiles.subset(rows), self._digests[rows]))

    def pull(
        self, tiles: Tiling, rows: Ints, addresses: Ints, take: Callable[[Ints], Mask]
    ) -> None:
        """Bring tiles to these addresses. `take` checks those of `rows` that have landed."""
        if len(rows):
            self._fetch(
                tiles, AddressSink(tiles.subset(rows), self._digests[rows], addresses, take)
            )

    def _fetch(self, tiles: Tiling, sink: AddressSink) -> None:
        began, was_silent, failures = time.perf_counter(), False, 0
        while not sink.complete:
            try:
                self._attempt(tiles, sink)
            except Abandoned as error:
                self._abandoned += error.transfers
                if isinstance(interrupt := error.__context__, KeyboardInterrupt | SystemExit):
                    raise interrupt from None
                raise TransferFailed(error) from None
            except TransferFailed as error:
                # A silent holder soon loses its session, and then nobody seems to hold its tiles.
                was_silent |= isinstance(error, Silent)
                failures += 1
                hopeful = self._limits.patient() if was_silent else failures < TRIES
                if isinstance(error, CorruptTransfer) or not hopeful:
                    raise
                time.sleep(RETRY_SECONDS)
        self._refit.stages["pull"] += time.perf_counter() - began

    def _attempt(self, tiles: Tiling, sink: AddressSink) -> None:
        handover, refit = self._handover, self._refit
        route = Route(parent=handover.parent if handover.HasField("parent") else None)
        attempt = Attempt(
            handover.commit,
            handover.transport,
            self._limits.in_time,
            lambda: route,
            self._suspects,
            # An embedded agent and its rank count as one holder, so the next try takes the other.
            ranks_first=not self._suspects,
        )
        try:
            fetch(Sources(self._holders, attempt), tiles, sink)
        finally:
            figures, self._suspects = attempt.stats.figures(), frozenset(attempt.stats.failed)
            refit.wire_bytes += figures.wire_bytes
            refit.trainer_bytes += figures.trainer_bytes
            refit.transport = figures.transport or refit.transport
