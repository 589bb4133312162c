"""The one loop that brings tiles from sources into a sink."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from kuberefit.errors import TransferFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.memory.arena import Mask, Rows
from kuberefit.transfer.backlog import Backlog
from kuberefit.transfer.offers import Lacking, Offer
from kuberefit.transfer.sources import Sources
from kuberefit.transfer.traffic import POLL_SECONDS, Reads, Traffic
from kuberefit.transport.base import Transfer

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
