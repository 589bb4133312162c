"""The one loop that brings tiles from their holders into a sink, and the sinks.

A sink asks for tiles by the commit's digests, and checks what arrives against those. Nothing that
a holder says is trusted. A read that was given up may still land, so its destination is not used
again until the read has settled.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from kuberefit.errors import TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.mover import Mover
from kuberefit.net.offers import Backlog, Lacking, Offer
from kuberefit.net.sources import Sources
from kuberefit.net.traffic import POLL_SECONDS, Reads, Traffic
from kuberefit.net.transports.base import Transfer
from kuberefit.net.transports.regions import total
from kuberefit.tiles.arena import Mask, PatchPlaces, Rows, as_slice
from kuberefit.tiles.cores import usable_cores
from kuberefit.tiles.patch_log import UNKNOWN
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling

# RDMA brings bytes faster than a few cores digest them. Other links' batches get one thread.
BYTES_PER_DIGEST_THREAD = 8 << 20
MAX_DIGEST_THREADS = min(32, usable_cores())


# RDMA fails a read from a dead holder only after several retries, each of a second or more. Waiting
# for that is far cheaper than allocating and registering its destination again.
SETTLE_SECONDS = 30.0


class Abandoned(TransferFailed):
    """A read was given up but may still land, so its destination cannot be trusted."""

    def __init__(self, message: str, transfers: list[Transfer]) -> None:
        super().__init__(message)
        self.transfers = transfers


class Sink(Protocol):
    """Takes the tiles of a fetch. Several threads call the methods that take what has landed.

    The rows of one holder's tiles are given in rising order.
    """

    # Whether take_tiles() spreads a large batch over the cores by itself.
    spreads: bool

    def lacking(self, among: Rows) -> Lacking:
        """Return those of its tiles that it has yet to take. One that it has taken stays so."""

    def settle(self, offer: Offer) -> Mask:
        """Take the offered tiles for which it needs no bytes, and return which those are."""

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        """Return where the patches are to land, back to back. With None, it wants tiles whole."""

    def take_patches(self, rows: Ints, checksums: Ints) -> None:
        """Check the patches. Where one turns out wrong, it asks for the tile whole."""

    def room_for_tiles(self, rows: Ints) -> Ints: ...

    def take_tiles(self, rows: Ints) -> Mask:
        """Check the tiles that have landed, and return which match the commit's digests."""


