"""A map and a copy's view give tables that put each nibble where the map's own axes do."""

import functools

import numpy as np
import pytest
import torch

from kuberefit.errors import InstallFailed
from kuberefit.inference.layouts import scatter
from kuberefit.inference.layouts.composition import compose
from kuberefit.inference.layouts.maps import LayoutMap, Mapped
from kuberefit.inference.mapped_pass import MappedPass, for_kernels
from kuberefit.kernels import WHOLE, Installed, Patches, reference
from kuberefit.tiles.arena import Places
from tests.kernels.cases import ints
from tests.support.maps import noise, random_map, rearranged

DTYPES = [torch.uint8, torch.int16, torch.int32]


def random_view(random, shape):
    """Returns what a loader might do to reach a part of a parameter."""
    regroupings = [shape, (-1, shape[-1]), (shape[0], -1), (*shape[:-1], 2, -1), (-1,)]
    shape = torch.empty(shape, device="meta").view(regroupings[random.integers(5)]).shape
    cuts = ()
    for size in shape:
        start, stop = sorted(random.choice(size + 1, 2, replace=False).tolist())
        cut = slice(start, stop, random.choice([1, 1, 2]))
        cuts += (cut if random.random() < 0.5 else slice(None),)
    order = random.permutation(len(shape)).tolist() if random.random() < 0.3 else range(len(shape))
    return lambda tensor: tensor.view(shape)[cuts].permute(*order)


def random_copy(seed):
    """Returns a destination, a source, the live bytes afterwards, and each nibble's place."""
    random = np.random.default_rng(seed)
    shape = (*random.choice([1, 2, 3, 6], 2).tolist(), int(random.choice([4, 8, 24])))
    dtype, piece = DTYPES[random.integers(3)], int(random.choice([1, 1, 2, 4, 8]))
    layout, nbytes = random_map(random, shape, dtype.itemsize, piece, True, random.random() < 0.3)
    parameter, part = noise(random, shape, dtype), random_view(random, shape)
    to = Mapped(part(parameter.to("meta")), layout, rearranged(parameter, layout, nbytes), "module")
    source = noise(random, to.view.shape, dtype)
    part(parameter).copy_(source)
    elements = part(torch.arange(parameter.numel())).flatten().numpy()
    places = functools.reduce(np.add.outer, layout.axes).reshape(parameter.numel(), -1)
    return to, source, rearranged(parameter, layout, nbytes), places[elements].ravel()


def test_torch_writes_and_compares_any_view_through_any_map():
    for seed in range(200):
        to, source, expected, _ = random_copy(seed)
        assert scatter.matches(to, source) == torch.equal(to.live, expected), seed
        scatter.copy_all([(to, source)])
        assert torch.equal(to.live, expected) and scatter.matches(to, source), seed


def test_tiles_land_right_and_only_those_with_whole_bytes_write_without_atomics():
    alone = 0
    for seed in range(400):
        to, source, expected, places = random_copy(seed)
        cuts = np.random.default_rng(seed).integers(source.numel(), size=seed % 3)
        edges = np.unique([0, source.numel(), *cuts]) * source.itemsize
        skips, sizes = edges[:-1], np.diff(edges)
        tiles = Places(skips, sizes, 0 * sizes + source.itemsize)
        found = for_kernels(to, source, source.itemsize)
        walk = MappedPass([to], [found], 0 * skips, skips, tiles, {})
        staged = source.data_ptr() + skips
        digests = reference.digest(walk.tiles.dense(staged), 1)

        no_patches = Patches(0 * sizes, 0 * sizes + WHOLE)
        outcomes = walk.install(np.arange(len(sizes)), no_patches, staged, digests, 1)

        assert (outcomes == Installed.COPIED).all() and torch.equal(to.live, expected), seed
        for own, shares in zip(
            np.split(places, 2 * skips[1:]), walk.tiles.shares_bytes, strict=True
        ):
            assert shares or 2 * len(np.unique(own // 2)) == len(own), seed
            alone += not shares and found.tables.shift == 0
    assert alone > 10


def transposing(rows, columns, nbytes):
    layout = LayoutMap((2 * np.arange(rows), 2 * rows * np.arange(columns), ints(0, 1)))
    view = torch.empty(rows, columns, dtype=torch.uint8, device="meta")
    return Mapped(view, layout, torch.empty(nbytes, dtype=torch.uint8), "layers.3")


def test_the_shards_of_a_matrix_share_their_tables():
    to, source = transposing(64, 96, 64 * 96), torch.empty(8, 96)
    found = [compose(to._replace(view=rows), source).tables for rows in to.view.split(8)]
    assert len({(id(tables.rows), id(tables.columns)) for tables in found}) == 1


def test_a_map_that_leads_outside_its_tensor_is_refused():
    with pytest.raises(InstallFailed, match=r"layers\.3 leads outside"):
        compose(transposing(64, 96, 64 * 96 - 1), torch.empty(64, 96))
