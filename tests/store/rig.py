"""Versions for a store's disk with no job around it, and a store inside a job."""

import math
import os
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import numpy as np

from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.kernels import WHOLE
from kuberefit.net.address import Address
from kuberefit.net.sources import Manifest
from kuberefit.store.copies import Copy, Update
from kuberefit.store.files import Folder
from kuberefit.store.follower import FollowingStore
from kuberefit.store.frames import Changes
from kuberefit.store.head import HEAD, MAX_HEAD_BYTES, Writer, head_or_listing
from kuberefit.store.history import History
from kuberefit.store.keeper import Keeper
from kuberefit.store.objects import BadStore, Damaged, Objects
from kuberefit.store.readers import Readers
from kuberefit.store.reading import fill
from kuberefit.store.record import folder_of
from kuberefit.store.service import WritingStore
from kuberefit.store.storage import Storage
from kuberefit.store.writing import Upload
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges, cut
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit, Policy

SPECS = {
    "../embed": ("float32", (40, 64)),
    "experts": ("int16", (4, 16, 33)),
    "nothing": ("float32", (0, 3)),
    "odd": ("uint8", (7,)),
    "scale": ("float64", ()),
}


def arrays(version):
    """Each version changes one element in 200 of the last, with no random numbers."""
    tensors = {}
    for name, (dtype, shape) in SPECS.items():
        flat = (np.arange(int(np.prod(shape))) % 251).astype(dtype)
        for step in range(2, version + 1):
            flat[step * 37 % 200 :: 200] += 1
        tensors[name] = flat.reshape(shape)
    return tensors


def same(found, expected):
    def plain(tensors):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}

    return plain(found) == plain(expected)


class Disk:
    """One weight set of a store with no job around it. It takes arrays as `ranks` would send them.

    It only reads until it is given a version.
    """

    def __init__(self, where, name="", count=1000):
        self.objects = where if isinstance(where, Objects) else Folder(where)
        self.root, self.name, self.revisions_to_keep = Path(self.objects.url), name, count
        self.path, self.storage = self.root / folder_of(name), Storage(self.objects)
        self.history, self.keeper = History(self.storage, folder_of(name)), None
        self.policy, self.writer = Policy(), Writer(self.storage)
        if self.storage.read_marker():
            head = head_or_listing(self.storage, self.objects.read_tagged(HEAD, MAX_HEAD_BYTES))
            self.history.open(head.sets[self.history.folder])

    def open_keeper(self):
        if not self.keeper:
            self.objects.is_local and self.root.mkdir(exist_ok=True)
            self.writer.claim()
            membership = Mock(policy=self.policy, settling=False)
            mover = Mock(expose=lambda *_: None)
            rest = Mock(writer=self.writer, readers=Readers(self.objects), membership=membership)
            rest.revisions, rest.mover, rest.membership.tell = (
                self.revisions_to_keep,
                mover,
                _ignore,
            )
            self.keeper = Keeper(self.name, self.history, rest)
        return self.keeper

    def add(self, number, tensors=None, ranks=1, columns=(), maintain=True):
        """Store a version, and do all that then falls due."""
        keeper, cache = self.open_keeper(), self.storage.cache
        tensors = arrays(number) if tensors is None else tensors
        catalog = Catalog({n: TensorSpec(a.dtype.name, a.shape) for n, a in tensors.items()})
        edges = Edges({(name, 1): columns for name in tensors})
        shards = [BoxTable.of(catalog, _rows(tensors, rank, ranks)) for rank in range(ranks)]
        layouts = [cache.seal_layout(cut(catalog, each, edges)) for each in shards]
        manifest = pb.Document(manifest=pb.Manifest(layouts=[each.id for each in layouts]))
        manifest = Manifest.of(cache.seal(manifest), layouts)
        commit = Commit(revision=number, run_id="a", version=number, weight_set=self.name)
        commit.manifest = manifest.document.id
        known = keeper._cut_of(commit, Mock(manifest=lambda: manifest))
        tiling = known.tiling
        arena = HostArena(tiling.nbytes)
        for tensor, place, tile in _tiles(tiling, arena):
            tile[...] = tensors[tensor][place]
        digests = arena.digest(tiling.places)
        documents = known.seal_digests(digests, cache)
        commit.digests = documents[0].id

        def pull(commit):
            keeper.copy = keeper.copy.recut(known) if keeper.copy else Copy(self.storage, known)
            update = Update(keeper.copy, digests)
            update.arenas.append(arena)
            update._used, rows = arena.nbytes, np.flatnonzero(~update.done)
            update.take(rows, Changes(arena.addresses(tiling.offsets[rows]), 0 * rows + WHOLE))
            own = self.history.next_number(self.writer.head.epoch)
            return Upload(self.history, update, commit, documents, own)

        keeper._pull = pull
        if failure := keeper.take(commit):
            raise BadStore(failure.message)
        while maintain and keeper._maintenance_due != math.inf:
            before = set(self.history.stamps)
            keeper._maintain()
            maintain = before != set(self.history.stamps)

    @property
    def revisions(self):
        return [record.commit.revision for record in self.history.sound]

    def record(self, revision):
        (record,) = (each for each in self.history.sound if each.commit.revision == revision)
        return record

    def read(self, revision, copy=None):
        """By way of that copy, which then has the revision."""
        record = self.record(revision)
        copy = self.last_read = copy.recut(record.cut) if copy else Copy(self.storage, record.cut)
        fill(update := Update(copy, record.read_digests()), self.history, record)
        copy.advance(update, record)
        copy.tiles.catch_up()
        tiling = record.cut.tiling
        tensors = {n: np.zeros(s.shape, s.dtype) for n, s in tiling.catalog.tensors.items()}
        for name, place, tile in _tiles(tiling, copy.arena):
            tensors[name][place] = tile
        return tensors

    def reopened(self):
        """As a new process finds it that reads every revision."""
        disk = Disk(self.objects, self.name, self.revisions_to_keep)
        unread = disk.revisions
        while unread := [each for each in unread if each in disk.revisions]:
            try:
                disk.read(unread[0])
                unread.pop(0)
            except Damaged as error:
                assert disk.history.condemn(error), error
        return disk

    def is_right(self):
        return all(same(self.read(each), arrays(each)) for each in self.revisions)

    @property
    def nbytes(self):
        return sum(path.stat().st_size for path in [*self.files("whole"), *self.files("changes")])

    def files(self, kind):
        return sorted(self.path.glob(f"*.{kind}"))


