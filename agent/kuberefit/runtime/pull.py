"""Getting tiles of one version, verified, from whoever has them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kuberefit.buffers.digests import digests
from kuberefit.errors import CorruptTransfer, TransferFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.runtime.hub import Hub
from kuberefit.runtime.lanes import Lane, Traffic
from kuberefit.runtime.version import Version
from kuberefit.transport.base import Transfer
from kuberefit.v1.fleet_pb2 import Refit
from kuberefit.v1.rendezvous_pb2 import Holding

log = logging.getLogger(__name__)

# A holder whose bytes fail their digest this often is not asked again in the same pull.
STRIKES = 2


class Abandoned(TransferFailed):
    """A read was given up but may still land, so its destination cannot be trusted."""

    def __init__(self, message: str, transfers: list[Transfer]) -> None:
        super().__init__(message)
        self.transfers = transfers


@dataclass(frozen=True)
class Spans:
    """Reads by row: from which of some holdings, from where, to where and how much."""

    rows: Ints
    holders: Ints
    remote: Ints
    local: Ints
    sizes: Ints


class Pull:
    def __init__(
        self, hub: Hub, version: Version, transport: str, check: Callable[[], None]
    ) -> None:
        self._hub, self.version, self._transport, self._check = hub, version, transport, check
        self.figures = Refit()
        self._names: set[str] = set()
        # By agent.
        self.failed: dict[str, TransferFailed] = {}
        self._strikes: dict[str, int] = {}
        self._endpoints = dict(version.documents)

    def tiles(self, tiles: Ints, local: Ints, verified: Callable[[Ints], None]) -> None:
        """Land each tile at its address. `verified` is given their rows, on any thread."""
        rows = np.arange(len(tiles))
        while len(rows):
            holders, remote = self.version.locate(tiles[rows], self.failed)
            if (holders < 0).any():
                raise self._nobody_holds(int(tiles[rows[holders.argmin()]]))
            spans = Spans(rows, holders, remote, local[rows], self.version.sizes[tiles[rows]])
            rows = self.verify(self.version.holdings, spans, tiles, verified)

    def verify(
        self,
        holdings: Sequence[Holding],
        spans: Spans,
        tiles: Ints,
        verified: Callable[[Ints], None],
    ) -> Ints:
        """Read `tiles[row]` for each of the spans' rows. Returns the rows that are still to do."""
        done = np.zeros(len(tiles), bool)
        wrong: dict[str, CorruptTransfer] = {}

        def landed(lane: Lane, batch: slice) -> None:
            rows = lane.rows[batch]
            good = (
                digests(lane.local[batch], lane.sizes[batch]) == self.version.digests[tiles[rows]]
            )
            if not good.all():
                wrong[lane.holding.agent] = CorruptTransfer(
                    f"{self.version.name_of(int(tiles[rows[good.argmin()]]))} of version "
                    f"{self.version.commit.version} from {lane.holding.label} does not match its "
                    "digest. Either the holder has overwritten it, or its memory or link is faulty."
                )
                lane.skip_rest()
            done[rows[good]] = True
            verified(rows[good])

        self.read(holdings, spans, landed)
        for agent, error in wrong.items():
            log.warning("%s", error)
            self._hub.metrics.failures.labels("CorruptTransfer").inc()
            self._strikes[agent] = self._strikes.get(agent, 0) + 1
            if self._strikes[agent] >= STRIKES:
                self.failed[agent] = error
        return spans.rows[~done[spans.rows]]

    def read(
        self, holdings: Sequence[Holding], spans: Spans, landed: Callable[[Lane, slice], None]
    ) -> None:
        """Holders that fail are noted in `failed`."""
        order = np.argsort(spans.holders, kind="stable")
        lanes = []
        for own in np.split(order, np.flatnonzero(np.diff(spans.holders[order])) + 1):
            holding = holdings[spans.holders[own[0]]]
            columns = spans.rows[own], spans.remote[own], spans.local[own], spans.sizes[own]
            try:
                self._endpoints |= self._hub.fetch([holding.endpoint])
                endpoint = self._endpoints[holding.endpoint].body.endpoint
                lanes.append(
                    Lane(holding, self._hub.switch.link(endpoint, self._transport), *columns)
                )
            except TransferFailed as error:
                self._give_up(holding, error)
        try:
            Traffic(landed, self._check).run(lanes)
        finally:
            self._settle(lanes)

    def _settle(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            trainer = lane.holding.HasField("part")
            self.figures.wire_bytes += lane.nbytes
            self.figures.trainer_bytes += lane.nbytes * trainer
            self._names.add(lane.link.name)
            kind = "trainer" if trainer else "replica"
            self._hub.metrics.pulled_bytes.labels(kind, lane.link.name).inc(lane.nbytes)
            if lane.error:
                self._give_up(lane.holding, lane.error)
        self.figures.transport = "+".join(sorted(self._names))
        open_lanes = [a for a in lanes if not all(transfer.settled for _, transfer in a.posted)]
        if open_lanes:
            raise Abandoned(
                str(self.failed.get(open_lanes[0].holding.agent, "A read was interrupted.")),
                [transfer for lane in open_lanes for _, transfer in lane.posted],
            )

    def _give_up(self, holding: Holding, error: TransferFailed) -> None:
        self.failed[holding.agent] = TransferFailed(f"Cannot read from {holding.label}: {error}")
        log.warning("%s", self.failed[holding.agent])
        self._hub.switch.forget(holding.agent)

    def _nobody_holds(self, tile: int) -> TransferFailed:
        rank = self.version.assembly.ranks(np.array([tile]))[0]
        makers = [h.agent for h in self.version.holdings if h.HasField("part") and h.part == rank]
        for agent in [*makers, *self.failed]:
            if agent in self.failed:
                return self.failed[agent]
        return TransferFailed(
            f"Nobody holds {self.version.name_of(tile)} of version {self.version.commit.version}: "
            f"trainer rank {rank} has overwritten it or is gone."
        )
