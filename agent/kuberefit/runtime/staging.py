"""A staging buffer, and the cheapest way to bring it to a version."""

import threading
import time
from collections.abc import Callable

import numpy as np

from kuberefit.buffers import patches
from kuberefit.buffers.digests import digests
from kuberefit.buffers.memory import Buffer, view_at
from kuberefit.errors import TransferFailed
from kuberefit.geometry.catalog import Ints
from kuberefit.planning.plan import Plan
from kuberefit.runtime.hub import Hub, region_of
from kuberefit.runtime.lanes import MIN_BATCH_BYTES, Lane
from kuberefit.runtime.pull import Abandoned, Pull, Spans
from kuberefit.v1.rendezvous_pb2 import Holding, Route

# A reader behind another replica that is slower than usual tries the other holders after this long,
# then after twice as long, and so on. It leaves a parent that is this many times slower than they.
PROBE_SECONDS = 2.0
PROBE_ADVANTAGE = 4
STRIDE_BYTES = 64 << 20


class Staging:
    def __init__(self, hub: Hub, plan: Plan) -> None:
        self._hub, self.plan = hub, plan
        self.buffer = Buffer.allocate(plan.packing.nbytes, hub.folder)
        self.addresses = self.buffer.address + plan.packing.offsets
        # The digest with which each tile was last verified, or 0.
        self.held = np.zeros(len(plan.tiles), np.int64)
        # Bytes a second of its fastest full pull, or 0.
        self.best_rate = 0.0
        self._inbox: Buffer | None = None
        hub.switch.register(region_of(self.buffer))

    def inbox(self, nbytes: int) -> Buffer:
        """Where patches land."""
        if self._inbox is None or self._inbox.nbytes < nbytes:
            if self._inbox:
                self._hub.switch.deregister(region_of(self._inbox))
            self._inbox = Buffer(2 * nbytes)
            self._hub.switch.register(region_of(self._inbox))
        return self._inbox

    def close(self) -> None:
        for buffer in filter(None, [self.buffer, self._inbox]):
            self._hub.switch.deregister(region_of(buffer))


class Fill:
    """One attempt to bring a staging buffer to the version of `pull`.

    `route(verified, timeout)` waits until the parent has verified more tiles than that, or there
    is no parent. `report(verified, nbytes)` is told of progress.
    """

    def __init__(
        self,
        staging: Staging,
        pull: Pull,
        route: Callable[[int, float], Route],
        report: Callable[[int, int], None],
    ) -> None:
        self._staging, self._pull, self._route, self._report = staging, pull, route, report
        self._tiles, self._sizes = staging.plan.tiles, staging.plan.packing.sizes
        self._wanted = pull.version.digests[self._tiles]
        self._done = np.zeros(len(self._tiles) + 1, bool)
        self._front = self._nbytes = 0
        self._lock = threading.Lock()

    def run(self, reuse: bool) -> None:
        if reuse:
            self._recheck(np.flatnonzero(self._staging.held == self._wanted))
            self._patch()
        self._staging.held[self._todo()] = 0
        self._follow()
        self._from_holders(self._todo())

    def _todo(self) -> Ints:
        return np.flatnonzero(~self._done[:-1])

    def _verified(self, rows: Ints) -> None:
        with self._lock:
            self._staging.held[rows] = self._wanted[rows]
            self._done[rows] = True
            self._nbytes += int(self._sizes[rows].sum())
            self._front += int(self._done[self._front :].argmin())
            self._report(self._front, self._nbytes)

    def _recheck(self, rows: Ints) -> None:
        found = digests(self._staging.addresses[rows], self._sizes[rows])
        self._verified(rows[found == self._wanted[rows]])

    def _patch(self) -> None:
        staging, version = self._staging, self._pull.version
        holders, remote, sizes, bases = version.patches(self._tiles)
        rows = np.flatnonzero(~self._done[:-1] & (sizes > 0) & (bases == staging.held))
        sizes = sizes[rows]
        # Patches come from the trainers alone, so in a large fleet a relayed copy costs them less.
        if not len(rows) or sizes.sum() * self._route(-1, 0).readers > self._sizes[rows].sum():
            return
        local = staging.inbox(int(sizes.sum())).address + np.cumsum(sizes) - sizes
        item_sizes = version.assembly.catalog.item_sizes[version.assembly.tiles.tensor[self._tiles]]

        def landed(lane: Lane, batch: slice) -> None:
            columns = (column[batch].tolist() for column in (lane.rows, lane.local, lane.sizes))
            for row, address, size in zip(*columns, strict=True):
                staging.held[row] = 0
                tile = int(staging.addresses[row]), int(self._sizes[row]), int(item_sizes[row])
                patches.apply(view_at(address, size), patches.elements(*tile))
                self._recheck(np.array([row]))

        self._pull.read(
            version.holdings, Spans(rows, holders[rows], remote[rows], local, sizes), landed
        )

    def _follow(self) -> None:
        """Read behind the parent for as long as there is one, and it does not hold us up."""
        began, first, patience = time.monotonic(), self._nbytes, PROBE_SECONDS
        while self._front < len(self._tiles):
            route = self._route(self._front, began + patience - time.monotonic())
            if not route.HasField("parent") or route.parent.agent in self._pull.failed:
                return
            rows = self._next(STRIDE_BYTES)
            if len(rows := rows[rows < route.parent.verified]):
                self._from_parent(route.parent, rows)
            elapsed = time.monotonic() - began
            if elapsed >= patience and self._front < len(self._tiles):
                enough = PROBE_ADVANTAGE * (self._nbytes - first) / elapsed
                if not 0 < self._staging.best_rate < enough and self._probe() > enough:
                    return
                began, first, patience = time.monotonic(), self._nbytes, 2 * patience

    def _next(self, nbytes: int) -> Ints:
        rows = self._todo()
        return rows[: np.searchsorted(np.cumsum(self._sizes[rows]), nbytes) + 1]

    def _from_parent(self, parent: Holding, rows: Ints) -> None:
        remote = parent.base + self._staging.plan.packing.offsets[rows]
        spans = Spans(rows, rows * 0, remote, self._staging.addresses[rows], self._sizes[rows])
        self._pull.verify([parent], spans, self._tiles, self._verified)

    def _from_holders(self, rows: Ints) -> None:
        local = self._staging.addresses[rows]
        self._pull.tiles(self._tiles[rows], local, lambda some: self._verified(rows[some]))

    def _probe(self) -> float:
        """The rate at which the other holders give us the next few tiles."""
        rows, began = self._next(MIN_BATCH_BYTES), time.monotonic()
        try:
            self._from_holders(rows)
        except Abandoned:
            raise
        except TransferFailed:
            return 0
        return int(self._sizes[rows].sum()) / (time.monotonic() - began)
