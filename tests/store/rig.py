"""Versions for a store's disk with no job around it, and a store inside a job."""

import os
import time
from contextlib import ExitStack

import numpy as np

from kuberefit.agent.machines.pod import AgentSettings
from kuberefit.net.address import Address
from kuberefit.net.documents import DocumentCache
from kuberefit.net.sources import Manifest
from kuberefit.store.chains import TakenVersion
from kuberefit.store.files import Folder
from kuberefit.store.history import History
from kuberefit.store.record import Cut
from kuberefit.store.service import Store
from kuberefit.tiles.boxes import Box, BoxTable
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.host import HostArena
from kuberefit.tiles.layout import Edges, cut
from kuberefit.tiles.tiling import plan
from kuberefit.v1 import documents_pb2 as pb
from kuberefit.v1.fleet_pb2 import Commit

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
    """One weight set's history, which takes arrays as a trainer of `ranks` would send them."""

    def __init__(self, path):
        self.path, self.cache = path, DocumentCache()
        self.history = History(path, self.cache)

    def add(self, number, tensors=None, ranks=1, columns=()):
        tensors = arrays(number) if tensors is None else tensors
        catalog = Catalog({n: TensorSpec(a.dtype.name, a.shape) for n, a in tensors.items()})
        edges = Edges({(name, 1): columns for name in tensors})
        shards = [BoxTable.of(catalog, _rows(tensors, rank, ranks)) for rank in range(ranks)]
        layouts = [self.cache.seal_layout(cut(catalog, each, edges)) for each in shards]
        manifest = pb.Document(manifest=pb.Manifest(layouts=[each.id for each in layouts]))
        manifest = Manifest.of(self.cache.seal(manifest), layouts)
        tiling, name = plan(manifest.assembly, BoxTable.whole(catalog)), manifest.document.id
        known = self.history.cuts.get(name) or Cut(manifest, tiling)
        arena = HostArena(tiling.nbytes)
        for tensor, place, tile in _tiles(tiling, arena):
            tile[...] = tensors[tensor][place]
        digests = arena.digest(tiling.places)
        documents = known.seal_digests(digests, self.cache)
        commit = Commit(revision=number, run_id="a", version=number, manifest=name)
        commit.digests = documents[0].id
        self.history.add(TakenVersion(commit, known, arena, digests, documents))

    @property
    def revisions(self):
        return [record.commit.revision for record in self.history.sound]

    def read(self, revision):
        (record,) = (each for each in self.history.sound if each.commit.revision == revision)
        tiling = record.cut.tiling
        tensors = {n: np.zeros(s.shape, s.dtype) for n, s in tiling.catalog.tensors.items()}
        for name, place, tile in _tiles(tiling, self.history.load(record).arena):
            tensors[name][place] = tile
        return tensors

    def reopened(self):
        disk = Disk(self.path)
        disk.history.check()
        return disk

    def is_right(self):
        return all(same(self.read(each), arrays(each)) for each in self.revisions)

    @property
    def nbytes(self):
        return sum(path.stat().st_size for path in self.path.iterdir())

    def files(self, kind):
        return sorted(self.path.glob(f"*.{kind}"))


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

    def __init__(self, job, path, revisions=10):
        super().__init__()
        folder = self.enter_context(Folder.owned(path))
        self.store = Store(folder, revisions, AgentSettings(Address.parse(job.address), "store"))
        self.callback(self.store.close)
        job.callback(self.close)


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)
    # The kernel's own stamp may be as coarse as the time since the store wrote the file.
    os.utime(path, ns=(time.time_ns(),) * 2)