class TileSetSink:
    """Brings a TileSet to its target, and lets peers read each tile as soon as it is checked.

    `name` is the one under which the mover serves it. `on_progress` is told the bytes of the tiles
    that are done, from any thread.
    """

    spreads = True

    def __init__(
        self, mover: Mover, name: str, tiles: TileSet, on_progress: Callable[[int], None]
    ) -> None:
        self._mover, self._name, self._tiles, self._on_progress = mover, name, tiles, on_progress
        self._tiling, self._rows = tiles.tiling, np.arange(len(tiles.tiling))
        self._patches = PatchPlaces.none(len(self._rows))
        self._done_bytes = int(self._tiling.sizes.sum(where=~tiles.missing()))

    def lacking(self, among: Rows) -> Lacking:
        tiles, tiling = self._tiles, self._tiling
        if not (missing := tiles.missing(among)).all():
            among = self._rows[among][missing]
        return Lacking(
            self._rows[among],
            tiling.numbers[among],
            tiling.sizes[among],
            tiles.target.digests[among],
            np.array(tiles.versions[among]),
        )

    def settle(self, offer: Offer) -> Mask:
        if self._tiles.arena:
            return np.zeros(len(offer.rows), bool)
        # The ranks pull whole tiles themselves. A count of 0 or WHOLE means the same as a size.
        no_patch: Mask = offer.patch_counts <= 0
        self._tiles.record(offer.rows[no_patch], offer.patch_counts[no_patch])
        self._report(int(offer.lacking.sizes[no_patch].sum()))
        return no_patch

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        with self._tiles.lock:  # No offer may name a new arena before it is registered.
            if (room := self._tiles.reserve_patches(sizes)) is None:
                self._tiles.forget(rows)
                return None
            self._mover.expose(self._name, [self._tiles])
        self._patches = self._patches._replace(arena=room.arena)
        self._patches.offsets[rows], self._patches.sizes[rows] = room.offsets, sizes
        return room.for_kernels().addresses

    def take_patches(self, rows: Ints, checksums: Ints) -> None:
        self._tiles.take_patches(rows, self._patches.take(rows), checksums)
        self._report(int(self._tiling.sizes[rows].sum(where=~self._tiles.missing(rows))))

    def room_for_tiles(self, rows: Ints) -> Ints:
        assert self._tiles.arena is not None
        self._tiles.forget(wanted := as_slice(rows))
        return self._tiles.arena.addresses(self._tiling.offsets[wanted])

    def take_tiles(self, rows: Ints) -> Mask:
        nbytes = total(self._tiling.sizes[as_slice(rows)])
        threads = min(MAX_DIGEST_THREADS, nbytes // BYTES_PER_DIGEST_THREAD) or 1
        right = self._tiles.take_tiles(rows, threads)
        self._report(nbytes - int(self._tiling.sizes[rows[~right]].sum()))
        return right

    def _report(self, nbytes: int) -> None:
        with self._tiles.lock:
            self._done_bytes += nbytes
        self._mover.tiles.announce([self._name])
        self._on_progress(self._done_bytes)


class AddressSink:
    """Has tiles land whole at `addresses`: in live parameters, in scratch, or on a GPU.

    `take` is told which of them have landed, from any thread, and returns those that are right.
    """

    spreads = False

    def __init__(
        self, tiling: Tiling, digests: Ints, addresses: Ints, take: Callable[[Ints], Mask]
    ) -> None:
        rows, versions = np.arange(len(tiling)), np.full(len(tiling), UNKNOWN)
        self._tiles = Lacking(rows, tiling.numbers, tiling.sizes, digests, versions)
        self._addresses, self._take = addresses, take
        self._taken = np.zeros(len(tiling), bool)

    @property
    def complete(self) -> bool:
        return bool(self._taken.all())

    def lacking(self, among: Rows) -> Lacking:
        return self._tiles.take(among).take(~self._taken[among])

    def settle(self, offer: Offer) -> Mask:
        return np.zeros(len(offer.rows), bool)

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        raise AssertionError("No patch leads from an unknown version.")

    def take_patches(self, rows: Ints, checksums: Ints) -> None:
        raise AssertionError("No patch leads from an unknown version.")

    def room_for_tiles(self, rows: Ints) -> Ints:
        return self._addresses[rows]

    def take_tiles(self, rows: Ints) -> Mask:
        self._taken[rows] = right = self._take(rows)
        return right


class AvailabilityCheck(AddressSink):
    """Takes no bytes. A fetch into it ends once some holder has offered each of the tiles."""

    def __init__(self, tiling: Tiling, digests: Ints) -> None:
        super().__init__(tiling, digests, 0 * digests, lambda rows: np.zeros(len(rows), bool))

    def settle(self, offer: Offer) -> Mask:
        self._taken[offer.rows] = True
        return np.ones(len(offer.rows), bool)


def fetch(sources: Sources, tiling: Tiling, sink: Sink) -> None:
    """Run until the sink lacks nothing. `tiling` names the tiles in errors."""
    backlog, rate = Backlog(sink.lacking), 0.0
    while backlog.next_round(rate):
        sources.attempt.check()
        offers = [offer.only(~sink.settle(offer)) for offer in sources.offers(backlog, tiling)]
        wrong: list[Offer] = []
        reads = _patch_reads(sources, sink, [o.only(o.patch_counts > 0) for o in offers])
        reads += _tile_reads(sources, sink, [o.only(o.patch_counts <= 0) for o in offers], wrong)
        if reads:
            rate = _run(sources, reads, rate)
        for offer in {offer.holding.contact.agent: offer for offer in wrong}.values():
            sources.blame(offer.holding, offer.lacking, tiling)


def _patch_reads(sources: Sources, sink: Sink, offers: list[Offer]) -> list[Reads]:
    """Have each tile's patches land back to back, which makes them one patch."""
    if not (offers := [offer for offer in offers if len(offer.rows)]):
        return []
    rows = np.concatenate([offer.rows for offer in offers])
    room = sink.room_for_patches(rows, np.concatenate([offer.patch_bytes for offer in offers]))
    if room is None:
        return []
    reads = []
    firsts = np.cumsum([0, *(len(offer.rows) for offer in offers[:-1])])
    for offer, start in zip(offers, room[firsts].tolist(), strict=True):

        def landed(tiles: slice, rows: Ints = offer.rows, sums: Ints = offer.checksums) -> bool:
            sink.take_patches(rows[tiles], sums[tiles])
            return True

        if link := sources.link(offer.holding):
            counts, remote, sizes = offer.patch_counts, offer.patch_addresses, offer.patch_sizes
            local = start + np.cumsum(sizes) - sizes
            reads.append(Reads(offer.holding, link, counts, remote, local, sizes, landed))
    return reads


def _tile_reads(
    sources: Sources, sink: Sink, offers: list[Offer], wrong: list[Offer]
) -> list[Reads]:
    """Have tiles land whole. Those that fail their digests are added to `wrong`."""
    reads = []
    for offer in (offer for offer in offers if len(offer.rows)):

        def landed(tiles: slice, offer: Offer = offer) -> bool:
            good = sink.take_tiles(offer.rows[tiles])
            if not (right := bool(good.all())):
                wrong.append(offer.only(np.isin(offer.rows, offer.rows[tiles][~good])))
            return right

        if link := sources.link(offer.holding):
            local, sizes = sink.room_for_tiles(offer.rows), offer.lacking.sizes
            spans = offer.addresses, local, sizes
            reads.append(Reads(offer.holding, link, None, *spans, landed, sink.spreads))
    return reads


def _run(sources: Sources, reads: list[Reads], rate: float) -> float:
    """Run one round's reads, given the last round's rate, and return this one's."""
    traffic = Traffic(reads, sources.attempt.check, rate)
    try:
        try:
            traffic.run()
        finally:
            for each in reads:
                sources.attempt.stats.count(each.holding, each.link.name, each.nbytes)
                if each.error:
                    sources.give_up(each.holding, each.error)
        _let_settle(reads, sources.attempt.check)
        return traffic.rate
    finally:
        if unsettled := [each for each in reads if not each.settled]:
            error = sources.attempt.stats.failed[unsettled[0].holding.contact.agent]
            raise Abandoned(str(error), [t for each in unsettled for t in each.given_up])


def _let_settle(reads: list[Reads], check: Callable[[], None]) -> None:
    """Wait for reads that were given up, since no other bytes may go where those can land."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while any(each.rdma and not each.settled for each in reads) and time.monotonic() < deadline:
        check()
        time.sleep(POLL_SECONDS)
