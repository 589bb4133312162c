"""Puts a checkpoint's files in the place of a trainer rank, until the fleet serves them."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from kuberefit import arguments, kernels
from kuberefit.agent.attachment import Attachment
from kuberefit.agent.pipe import Arenas
from kuberefit.agent.sidecar import is_being_stored
from kuberefit.cli.push.checkpoint import Checkpoint
from kuberefit.errors import RefitError, RefitTimeout, Unreachable
from kuberefit.net.documents import DocumentCache, decode_edges, offer_of
from kuberefit.net.mover import THREADS
from kuberefit.net.protocol import (
    DEFAULT_NAME,
    MAX_VERSION,
    own_tiles,
    some,
    store_problem,
    to_error,
)
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.steering import by_set
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.host import MappedFiles
from kuberefit.tiles.layout import Edges, cut, tile_numbers
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Fleet
from kuberefit.v1.rendezvous_pb2 import PublisherState, WaitRequest, WaitResponse
from kuberefit.v1.sidecar_pb2 import SnapshotOffer

log = logging.getLogger(__name__)

# Progress is told after this many tiles.
BATCH_TILES = 128
# How long it waits for the readers' edges. Without them, readers only pull some spare bytes.
EDGES_SECONDS = 5.0
POLL_SECONDS = 0.25
# Is told what is going on, with the bytes that are done and their total.
Progress = Callable[[str, int, int], None]


def catalog_of(checkpoint: Checkpoint, order: Sequence[str]) -> Catalog:
    """List first the tensors that `order` names, in that order, and then the others."""
    names = dict.fromkeys([*filter(checkpoint.tensors.__contains__, order), *checkpoint.tensors])
    tensors = {name: checkpoint.tensors[name].spec for name in names}
    return Catalog(tensors, adapter=checkpoint.adapter, config=checkpoint.config)


def offer_files(
    checkpoint: Checkpoint,
    catalog: Catalog,
    edges: Edges,
    version: int,
    on_progress: Callable[[int], None],
) -> tuple[SnapshotOffer, TileSet]:
    """Read every byte once, for the digests. `on_progress` is told how many that has been."""
    # A tile must be contiguous in its file, so only readers' cuts between rows can be made.
    between_rows = Edges({(name, dim): at for (name, dim), at in edges.cuts.items() if dim == 0})
    layout = cut(catalog, BoxTable.whole(catalog), between_rows)
    cache, tiles = DocumentCache(), layout.tiles
    stored = [checkpoint.tensors[name] for name in catalog.names]
    files = MappedFiles({each.path for each in stored})
    starts = np.array([files.starts[each.path] + each.offset for each in stored], np.int64)
    shapes, items = catalog.shapes[tiles.tensor], catalog.item_sizes[tiles.tensor]
    strides = shapes[:, ::-1].cumprod(axis=1)[:, ::-1] // shapes
    offsets = starts[tiles.tensor] + (tiles.low * strides).sum(axis=1) * items
    tiling = Tiling(catalog, tiles, tile_numbers(0, np.arange(len(tiles))), offsets)
    places = tiling.places
    formats = np.array([kernels.float_format(each.spec.dtype) for each in stored])[tiles.tensor]

    digests, flagged, ends = 0 * offsets, np.zeros(len(tiles), bool), places.sizes.cumsum()
    for first in range(0, len(tiles), BATCH_TILES):
        rows = slice(first, first + BATCH_TILES)
        digests[rows], flagged[rows] = files.inspect(places.take(rows), formats[rows], THREADS)
        on_progress(int(ends[rows][-1]))
    not_finite = [catalog.names[number] for number in np.unique(tiles.tensor[flagged])]
    if not_finite:
        log.warning("The checkpoint has NaN or Inf in %s.", some(not_finite))

    offer = offer_of(
        version, cache.seal_layout(layout), cache.seal_digests(digests), sorted(not_finite)
    )
    return offer, TileSet.holding(tiling, files, digests, version)


class PushRank:
    """Talks to the agent as a trainer of one rank. The connection's lock guards its state."""

    def __init__(self, attachment: Attachment, weight_set: str, adapter: bool) -> None:
        self._attachment, self._connection = attachment, attachment.connection
        self.instance = secrets.token_hex(8)
        self._identity = PublisherState(instance=self.instance, world_size=1)
        self._identity.weight_set, self._identity.adapter = weight_set, adapter
        self.view = pb.TrainerRankView()
        self._edges: Edges | None = None
        self._offer: pb.SnapshotOffer | None = None
        attachment.open(self._greet, self._hear)
        attachment.await_registration(
            lambda: self.view.HasField("publisher"), lambda: self.view.offline
        )

    def edges(self) -> Edges:
        with self._connection.lock:
            if self.view.publisher.edges:
                self._connection.lock.wait_for(lambda: self._edges, EDGES_SECONDS)
            return self._edges or Edges()

    def publish(self, offer: pb.SnapshotOffer, tiles: TileSet) -> None:
        """Serve the tiles from this process, and tell the agent only that they exist."""
        mover = self._attachment.mover()
        mover.expose(own_tiles(self.instance), [tiles])
        mover.serve(self.view.transport or "auto")
        offer.mover.CopyFrom(mover.contact)
        with self._connection.lock:
            self._offer = offer
            self._connection.send(pb.ToAgent(offer=self._offer))

    def _greet(self, attach: pb.Attach) -> None:
        attach.publisher.CopyFrom(self._identity)
        self._connection.send(pb.ToAgent(attach=attach))
        if self._offer:
            self._connection.send(pb.ToAgent(offer=self._offer))

    def _hear(self, message: pb.ToRank, arenas: Arenas) -> None:
        with self._connection.lock:
            if message.HasField("edges"):
                self._edges = Edges.union(map(decode_edges, message.edges.edges))
            elif message.HasField("trainer"):
                self.view = message.trainer
                self._identity.run_id = self._identity.run_id or self.view.publisher.run_id
            self._connection.lock.notify_all()


