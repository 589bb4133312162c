"""Full tensors to start from, and the way back to them from what ranks hold."""

import itertools
import math

import torch
from hypothesis import strategies as st

from kuberefit import Shard
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog


def numbered(*shape, first=1):
    return torch.arange(first, first + math.prod(shape), dtype=torch.float32).reshape(shape)


def rows(tensor, rank, ranks, dim=0):
    """The Shard that FSDP would give this rank."""
    size = -(-tensor.shape[dim] // ranks)
    low = min(rank * size, tensor.shape[dim])
    offset = [low if axis == dim else 0 for axis in range(tensor.ndim)]
    local = tensor.narrow(dim, low, min(size, tensor.shape[dim] - low))
    return Shard(local.clone(), offset, tensor.shape)


def put_together(helds):
    """The full tensors. Fails on a gap, and on copies that disagree."""
    catalog = Catalog.merge(held.catalog for held in helds)
    full, written = {}, {}
    for name, spec in catalog.tensors.items():
        full[name] = torch.zeros(spec.shape, dtype=getattr(torch, spec.dtype))
        written[name] = torch.zeros(spec.shape, dtype=torch.bool)
    for name, box, tensor, *_ in (piece for held in helds for piece in held.pieces):
        assert tensor.shape == box.shape and box.volume
        at = box.within(Box.whole(full[name].shape))
        tensor, before = tensor.to(full[name].dtype), written[name][at]
        assert torch.equal(full[name][at][before], tensor[before]), name
        full[name][at], written[name][at] = tensor, True
    assert [name for name, mask in written.items() if not mask.all()] == []
    return full | {alias: full[name] for alias, name in catalog.aliases.items()}


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@st.composite
def shardings(draw, tensor, ranks):
    """For each rank a list of Shards: cells of a random grid, some of them strided in memory."""
    edges = [
        sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2))})
        for size in tensor.shape
    ]
    nothing = Shard(tensor.new_empty(0), [0] * tensor.ndim, tensor.shape)
    held = [[nothing] for _ in range(ranks)]
    for cell in itertools.product(*map(itertools.pairwise, edges)):
        local = tensor[tuple(slice(*span) for span in cell)]
        if draw(st.booleans()):
            order = draw(st.permutations(range(tensor.ndim)))
            local = torch.empty_permuted(local.shape, order, dtype=local.dtype).copy_(local)
        for rank in draw(st.sets(st.integers(0, ranks - 1), min_size=1, max_size=2)):
            held[rank].append(Shard(local, [low for low, _ in cell], tensor.shape))
    return held
