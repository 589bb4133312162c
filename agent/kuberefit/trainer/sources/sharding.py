"""Finds the boxes that a rank holds of a DTensor, or of the flat tensors of ZeRO-3 and FSDP1.

torch reports one offset for each rank, which is wrong wherever a strided placement leaves a rank
with several runs of a dimension. So the placements are applied here, to runs of indices.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.views import dense_strides
from kuberefit.trainer.sources import layout
from kuberefit.trainer.sources.layout import Part


class Split(NamedTuple):
    """Cut `dim` into `groups`, cut each into `ways` chunks, and take chunk `keep` of each."""

    dim: int
    ways: int
    keep: int
    groups: int = 1


def splits_of(name: str, spec: Any) -> list[Split] | None:
    """Return a DTensor's splits in the order they were made, or None on a rank outside its mesh."""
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


def dtensor_parts(
    shape: Sequence[int],
    splits: Sequence[Split],
    local: int,
    strides: tuple[int, ...] | None = None,
) -> tuple[tuple[int, ...], tuple[Part, ...]]:
    """Return the shape of the local tensor that the splits leave, and where in it each box lies."""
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
    """Yield the indices at positions `span` of the runs laid end to end."""
    for at, run in _placed(runs):
        if picked := run[max(span.start - at, 0) : max(span.stop - at, 0)]:
            yield picked


class FlatShard(NamedTuple):
    """`tensor` is the run that begins at element `first` of a flattened tensor of `shape`."""

    tensor: Tensor
    first: int
    shape: tuple[int, ...]
    # The ranks that hold each element once between them.
    group: Any

    def gathered(self) -> Tensor:
        """Gather the full tensor. Every rank of the group must call this."""
        device = dist.distributed_c10d._get_object_coll_device(self.group)
        full = torch.zeros(math.prod(self.shape), dtype=self.tensor.dtype, device=device)
        full[self.first : self.first + len(self.tensor)] = self.tensor
        # As bytes, a sum with the other ranks' zeros changes no bit.
        dist.all_reduce(full.view(torch.uint8), group=self.group)
        return full.view(self.shape).to(self.tensor.device)


def flat_parts(first: int, shape: tuple[int, ...], local: Tensor, number: int) -> tuple[Part, ...]:
    """Cut a flat run into boxes. `number` is that of the local tensor."""
    run = [Part(Box((first,), (len(local),)), number, 0, local.stride())] if len(local) else []
    return tuple(layout.reshape(run, (math.prod(shape),), shape))


def of_zero3(name: str, parameter: Any) -> Tensor | FlatShard:
    """Return what this rank has of a parameter that DeepSpeed has partitioned."""
    if getattr(getattr(parameter, "ds_status", None), "name", "") == "AVAILABLE":
        # It is gathered, and the user may have changed it there.
        whole: Tensor = parameter.data
        return whole
    partition, shape = parameter.ds_tensor, tuple(parameter.ds_shape)
    size = getattr(partition, "ds_numel", None)
    if size != partition.numel() or hasattr(partition, "ds_quant_scale"):
        raise UnsupportedReshard(
            f"{name} is partitioned by ZeRO-3, and this rank's part is not in memory as plain "
            "values: it may be on NVMe, or quantised. Publish within "
            "deepspeed.zero.GatheredParameters."
        )
    # MiCS partitions within a smaller group than the data-parallel one.
    group = getattr(getattr(parameter, "comm", None), "param_shard_group", None)
    group = group or parameter.ds_process_group
    first = dist.get_rank(group) * size
    return FlatShard(partition.detach()[: max(math.prod(shape) - first, 0)], first, shape, group)


def of_fsdp1(path: str, unit: Any) -> Iterator[tuple[nn.Module, str, Tensor | FlatShard]]:
    """Yield the owner, name and run of each parameter that one FSDP1 module has flattened."""
    if (handle := unit._handle) is None:
        return
    flat = handle.flat_param
    if unit.training_state.name == "SUMMON_FULL_PARAMS":
        raise UnsupportedReshard(
            f"The parameters of {path or 'the model'} are summoned, so their shards may be out of "
            "date. Publish outside summon_full_params()."
        )
    # Between a forward and a backward pass, `flat` itself can be unsharded and in lower precision.
    local = getattr(flat, "_local_shard", flat).detach()
    runs: dict[tuple[nn.Module, str], Tensor | FlatShard] = {}
    for number, (attribute, owner, _) in enumerate(flat._param_infos):
        if flat._param_extensions[number] is not None or not flat._contiguities[number]:
            raise UnsupportedReshard(
                f"{path}.{flat._fqns[number]}".lstrip(".")
                + " was a DTensor or not contiguous when FSDP1 flattened it. Use fully_shard, or "
                "pass Publisher a function that returns a sharded state dict."
            )
        here, shape = flat._shard_param_infos[number], tuple(flat._shapes[number])
        run = local.narrow(0, here.offset_in_shard or 0, here.numel_in_shard or 0)
        shard = FlatShard(run, here.intra_param_start_idx or 0, shape, handle.process_group)
        runs[owner, attribute] = shard if handle.uses_sharded_strategy else run.view(shape)
        yield owner, attribute, runs[owner, attribute]
    for tie in flat._shared_param_infos:
        yield tie.module, tie.param_name, runs[tie.prim_module, tie.prim_param_name]
