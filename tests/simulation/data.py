"""Pods and ranks that move real bytes, through the real plans, documents, TileSets and fetch.

Only the network is a stand-in: a pull happens in one instant, by plain copies in this process.
"""

import ctypes
import random
import zlib
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from kuberefit import kernels
from kuberefit.agent import jobs
from kuberefit.errors import RefitError, TransferFailed, Unreachable
from kuberefit.net.documents import (
    DocumentCache,
    decode_tiling,
    encode_boxes,
    encode_ints,
    encode_step,
    offer_of,
)
from kuberefit.net.offers import TileServer
from kuberefit.net.protocol import to_failure
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges, cut, tile_numbers
from kuberefit.tiles.patch_log import Step
from kuberefit.tiles.tileset import TileSet
from kuberefit.tiles.tiling import Tiling
from kuberefit.v1.fleet_pb2 import Commit
from kuberefit.v1.peer_pb2 import TileOffer
from kuberefit.v1.rendezvous_pb2 import Route
from tests.refit import hooks
from tests.simulation.engines import Violation
from tests.simulation.pod import Pod
from tests.simulation.ranks import EngineRank, TrainerRank

SIDE = 24
NAMES = ["by_rows", "by_columns"]
CATALOG = Catalog(dict.fromkeys(NAMES, TensorSpec("int32", (SIDE, SIDE))))


