"""Whether the trainer ranks that publish the same tile agree on its bytes.

Readers take each shard from one of its holders, so copies that differ would reach them as a blend.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from kuberefit.errors import InvalidMessage, TransferFailed
from kuberefit.kernels.tiles import Ints
from kuberefit.net.holders import Holders, VersionIndex
from kuberefit.net.mover import Mover, at_once
from kuberefit.net.offers import Lacking, Offer
from kuberefit.net.protocol import some
from kuberefit.net.tileset import trainer_ranks
from kuberefit.v1.fleet_pb2 import Commit, TrainerWarning
from kuberefit.v1.rendezvous_pb2 import Holding

# For one version. Where there are more, later versions take the next ones.
MAX_COPIES = 1 << 18


class Copies:
    """The tiles of one manifest that several ranks hold, with a tile's copies side by side."""

    def __init__(self, mover: Mover, holders: Holders, index: VersionIndex) -> None:
        self._mover, self._holders, self.manifest = mover, holders, index.manifest.id
        assembly = index.assembly
        order = starts = np.zeros(0, np.int64)
        if len(assembly.elected) < len(assembly.tiles):
            order, starts = assembly.tiles.twins()
        counts = np.diff(starts, append=len(order))
        rows = order[np.repeat(counts > 1, counts)]
        self._tiles = index.numbers(rows)
        # Where each tile's copies begin, and one past the last.
        self._starts = np.append(0, np.cumsum(counts[counts > 1]))
        self._tensors = assembly.tiles.tensor[rows[self._starts[:-1]]]
        self._names = assembly.catalog.names if len(rows) else []
        self._next = 0

    def compare(self, commit: Commit) -> TrainerWarning:
        if not len(self._tiles):
            return TrainerWarning()
        first = self._next
        past = int(self._starts.searchsorted(self._starts[first] + MAX_COPIES, "right")) - 1
        starts = self._starts[first : max(past, first + 1) + 1]
        digests, known = self._digests(commit, self._tiles[starts[0] : starts[-1]])
        tile = np.repeat(np.arange(first, first + len(starts) - 1), np.diff(starts))[known]
        differing = tile[1:][(np.diff(tile) == 0) & (np.diff(digests[known]) != 0)]
        if not len(differing):
            self._next = (first + len(starts) - 1) % len(self._tensors)
            return TrainerWarning()
        names = [self._names[number] for number in np.unique(self._tensors[differing]).tolist()]
        return TrainerWarning(
            reason="CopiesDiffer",
            message=f"In version {commit.version}, trainer ranks publish different values for the "
            f"same elements of {some(names)}, and engines take each from any one of them. A plain "
            "tensor means the whole: publish a part as a Shard, and average buffers first.",
            tensor=names[0],
        )

    def _digests(self, commit: Commit, tiles: Ints) -> tuple[Ints, Ints]:
        """With the places of those that are known: a rank may have moved on or left."""
        digests, known = np.zeros(len(tiles), np.int64), np.zeros(len(tiles), bool)
        by_rank = np.argsort(tiles)
        ranks = trainer_ranks(tiles[by_rank])

        def ask(holding: Holding) -> None:
            rank = holding.trainer_rank
            own = by_rank[ranks.searchsorted(rank) : ranks.searchsorted(rank, "right")]
            asked = Lacking(own, tiles[own], 0 * own, np.full(len(own), commit.version))
            with suppress(TransferFailed, InvalidMessage):
                message = self._mover.query(holding, asked.query(holding, commit, 0))
                offer = Offer.decode(holding, asked, message)
                digests[offer.rows], known[offer.rows] = offer.digests, True

        self._mover.drop_departed_peers()
        wanted = set(np.unique(ranks).tolist())
        for holdings in self._holders.each_list(commit):
            trainers = (h for h in holdings if h.HasField("trainer_rank"))
            at_once(ask, [h for h in trainers if h.trainer_rank in wanted])
            if known.all():
                break
        return digests, np.flatnonzero(known)
