"""What a reader lacks, and what a holder can give it of that."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kuberefit.geometry.catalog import Ints
from kuberefit.kernels import WHOLE
from kuberefit.memory.arena import Mask, Rows
from kuberefit.v1.peer_pb2 import TileOffer
from kuberefit.v1.rendezvous_pb2 import Holding
from kuberefit.wire import codec
from kuberefit.wire.protocol import require

_NONE = slice(0)


class Lacking(NamedTuple):
    """Some of the tiles that a sink has yet to take."""

    # The sink's own numbers for them.
    rows: Ints
    tiles: Ints
    sizes: Ints
    # The version that the sink has of each, or UNKNOWN.
    versions: Ints

    def take(self, which: Rows) -> Lacking:
        return Lacking(*(column[which] for column in self))


@dataclass(frozen=True)
class Offer:
    """A TileOffer, checked. peer.proto describes the columns."""

    holding: Holding
    lacking: Lacking
    digests: Ints
    addresses: Ints
    patch_counts: Ints
    patch_addresses: Ints
    patch_sizes: Ints
    no_delta: bool

    @classmethod
    def decode(cls, holding: Holding, asked: Lacking, message: TileOffer) -> Offer:
        which = codec.decode_ints(message.rows)
        inside = not len(which) or (which[0] >= 0 and which[-1] < len(asked.rows))
        in_order = inside and (which[1:] > which[:-1]).all()
        require(in_order, "it offers tiles that were not asked for")
        columns = message.digests, message.addresses, message.patch_counts
        digests, addresses, counts = (codec.decode_ints(each, len(which)) for each in columns)
        sizes = codec.decode_ints(message.patch_sizes)
        counted = ((counts >= WHOLE) & (counts <= len(sizes))).all()
        require(counted and counts[counts > 0].sum() == len(sizes), "its patches do not add up")
        starts = codec.decode_ints(message.patch_addresses, len(sizes))
        lacking = asked if len(which) == len(asked.rows) else asked.take(which)
        offer = cls(holding, lacking, digests, addresses, counts, starts, sizes, message.no_delta)
        if len(sizes):
            small = ((sizes > 0) & (sizes <= lacking.sizes[offer._owners])).all()
            require(small and (offer.patch_bytes <= lacking.sizes).all(), "a patch is too large")
        return offer

    @property
    def rows(self) -> Ints:
        return self.lacking.rows

    @property
    def patch_bytes(self) -> Ints:
        """For each tile, of all its patches together."""
        return np.bincount(self._owners, self.patch_sizes, len(self.rows)).astype(np.int64)

    def only(self, chosen: Mask) -> Offer:
        """Most offers are taken whole or not at all, which copies nothing."""
        if chosen.all():
            return self
        which, patches = (chosen, chosen[self._owners]) if chosen.any() else (_NONE, _NONE)
        return replace(
            self,
            lacking=self.lacking.take(which),
            digests=self.digests[which],
            addresses=self.addresses[which],
            patch_counts=self.patch_counts[which],
            patch_addresses=self.patch_addresses[patches],
            patch_sizes=self.patch_sizes[patches],
        )

    @property
    def _owners(self) -> Ints:
        """For each patch, its tile's place in this offer."""
        return np.repeat(np.arange(len(self.rows)), np.maximum(self.patch_counts, 0))
