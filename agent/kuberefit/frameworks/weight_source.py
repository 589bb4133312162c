"""Reads a WeightSource of vLLM's trainer interface, keeping no more than this rank's share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ModuleSource

from kuberefit.frameworks.gathered import part_of
from kuberefit.frameworks.sync import together
from kuberefit.trainer.sources.shard import Shard
from kuberefit.trainer.sources.source import Weights

Pairs = Iterator[tuple[str, Any]]


def weights_of(source: Any, rank: int) -> Weights:
    """All ranks call it together."""
    # A subclass may rename or cast what the module holds.
    if type(source) is ModuleSource:
        module: torch.nn.Module = source._module
        return module
    if hasattr(source, "implements_iter_local") and source.implements_iter_local():
        return partial(_local, source, rank)
    if hasattr(source, "iter_full"):
        owners = {meta.name: meta.owners for meta in _metadata(source)}
        everyone = range(len(together(lambda: None)))
        return lambda: _split(source.iter_full(), rank, lambda name: owners[name] or everyone)
    held = together(lambda: _held_names(source))

    def holders(name: str) -> list[int]:
        return [other for other, names in enumerate(held) if names is None or name in names]

    return lambda: _split(source, rank, holders)


def _metadata(source: Any) -> Sequence[Any]:
    """A method before vLLM 0.35."""
    metadata: Sequence[Any] = source.metadata() if callable(source.metadata) else source.metadata
    return metadata


def _held_names(source: Any) -> set[str] | None:
    names = source.held_names() if hasattr(source, "held_names") else None
    return None if names is None else set(names)


def _local(source: Any, rank: int) -> Pairs:
    declared = {meta.name: meta for meta in _metadata(source)}
    for name, tensor in source.iter_local():
        meta = declared[name]
        offset, size = [0] * len(meta.shape), list(meta.shape)
        if meta.placements:
            place = torch.unravel_index(torch.tensor(meta.owners.index(rank)), meta.mesh_shape)
            for placement, index, count in zip(
                meta.placements, place, meta.mesh_shape, strict=True
            ):
                if (dim := getattr(placement, "dim", None)) is not None:
                    start, size[dim] = _chunk(size[dim], int(index), count)
                    offset[dim] += start
        yield name, Shard(tensor, offset, meta.shape)


def _split(
    pairs: Iterable[tuple[str, Any]], rank: int, holders: Callable[[str], Sequence[int]]
) -> Pairs:
    """Each of the ranks that are given a gathered tensor keeps a part of it."""
    for name, tensor in pairs:
        if tensor is not None:
            ranks = holders(name)
            yield name, part_of(tensor, ranks.index(rank), len(ranks))


def _chunk(length: int, index: int, count: int) -> tuple[int, int]:
    """The start and length of one piece, as `torch.chunk` cuts. The last ones may be empty."""
    step = -(-length // count)
    start = min(index * step, length)
    return start, min(step, length - start)
