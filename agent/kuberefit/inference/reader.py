"""Whole tiles that a rank pulls itself, into memory that its agent cannot reach."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kuberefit.errors import CorruptTransfer, TransferFailed, Unreachable
from kuberefit.kernels.tiles import Ints
from kuberefit.net.documents import decode_boxes, decode_ints
from kuberefit.net.fetch import Abandoned, AvailabilityCheck, LiveSink, fetch
from kuberefit.net.holders import Holders, Lookup
from kuberefit.net.mover import Mover
from kuberefit.net.sources import Attempt, Sources
from kuberefit.net.timing import Silent
from kuberefit.net.transports.base import Transfer
from kuberefit.tiles.arena import Mask, Places
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.v1.rendezvous_pb2 import Route
from kuberefit.v1.sidecar_pb2 import Handover


class OwnTiles(NamedTuple):
    """A RankTiles, decoded. sidecar.proto describes the columns."""

    catalog: Catalog
    boxes: BoxTable
    store_rows: Ints
    numbers: Ints
    places: Places
    blocks: BoxTable
    block_offsets: Ints
    # The rows in the order of their tensors, and where in that each tensor's begin.
    by_tensor: Ints
    firsts: Ints

    @classmethod
    def decode(cls, message: pb.RankTiles, catalog: Catalog) -> OwnTiles:
        boxes, blocks = (decode_boxes(b, catalog) for b in (message.tiles, message.blocks))
        columns = message.rows, message.numbers, message.offsets
        rows, numbers, offsets = (decode_ints(each, len(boxes)) for each in columns)
        places = Places(offsets, boxes.nbytes(catalog), catalog.item_sizes[boxes.tensor])
        block_offsets = decode_ints(message.block_offsets, len(blocks))
        order = np.argsort(boxes.tensor, kind="stable")
        firsts = boxes.tensor[order].searchsorted(np.arange(len(catalog.tensors) + 1))
        return cls(
            catalog,
            boxes,
            rows,
            numbers,
            places,
            blocks,
            block_offsets,
            order,
            firsts,
        )

    def name_of(self, tile: int) -> str:
        row = int((self.numbers == tile).argmax())
        name, box = next(self.boxes[row : row + 1].boxes(self.catalog))
        return f"{name}{box}"

    def rows_of(self, name: str) -> Ints:
        number = self.catalog.index[name]
        return self.by_tensor[self.firsts[number] : self.firsts[number + 1]]


# Holders come and go, and one that a transport cannot reach is next read by another.
TRIES, RETRY_SECONDS = 3, 0.2


class Limits(NamedTuple):
    """How long some pulls may wait for their holders."""

    # Raises once the caller's deadline has passed.
    in_time: Callable[[], None]
    # Whether to go on waiting for a holder that has fallen silent.
    patient: Callable[[], bool]


class TileReader:
    """It outlives plans, as a read that was given up does. One thread at a time calls it."""

    def __init__(self, mover: Mover, lookup: Lookup) -> None:
        self.mover, self._holders = mover, Holders(mover, lookup)
        self._abandoned: list[Transfer] = []
        self._suspects: frozenset[str] = frozenset()
        self.begin(Handover(), Refit(), Limits(lambda: None, bool))

    def get_ready(self, handover: Handover) -> None:
        """What a pull would otherwise have to do first."""
        self.mover.encrypt = not handover.no_encrypt
        self.mover.serve(handover.transport)
        self.mover.drop_departed_peers()
        with suppress(Unreachable):
            next(self._holders.each_list(handover.commit))

    def begin(self, handover: Handover, refit: Refit, limits: Limits) -> None:
        """The pulls from now on are of that handover's version, and are added to `refit`."""
        self._handover, self._refit, self._limits = handover, refit, limits

    def check_quiet(self) -> None:
        self._abandoned = [transfer for transfer in self._abandoned if not transfer.settled]
        if self._abandoned:
            raise TransferFailed(
                "A read that was given up may still land in this rank's memory, so no refit can "
                "start until its holder answers or dies."
            )

    def check_held(self, tiles: OwnTiles, rows: Ints) -> None:
        if len(rows):
            self._fetch(tiles, AvailabilityCheck(tiles.numbers[rows], tiles.places.sizes[rows]))

    def pull(
        self, tiles: OwnTiles, rows: Ints, addresses: Ints, take: Callable[[Ints], Mask]
    ) -> None:
        """`take` is told which of `rows` have landed, and returns those that are right."""
        if len(rows):
            sink = LiveSink(tiles.numbers[rows], tiles.places.sizes[rows], addresses, take)
            self._fetch(tiles, sink)

    def _fetch(self, tiles: OwnTiles, sink: LiveSink) -> None:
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

    def _attempt(self, tiles: OwnTiles, sink: LiveSink) -> None:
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
            fetch(Sources(self.mover, self._holders, tiles, attempt), sink)
        finally:
            figures, self._suspects = attempt.tally.figures(), frozenset(attempt.tally.failed)
            refit.wire_bytes += figures.wire_bytes
            refit.trainer_bytes += figures.trainer_bytes
            refit.transport = figures.transport or refit.transport