class Push:
    """Publishes a checkpoint. `timeout` is for each wait, or None for the RefitJob's."""

    def __init__(
        self, attachment: Attachment, weight_set: str, timeout: float | None, show: Progress
    ) -> None:
        self._attachment, self._weight_set = attachment, weight_set
        self._timeout, self._show = timeout, show

    def run(self, checkpoint: Checkpoint, version: int | None) -> WaitResponse:
        rank = PushRank(self._attachment, self._weight_set, bool(checkpoint.adapter))
        self._seconds = arguments.seconds(self._timeout, rank.view.timeout_seconds)
        latest = self._settled_fleet().latest
        if latest.revision and latest.adapter != bool(checkpoint.adapter):
            kinds = ("a whole model", "an adapter")
            raise RefitError(
                f"The weight set {self._weight_set or DEFAULT_NAME} is {kinds[latest.adapter]}, "
                f"and the checkpoint is {kinds[not latest.adapter]}. Give it another --name."
            )
        if any(each.HasField("trainer_rank") for each in self._client.find_holders(latest)):
            log.warning("This replaces the run %s, whose trainer can publish no more.", latest.run)
        version = latest.version + 1 if version is None else version
        if version > MAX_VERSION:
            raise RefitError(f"No number follows version {latest.version}. Give a --version.")
        catalog = catalog_of(checkpoint, self._names_in(latest))
        total = int(catalog.sizes.sum())

        def show_reading(done: int) -> None:
            self._show("Reading the checkpoint", done, total)

        offer, tiles = offer_files(checkpoint, catalog, rank.edges(), version, show_reading)
        rank.publish(offer, tiles)
        request = WaitRequest(version=version, state="serving", min_replicas=1)
        request.publisher, request.weight_set = rank.instance, self._weight_set
        try:
            served = self._await_replicas(request)
        except RefitError:
            with suppress(Unreachable):
                self._warn_of_what_stays(latest)
            raise
        self._await_stores(version)
        return served

    @property
    def _client(self) -> RendezvousClient:
        return self._attachment.client()

    def _fleet(self) -> Fleet:
        whole = self._client.fleet()
        return by_set(whole).get(self._weight_set) or Fleet(settling=whole.settling)

    def _settled_fleet(self) -> Fleet:
        """Wait for agents to rejoin a restarted rendezvous, and so tell it the last number."""
        deadline, cause = time.monotonic() + self._seconds, "The rendezvous is still starting."
        while True:
            try:
                if not (fleet := self._fleet()).settling:
                    return fleet
            except Unreachable as error:
                cause = str(error)
            if time.monotonic() > deadline:
                raise RefitTimeout(f"Nothing was pushed in {self._seconds:g} s. {cause}")
            time.sleep(POLL_SECONDS)

    def _names_in(self, commit: Commit) -> list[str]:
        """Return its tensors' order. Replicas keep what they have staged only if that stays."""
        with suppress(RefitError):
            if commit.revision:
                holders = Holders(self._attachment.mover(), self._client)
                return Sources(holders, Attempt(commit)).manifest().assembly.catalog.names
        return []

    def _await_replicas(self, request: WaitRequest) -> WaitResponse:
        deadline, request.timeout_seconds = time.monotonic() + self._seconds, POLL_SECONDS
        while True:
            try:
                response, replicas = self._client.wait(request), self._fleet().replicas
            except Unreachable as error:
                cause = f"the rendezvous. {error}"
                time.sleep(POLL_SECONDS)
            else:
                if response.failure.reason:
                    raise to_error(response.failure)
                if response.reached:
                    return response
                pulled = sum(r.pulled_bytes for r in replicas if r.target == response.commit)
                cause = response.waiting_for
                self._show(f"Waiting for {cause}", pulled, sum(r.total_bytes for r in replicas))
            if time.monotonic() > deadline:
                late = f"Version {request.version} is not served after {self._seconds:g} s."
                raise RefitTimeout(f"{late} Still waiting for {cause}.")

    def _warn_of_what_stays(self, before: Commit) -> None:
        """Say that a failed push cannot be taken back, and that new replicas start from it."""
        fleet = self._fleet()
        if (revision := fleet.latest.revision) > before.revision:
            stored = any(revision in store.revisions for store in fleet.stores)
            fate = "is in the store" if stored else "is in no store"
            way_back = f" Or set pinRevision: {before.revision}." if before.revision else ""
            advice = f"To replace it, publish again.{'' if self._weight_set else way_back}"
            log.warning(
                "The push stays the newest revision, %d, and %s. %s", revision, fate, advice
            )

    def _await_stores(self, version: int) -> None:
        """Wait for the stores. The fleet serves the version either way, so this only warns."""
        deadline = time.monotonic() + self._seconds
        with suppress(Unreachable):
            while is_being_stored(fleet := self._fleet()) and time.monotonic() < deadline:
                self._show("Waiting for the store", 0, 0)
                time.sleep(POLL_SECONDS)
            if any(store.behind for store in fleet.stores):
                cause = store_problem(fleet) or "It has not taken it in time."
                log.warning("The store lacks version %d. %s", version, cause)
