"""Puts a checkpoint's files in the place of a trainer rank, until the fleet serves them.

Readers pull from the mapped files, through this process, and the agent keeps no copy. So a push
waits for the store as well as for the replicas. A push that fails after its commit stays the newest
revision, and its error says so.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from kuberefit import arguments, kernels
from kuberefit.agent.attachment import Attachment
from kuberefit.agent.pipe import Arenas
from kuberefit.errors import NotFinite, RefitError, RefitTimeout, Unreachable
from kuberefit.net.documents import DocumentCache, decode_edges, offer_of
from kuberefit.net.protocol import (
    DEFAULT_NAME,
    LEASE_SECONDS,
    MAX_VERSION,
    own_tiles,
    some,
    store_problem,
    to_error,
)
from kuberefit.net.sources import Attempt, Holders, Sources
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.steering import by_set
from kuberefit.store.base_samples import base_of
from kuberefit.store.opening import Checkpoint
from kuberefit.tiles.arena import THREADS
from kuberefit.tiles.boxes import BoxTable
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.finite import FiniteCheck
from kuberefit.tiles.host import MappedFiles
from kuberefit.tiles.layout import Edges, cut, tile_numbers
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1 import sidecar_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Fleet, Store
from kuberefit.v1.rendezvous_pb2 import PublisherState, WaitRequest, WaitResponse
from kuberefit.v1.sidecar_pb2 import SnapshotOffer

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
    return Catalog(
        tensors,
        adapter=checkpoint.adapter,
        config=checkpoint.config,
        files=checkpoint.files,
        base=base_of(checkpoint.adapter, checkpoint.tensors),
    )


def offer_files(
    checkpoint: Checkpoint,
    catalog: Catalog,
    edges: Edges,
    version: int,
    require_finite: bool,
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

    def read(row: int) -> NDArray[np.uint8]:
        path = stored[tiles.tensor[row]].path
        start = int(offsets[row]) - files.starts[path]
        return np.fromfile(path, np.uint8, int(places.sizes[row]), offset=start)

    diverged = FiniteCheck().diverged(layout, flagged, digests, read)
    if diverged and require_finite:
        raise NotFinite(
            f"The checkpoint has NaN or Inf in {some(diverged)}, so nothing was pushed. Push an "
            "earlier one, or pass --no-require-finite if those values are meant."
        )

    offer = offer_of(version, cache.seal_layout(layout), cache.seal_digests(digests), diverged)
    return offer, TileSet.holding(tiling, files, digests, version)


class PushRank:
    """Talks to the agent as a trainer of one rank. The connection's lock guards its state."""

    def __init__(
        self, attachment: Attachment, weight_set: str, adapter: bool, replace: bool
    ) -> None:
        self._attachment, self._connection = attachment, attachment.connection
        self.instance = secrets.token_hex(8)
        self._identity = PublisherState(
            instance=self.instance, world_size=1, replace=replace, trial=True
        )
        self._identity.weight_set, self._identity.adapter = weight_set, adapter
        self.view = pb.TrainerRankView()
        self._edges: Edges | None = None
        self._offer: pb.SnapshotOffer | None = None
        attachment.open(self._greet, self._hear)
        attachment.await_registration(
            lambda: self.view.HasField("publisher"), lambda: self.view.offline
        )

    def await_admission(self) -> None:
        """Raise if the weight set has a trainer that is alive, and this is not to replace it."""
        with self._connection.lock:
            self._connection.lock.wait_for(
                lambda: not self.view.publisher.contested, 2 * LEASE_SECONDS
            )
            if self.view.publisher.HasField("dismissal"):
                raise to_error(self.view.publisher.dismissal)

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
        # Whether it has seen one. A store that goes away meanwhile is still waited for.
        self._has_store = False

    def run(
        self,
        checkpoint: Checkpoint,
        version: int | None,
        replace: bool = False,
        require_finite: bool = True,
    ) -> WaitResponse:
        rank = PushRank(self._attachment, self._weight_set, bool(checkpoint.adapter), replace)
        self._seconds = arguments.seconds(self._timeout, rank.view.timeout_seconds)
        latest = self._settled_fleet().latest
        rank.await_admission()
        if latest.revision and latest.adapter != bool(checkpoint.adapter) and not replace:
            kinds = ("a whole model", "an adapter")
            raise RefitError(
                f"The weight set {self._weight_set or DEFAULT_NAME} is {kinds[latest.adapter]}, "
                f"and the checkpoint is {kinds[not latest.adapter]}. Give it another --name, or "
                "pass --replace."
            )
        version = latest.version + 1 if version is None else version
        if version > MAX_VERSION:
            raise RefitError(f"No number follows version {latest.version}. Give a --version.")
        catalog = catalog_of(checkpoint, self._names_in(latest))
        total = int(catalog.sizes.sum())

        def show_reading(done: int) -> None:
            self._show("Reading the checkpoint", done, total)

        offer, tiles = offer_files(
            checkpoint, catalog, rank.edges(), version, require_finite, show_reading
        )
        rank.publish(offer, tiles)
        request = WaitRequest(version=version, state="serving", min_replicas=1)
        request.publisher, request.weight_set = rank.instance, self._weight_set
        try:
            served = self._await_replicas(request)
        except RefitError as error:
            outcome = self._what_stays(rank.view.publisher.run_id, latest)
            raise type(error)(f"{error} {outcome}".rstrip()) from None
        self._await_stores(served.commit)
        return served

    @property
    def _client(self) -> RendezvousClient:
        return self._attachment.client()

    def _fleet(self) -> Fleet:
        whole = self._client.fleet()
        self._has_store |= bool(whole.stores)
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

    def _what_stays(self, run_id: str, before: Commit) -> str:
        """Say whether a failed push was committed, in which case new replicas start from it."""
        try:
            fleet = self._fleet()
        except Unreachable:
            return ""
        if not run_id or fleet.latest.run_id != run_id:
            return "Nothing has changed." if fleet.latest == before else ""
        revision = fleet.latest.revision
        stored = any(revision in store.revisions for store in fleet.stores)
        fate = "is in the store" if stored else "is in no store"
        way_back = f" Or set pinRevision: {before.revision}." if before.revision else ""
        advice = f"To replace it, publish again.{'' if self._weight_set else way_back}"
        return f"The push stays the newest revision, {revision}, and {fate}. {advice}"

    def _await_stores(self, commit: Commit) -> None:
        """Wait for the stores, which may have nobody else to read from. Raise if one lacks it."""
        deadline = time.monotonic() + self._seconds
        while True:
            try:
                fleet = self._fleet()
            except Unreachable as error:
                cause, hopeless = str(error), False
            else:
                lacking = [s for s in fleet.stores if max(s.revisions, default=0) < commit.revision]
                if not (lacking or fleet.settling or (self._has_store and not fleet.stores)):
                    return
                cause = store_problem(fleet) or "It has not taken it in time."
                hopeless = bool(lacking) and all(map(_has_given_up, lacking))
            if hopeless or time.monotonic() > deadline:
                raise RefitError(
                    f"The replicas serve version {commit.version}, but the store lacks it, so it "
                    f"would be lost with them. {cause} Push again once the store works."
                )
            self._show("Waiting for the store", 0, 0)
            time.sleep(POLL_SECONDS)


def _has_given_up(store: Store) -> bool:
    lasting = store.HasField("failure") and not store.failure.transient
    return lasting and (store.failed_on_latest or not store.behind)