@lru_cache(64)
def published(run, version):
    """All elements change with every fourth version, and a few in the upper rows with the rest."""
    draw = np.random.default_rng([zlib.crc32(run.encode()), version // 4 + 1])
    full = draw.integers(1 << 30, size=(len(NAMES), SIDE, SIDE), dtype=np.int32)
    full[:, : SIDE * 2 // 3 : 2, version % SIDE] = version
    return dict(zip(NAMES, full, strict=True))


def tiles_in(arena, tiling):
    for (name, box), at in zip(tiling.boxes.boxes(CATALOG), tiling.offsets.tolist(), strict=True):
        place = tuple(slice(low, low + size) for low, size in zip(*box, strict=True))
        yield name, place, np.ndarray(box.shape, np.int32, arena.array(), at)


def patches_between(older, newer, places, limits):
    """Return the offsets, sizes and arena of the patches to `newer`. `older` is overwritten."""
    out, bases, zeros = HostArena(int(limits.sum())), older.addresses(places.offsets), 0 * limits
    tiles = kernels.Tiles.dense(newer.addresses(places.offsets), places.sizes, places.item_sizes)
    nothing = kernels.Patches(zeros, zeros)
    made = kernels.publish(tiles, zeros != 0, zeros, bases, bases, nothing, limits, out.address)
    return made.patch_offsets, made.patch_sizes, out


def arena_with(tiling, run, version):
    arena = HostArena(tiling.nbytes)
    for name, place, tile in tiles_in(arena, tiling):
        tile[...] = published(run, version)[name][place]
    return arena


def part(dim, number, count):
    offset, shape = [0, 0], [SIDE, SIDE]
    offset[dim], shape[dim] = SIDE * number // count, SIDE // count
    return Box(tuple(offset), tuple(shape))


def answer(ask, *question):
    try:
        return ask(*question)
    except TransferFailed as error:
        return error


class Network:
    """Stands in for one pod's Mover, for its links, and for its calls of the rendezvous."""

    name, rdma, settled, encrypt = "memory", False, True, True
    allocate = allocate_for_patches = HostArena
    serve = disconnect = drop_departed_peers = offloaded = lambda *_: None

    def __init__(self, pod):
        self._pod, self._world = pod, pod.world
        self.cache, self.tiles = pod.cache, TileServer()
        self.expose = self.tiles.put
        # The arenas that mislabelling holders have offered for the job at hand.
        self.older = []

    def find_holders(self, commit):
        return self._directory().find_holders(commit)

    def fetch(self, names):
        return [each.sealed for each in map(self._directory().cache.get, names) if each]

    def documents(self, questions, wait):
        return [answer(self._documents, *question) for question in questions]

    def query(self, questions, wait):
        return [answer(self._offer, *question) for question in questions]

    def _documents(self, holding, names):
        return [each.sealed for each in map(self._reach(holding).cache.get, names) if each]

    def _offer(self, holding, query):
        holder = self._reach(holding)
        server = holder.network.tiles
        if self._world.mislabelling[holder.name] and (sets := hooks.served(server, query.tile_set)):
            # It has the bytes of the version before, and takes them for those that are asked for.
            tiling, server = sets[0].tiling, TileServer()
            self.older.append(arena_with(tiling, self._pod.pulling.run, query.version - 1))
            server.put(query.tile_set, [TileSet(tiling, self.older[-1])])
            return hooks.mislabelled_offer(server, query) or TileOffer()
        return server.offer(query) or TileOffer()

    def link(self, holding, transport):
        return self

    def read(self, remote, local, sizes):
        for span in zip(local.tolist(), remote.tolist(), sizes.tolist(), strict=True):
            ctypes.memmove(*span)
        return self

    def wait(self, timeout):
        return True

    def _directory(self):
        if not (self._world.server.alive and self._pod.session.whole()):
            raise Unreachable("The rendezvous is away.")
        return self._world.server.directory

    def _reach(self, holding):
        holder = self._world.living(holding.contact.agent)
        if holder is None or self._world.starved[self._pod.name]:
            raise TransferFailed("It does not answer.")
        return holder


class DataPod(Pod):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.network = Network(self)
        # By the staging's name: its plan, and while that is all there, also the digests' id.
        self._plans, self._staged = {}, {}
        metrics = SimpleNamespace(count_pull=self.world.count_pull)
        self._resources = jobs.Resources(self.network, self.network, metrics, None)

    def run(self, job, end):
        def now():
            outcome = self._outcome(job, jobs.JobControl()) if self.alive else None
            if isinstance(job, jobs.MakePlan | jobs.LetGo):
                self._staged.pop(job.owner, None)
                self._plans[job.owner] = getattr(outcome, "id", None)
            end(outcome)

        self.later(now)

    def pull(self, job):
        """It cannot wait for a parent within an instant, so it follows only one that is ahead."""
        parent = job.route.parent
        holder = self.world.living(parent.contact.agent)
        ahead = holder and holder.staged(parent.tile_set) == (job.route.plan, job.commit.digests)
        ahead = ahead and self._plans[job.owner] == job.route.plan
        self._staged.pop(job.owner, None)
        pulled = self._outcome(job, jobs.JobControl(route=None if ahead else Route()))
        if not pulled.failure:
            self._staged[job.owner] = self._plans[job.owner], job.commit.digests
        return pulled

    def staged(self, name):
        return self._staged.get(name)

    def _outcome(self, job, control):
        """An error that is not kuberefit's own is a fault of the product, and ends the run."""
        self.pulling, self.network.older = getattr(job, "commit", None), []
        try:
            return job.run(self._resources, control)
        except RefitError as error:
            return to_failure(error)


class DataTrainerRank(TrainerRank):
    def __init__(self, *arguments, **identity):
        self._layout, self._steps, self._offers, self._last = None, [], {}, None
        super().__init__(*arguments, **identity)

    def cut_anew(self, seed):
        """Ranks that are given the same seed share the rows out, or each hold a copy of them."""
        draw, size, rank = random.Random(seed), self.identity.world_size, self.identity.rank
        shards = [(name, part(0, draw.sample(range(size), size)[rank], size)) for name in NAMES]
        self.has_copies = size > 1 and draw.random() < 0.5
        if self.has_copies:
            shards = [(name, Box.whole((SIDE, SIDE))) for name in NAMES]
            draw.seed(seed + rank * draw.randrange(2))  # Copies need not be cut alike.
        edges = {
            (n, dim): draw.sample(range(1, SIDE), draw.randrange(3))
            for n in NAMES
            for dim in (0, 1)
        }
        layout = cut(CATALOG, BoxTable.of(CATALOG, shards), Edges(edges))
        self._layout, self._steps = DocumentCache().seal_layout(layout), []
        numbers = tile_numbers(rank, np.arange(len(layout.tiles)))
        self._tiling = Tiling.packed(CATALOG, layout.tiles, numbers)

    def publish(self, version, astray=False):
        tiling, run = self._tiling, self.identity.run
        arena = arena_with(tiling, run, version + astray)
        if self._last is not None:
            older, places = arena_with(tiling, run, self._last), tiling.places
            made = patches_between(older, arena, places, tiling.sizes // 2)
            self._steps = [*self._steps[-3:], Step(self._last, version, *made)]
        digests = DocumentCache().seal_digests(arena.digest(tiling.places))
        offer = offer_of(version, self._layout, digests, [])
        offer.arena, offer.offsets = arena.id, encode_ints(tiling.offsets)
        offer.changes.extend(map(encode_step, self._steps))
        self._offers[version] = offer, [arena, *(step.arena for step in self._steps)]
        self._last = version
        super().publish(version)
        self._offers = {each: self._offers[each] for each in self.slots.values()}

    def offer(self, slot):
        offer, arenas = self._offers[self.slots[slot]]
        offer.slot = slot
        self.send(arenas, offer=offer)


class DataEngineRank(EngineRank):
    # Which part of each tensor it takes, and of how many.
    share = 0, 1

    def boxes(self):
        needs = [(name, part(dim, *self.share)) for dim, name in enumerate(NAMES)]
        return encode_boxes(BoxTable.of(CATALOG, needs))

    def move_needs(self, share):
        """As a real rank does when it notices that its model has changed."""
        self.share, self.weights = share, None
        self.agreement.lose_weights()
        self.agreement.handed = Commit()
        self._send_needs()
        self._report()

    def receive(self, handover, arenas):
        if handover.HasField("tiles"):
            self._tiling = decode_tiling(handover.tiles, CATALOG)
        self._arena, self._stamp = arenas[0], handover.stamp

    def is_staged(self):
        return super().is_staged() and self._arena.stamp == self._stamp

    def write(self):
        """It checks no digest, so whatever the agent has let into staging shows."""
        super().write()
        commit = self.state.taken.commit
        full, model = (
            published(commit.run, commit.version),
            {n: np.full((SIDE, SIDE), -1) for n in NAMES},
        )
        for name, place, tile in tiles_in(self._arena, self._tiling):
            model[name][place] = tile
        for dim, name in enumerate(NAMES):
            own = part(dim, *self.share).within(Box.whole((SIDE, SIDE)))
            if self.weights and not np.array_equal(model[name][own], full[name][own]):
                raise Violation(f"wrong bytes in {name} of version {commit.version}")
