"""The boxes that a DTensor's placements give a rank.

torch reports one offset for each rank, which is wrong wherever a strided placement leaves a rank
with several runs of a dimension. So the placements are applied here, to runs of indices.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.geometry.view import dense_strides
from kuberefit.trainers.layout import Part


class Split(NamedTuple):
    """Cut `dim` into `groups`, cut each into `ways` chunks, and take chunk `keep` of each."""

    dim: int
    ways: int
    keep: int
    groups: int = 1


def splits_of(name: str, spec: Any) -> list[Split] | None:
    """A DTensor's splits in the order they were made, or None on a rank outside its mesh."""
    coordinate = spec.device_mesh.get_coordinate()
    if coordinate is None:
        return None
    splits: list[Split] = []
    for axis, placement in reversed(list(enumerate(spec.placements))):
        if placement.is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise UnsupportedReshard(
                f"{name} has the placement {placement!r}, so no rank holds its values. "
                "Call redistribute() to make it Shard or Replicate before you publish."
            )
        dim, groups = placement.dim % spec.ndim, int(getattr(placement, "split_factor", 1))
        split = Split(dim, spec.device_mesh.size(axis), coordinate[axis], groups)
        if groups > 1 and groups == math.prod(s.ways for s in splits if s.dim == dim):
            # This is how FSDP says that it chunked what the later axes had left.
            splits.append(split._replace(groups=1))
        else:
            splits.insert(0, split)
    return splits


def parts(
    shape: Sequence[int],
    splits: Sequence[Split],
    local: int,
    strides: tuple[int, ...] | None = None,
) -> tuple[tuple[int, ...], tuple[Part, ...]]:
    """The shape of the local tensor that the splits leave, and where in it each box lies."""
    runs = [[range(size)] if size else [] for size in shape]
    for dim, ways, keep, groups in splits:
        whole = range(sum(map(len, runs[dim])))
        kept = (_chunk(_chunk(whole, groups, group), ways, keep) for group in range(groups))
        runs[dim] = [run for span in kept for run in _pick(runs[dim], span)]
    size = tuple(sum(map(len, axis)) for axis in runs)
    strides = strides or dense_strides(size)
    found = []
    for choice in itertools.product(*map(_placed, runs)):
        box = Box(tuple(run.start for _, run in choice), tuple(len(run) for _, run in choice))
        start = sum(at * stride for (at, _), stride in zip(choice, strides, strict=False))
        found.append(Part(box, local, start, strides))
    return size, tuple(found)


def _chunk(span: range, count: int, index: int) -> range:
    size = -(-len(span) // count)
    return span[index * size : (index + 1) * size]


def _placed(runs: Sequence[range]) -> Iterator[tuple[int, range]]:
    return zip(itertools.accumulate(map(len, runs), initial=0), runs, strict=False)


def _pick(runs: Sequence[range], span: range) -> Iterator[range]:
    """The indices at positions `span` of the runs laid end to end."""
    for at, run in _placed(runs):
        if picked := run[max(span.start - at, 0) : max(span.stop - at, 0)]:
            yield picked
