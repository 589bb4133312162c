"""The one loop that brings tiles from sources into a sink."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from kuberefit.errors import TransferFailed
from kuberefit.kernels import WHOLE
from kuberefit.kernels.tiles import Ints
from kuberefit.net.mover import Mover
from kuberefit.net.offers import Backlog, Lacking, Offer
from kuberefit.net.patch_log import PatchWriter
from kuberefit.net.sources import Sources
from kuberefit.net.tileset import UNKNOWN, TileStore
from kuberefit.net.traffic import POLL_SECONDS, Reads, Traffic
from kuberefit.net.transports.base import Transfer
from kuberefit.net.transports.regions import total
from kuberefit.tiles.arena import Arena, Mask, PatchPlaces, Rows
from kuberefit.v1.fleet_pb2 import Commit

# RDMA brings bytes faster than a few cores digest them. Other links' batches get one thread.
BYTES_PER_DIGEST_THREAD = 8 << 20
MAX_DIGEST_THREADS = min(32, len(os.sched_getaffinity(0)))


class PatchSink:
    """Direct mode's sink before the pause. It takes each tile's digest, and its patch if any.

    Nothing is checked yet, since the tiles are only in the live parameters.
    """

    spreads = False

    def __init__(
        self,
        mover: Mover,
        name: str,
        store: TileStore,
        commit: Commit,
        on_progress: Callable[[int], None],
    ) -> None:
        """`on_progress` is told the bytes of the tiles that are done, from any thread."""
        assert isinstance(store.log, PatchWriter)
        self._mover, self._name, self._store, self._log = mover, name, store, store.log
        self._version, self._on_progress = commit.version, on_progress
        with store.lock:
            if store.run_id != commit.run_id or store.assumed == commit.version:
                store.run_id, store.versions[:], store.assumed = commit.run_id, UNKNOWN, UNKNOWN
                self._log.clear()
            self._step = self._log.begin(int(store.versions.max(initial=UNKNOWN)), commit.version)
        self._wanted, self._offsets, self._sizes = np.zeros((3, len(store.tiles)), np.int64)
        self._rows = np.arange(len(store.tiles))
        self._done_bytes = int(store.places.sizes[store.versions == commit.version].sum())

    def lacking(self, among: Rows) -> Lacking:
        store = self._store
        versions = np.array(store.versions[among])
        if not (lacks := versions != self._version).all():
            among, versions = self._rows[among][lacks], versions[lacks]
        return Lacking(self._rows[among], store.tiles[among], store.places.sizes[among], versions)

    def settle(self, offer: Offer) -> Mask:
        unchanged = self._note(offer) | (offer.patch_counts == 0)
        whole = ~unchanged & (offer.patch_counts == WHOLE)
        self._finish(offer.rows[unchanged], 0)
        self._finish(offer.rows[whole], WHOLE)
        settled: Mask = unchanged | whole
        return settled

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        with self._store.lock:
            start = self._log.reserve(int(sizes.sum()))
        if start is None or self._step.arena is None:
            self._store.forget(rows)
            return None
        self._mover.expose(self._name, [self._store])
        self._offsets[rows], self._sizes[rows] = start + np.cumsum(sizes) - sizes, sizes
        return self._step.arena.addresses(self._offsets[rows])

    def take_patches(self, rows: Ints) -> None:
        self._finish(rows, self._sizes[rows])

    def room_for_tiles(self, rows: Ints) -> Ints:
        raise AssertionError("It settles every tile that has no patch.")

    def take_tiles(self, rows: Ints) -> Mask:
        raise AssertionError("It settles every tile that has no patch.")

    def _note(self, offer: Offer) -> Mask:
        """Returns the tiles whose digests have not changed."""
        if len(offer.rows):
            self._store.no_delta = offer.no_delta
        self._wanted[offer.rows] = offer.digests
        same: Mask = self._store.digests[offer.rows] == offer.digests
        return same & (not offer.no_delta)

    def _finish(self, rows: Ints, patch_sizes: Ints | int) -> None:
        if not len(rows):
            return
        store = self._store
        with store.lock:
            self._step.sizes[rows] = patch_sizes
            if not isinstance(patch_sizes, int):
                self._step.offsets[rows] = self._offsets[rows]
            store.digests[rows], store.versions[rows] = self._wanted[rows], self._version
            self._done_bytes += int(store.places.sizes[rows].sum())
        self._mover.tiles.announce()
        self._on_progress(self._done_bytes)


class StagingSink(PatchSink):
    """Brings every tile into the store's arena. A patched one is checked at its patch's cost."""

    spreads = True

    @property
    def _arena(self) -> Arena:
        assert self._store.arena is not None
        return self._store.arena

    def settle(self, offer: Offer) -> Mask:
        unchanged = self._note(offer)
        self._finish(offer.rows[unchanged], 0)
        return unchanged

    def take_patches(self, rows: Ints) -> None:
        store = self._store
        before = store.digests[rows]
        store.forget(rows)
        patches = PatchPlaces(self._step.arena, self._offsets[rows], self._sizes[rows])
        after = before + self._arena.patch(store.places.take(rows), patches)
        super().take_patches(rows[after == self._wanted[rows]])

    def room_for_tiles(self, rows: Ints) -> Ints:
        self._store.forget(rows)
        return self._arena.addresses(self._store.places.offsets[rows])

    def take_tiles(self, rows: Ints) -> Mask:
        places = self._store.places.take(rows)
        threads = min(MAX_DIGEST_THREADS, total(places.sizes) // BYTES_PER_DIGEST_THREAD) or 1
        good: Mask = self._arena.digest(places, threads) == self._wanted[rows]
        self._finish(rows[good], WHOLE)
        return good


class LiveSink:
    """Direct mode's sink during the pause. Its tiles land whole at `addresses`.

    `take` is told which of them have landed, from any thread, and returns those that are right.
    """

    spreads = False

    def __init__(
        self, tiles: Ints, sizes: Ints, addresses: Ints, take: Callable[[Ints], Mask]
    ) -> None:
        self._tiles = Lacking(np.arange(len(tiles)), tiles, sizes, np.full(len(tiles), UNKNOWN))
        self._addresses, self._take = addresses, take
        self._taken = np.zeros(len(tiles), bool)

    @property
    def complete(self) -> bool:
        return bool(self._taken.all())

    def lacking(self, among: Rows) -> Lacking:
        return self._tiles.take(among).take(~self._taken[among])

    def settle(self, offer: Offer) -> Mask:
        return np.zeros(len(offer.rows), bool)

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        raise AssertionError("No patch leads from an unknown version.")

    def take_patches(self, rows: Ints) -> None:
        raise AssertionError("No patch leads from an unknown version.")

    def room_for_tiles(self, rows: Ints) -> Ints:
        return self._addresses[rows]

    def take_tiles(self, rows: Ints) -> Mask:
        self._taken[rows] = good = self._take(rows)
        return good


class AvailabilityCheck(LiveSink):
    """Takes no bytes. A fetch into it ends once some holder has offered each of the tiles."""

    def __init__(self, tiles: Ints, sizes: Ints) -> None:
        super().__init__(tiles, sizes, np.zeros_like(tiles), lambda rows: np.zeros(len(rows), bool))

    def settle(self, offer: Offer) -> Mask:
        self._taken[offer.rows] = True
        return np.ones(len(offer.rows), bool)


# RDMA fails a read from a dead holder only after several retries, each of a second or more. Waiting
# for that is far cheaper than allocating and registering its destination again.
SETTLE_SECONDS = 30.0


class Abandoned(TransferFailed):
    """A read was given up but may still land, so its destination cannot be trusted."""

    def __init__(self, message: str, transfers: list[Transfer]) -> None:
        super().__init__(message)
        self.transfers = transfers


class Sink(Protocol):
    """Where tiles go. The methods that take what has landed are called from several threads."""

    # Whether take_tiles() spreads a large batch over the cores by itself.
    spreads: bool

    def lacking(self, among: Rows) -> Lacking:
        """Those of its tiles that it has yet to take. One that it has taken stays so."""

    def settle(self, offer: Offer) -> Mask:
        """Note the tiles' digests. Returns those for which it needs no bytes."""

    def room_for_patches(self, rows: Ints, sizes: Ints) -> Ints | None:
        """Where the patches are to land, back to back. With no room, it wants the tiles whole."""

    def take_patches(self, rows: Ints) -> None:
        """Where a patch turns out wrong, it asks for the tile whole."""

    def room_for_tiles(self, rows: Ints) -> Ints: ...

    def take_tiles(self, rows: Ints) -> Mask:
        """Returns those that match their digests."""