def _ignore(*_):
    pass


def file_in(store, pattern):
    """The first of the default set's files that is like 3.changes or 1.0.whole, or *.tiling."""
    return min(Path(store, "sets/default").glob(pattern if "*" in pattern else f"*0{pattern}"))


def _rows(tensors, rank, ranks):
    for name, array in tensors.items():
        if not array.ndim:
            yield name, Box((), ())
        elif (start := len(array) * rank // ranks) < (stop := len(array) * (rank + 1) // ranks):
            yield name, Box((start,) + (0,) * (array.ndim - 1), (stop - start, *array.shape[1:]))


def _tiles(tiling, arena):
    for (name, box), at in zip(tiling.boxes.boxes(tiling.catalog), tiling.offsets, strict=True):
        place = tuple(slice(low, low + size) for low, size in zip(*box, strict=True))
        dtype = tiling.catalog.tensors[name].dtype
        yield name, place, np.ndarray(box.shape, dtype, arena.array(), int(at))


class RunningStore(ExitStack):
    """What `kuberefit store` runs, in this process. It ends with the job at the latest."""

    def __init__(self, job, where, revisions=10, follow=False):
        super().__init__()
        objects = where if isinstance(where, Objects) else Folder(where)
        settings = AgentSettings(Address.parse(job.address), "store")
        if follow:
            self.store = FollowingStore(objects, settings)
        else:
            if objects.is_local:
                objects.lock()
                self.callback(objects.unlock)
            self.store = WritingStore(objects, revisions, settings)
        self.store.start()
        self.callback(self.store.close)
        job.callback(self.close)


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)
    # The kernel's own stamp may be as coarse as the time since the store wrote the file.
    os.utime(path, ns=(time.time_ns(),) * 2)