def fetch(sources: Sources, sink: Sink) -> None:
    backlog, rate = Backlog(sink.lacking), 0.0
    while backlog.next_round(rate):
        sources.attempt.check()
        offers = [offer.only(~sink.settle(offer)) for offer in sources.offers(backlog)]
        wrong: list[Offer] = []
        reads = _patch_reads(sources, sink, [o.only(o.patch_counts > 0) for o in offers])
        reads += _tile_reads(sources, sink, [o.only(o.patch_counts <= 0) for o in offers], wrong)
        if reads:
            rate = _run(sources, reads, rate)
        for offer in {offer.holding.contact.agent: offer for offer in wrong}.values():
            sources.blame(offer.holding, offer.lacking)


def _patch_reads(sources: Sources, sink: Sink, offers: list[Offer]) -> list[Reads]:
    """A tile's patches land back to back, which makes them one patch."""
    if not (offers := [offer for offer in offers if len(offer.rows)]):
        return []
    rows = np.concatenate([offer.rows for offer in offers])
    room = sink.room_for_patches(rows, np.concatenate([offer.patch_bytes for offer in offers]))
    if room is None:
        return []
    reads = []
    firsts = np.cumsum([0, *(len(offer.rows) for offer in offers[:-1])])
    for offer, start in zip(offers, room[firsts].tolist(), strict=True):

        def landed(tiles: slice, offer: Offer = offer) -> bool:
            sink.take_patches(offer.rows[tiles])
            return True

        if link := sources.link(offer.holding):
            counts, remote, sizes = offer.patch_counts, offer.patch_addresses, offer.patch_sizes
            local = start + np.cumsum(sizes) - sizes
            reads.append(Reads(offer.holding, link, counts, remote, local, sizes, landed))
    return reads


def _tile_reads(
    sources: Sources, sink: Sink, offers: list[Offer], wrong: list[Offer]
) -> list[Reads]:
    """Tiles that fail their digests are added to `wrong`."""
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
    """Takes the rate of the round before, and returns that of this one."""
    traffic = Traffic(reads, sources.attempt.check, rate)
    try:
        try:
            traffic.run()
        finally:
            for each in reads:
                sources.attempt.tally.count(each.holding, each.link.name, each.nbytes)
                if each.error:
                    sources.give_up(each.holding, each.error)
        _let_settle(reads, sources.attempt.check)
        return traffic.rate
    finally:
        if unsettled := [each for each in reads if not each.settled]:
            error = sources.attempt.tally.failed[unsettled[0].holding.contact.agent]
            raise Abandoned(str(error), [t for each in unsettled for t in each.given_up])


def _let_settle(reads: list[Reads], check: Callable[[], None]) -> None:
    """No other holder's bytes may go where a read that was given up can still land."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while any(each.rdma and not each.settled for each in reads) and time.monotonic() < deadline:
        check()
        time.sleep(POLL_SECONDS)
