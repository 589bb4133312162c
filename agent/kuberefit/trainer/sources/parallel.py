"""Recognises plain parameters that hold only a part, by the marks that their frameworks leave.

A part with no mark is caught later: the ranks then publish different values for the same elements.
"""

import sys
from typing import Any

import numpy as np
from torch import Tensor

from kuberefit.errors import UnsupportedReshard
from kuberefit.tiles.views import dense_strides
from kuberefit.trainer.sources.shard import Shard

# DeepSpeed splits these in another way than their metadata says.
_TRANSPOSING_LAYERS = {"conv_LinearLayer", "Conv_LinearALlreduce"}


def as_parts(name: str, parameter: Tensor) -> Tensor | list[Shard]:
    """Return the parameter if it is whole, and else its parts. Raise if they cannot be placed."""
    marks = vars(parameter)
    if marks.get("ds_is_replaced_module") and "gather_params" in marks:
        return _of_autotp(name, parameter, marks["gather_params"].__self__)
    if marks.get("allreduce") is False and marks.get("group_name", "ep_size_1") != "ep_size_1":
        raise UnsupportedReshard(
            f"{name} is this rank's own expert under DeepSpeed's expert parallelism, and other "
            "ranks have others under that name. Pass a function that returns the experts under "
            "their global numbers, or as Shards."
        )
    if _is_split_by_megatron(marks):
        raise UnsupportedReshard(
            f"{name} is only this rank's part under Megatron's tensor or expert parallelism. Pass "
            "Publisher the Megatron model itself, or give the part as a Shard."
        )
    return parameter


def _is_split_by_megatron(marks: dict[str, Any]) -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    if "partition_stride" not in marks or state is None or not state.is_initialized():
        return False
    if marks.get("allreduce") is False and state.get_expert_model_parallel_world_size() > 1:
        return True
    return bool(marks.get("tensor_model_parallel")) and (
        state.get_tensor_model_parallel_world_size() > 1
    )


def _of_autotp(name: str, parameter: Tensor, layer: Any) -> Tensor | list[Shard]:
    """Place a part by the map that DeepSpeed keeps for its universal checkpoints."""
    meta = getattr(parameter, "ds_autotp_universal_checkpoint_meta", {})
    gathered = tuple(parameter.shape) == meta.get("logical_shape")
    if layer.tp_world_size == 1 or gathered:
        return parameter
    places = meta.get("conversion", {}).get("affine_map")
    if places and type(layer).__name__ not in _TRANSPOSING_LAYERS:
        shape, own = tuple(places["logical_shape"]), places["ranks"][layer.tp_index]
        shards = [_shard(parameter, piece, shape) for piece in own["pieces"] if all(piece["shape"])]
        if list(parameter.shape) == own["shard_shape"] and None not in shards:
            nothing = Shard(parameter.new_empty(0), (0,) * len(shape), shape)
            return [shard for shard in shards if shard] or [nothing]
    raise UnsupportedReshard(
        f"{name} is only this rank's part under DeepSpeed's tensor parallelism, which does not say "
        "where it lies, or has partitioned it again for ZeRO-3. Pass a function that returns the "
        "gathered tensors, or the parts as Shards."
    )


def _shard(parameter: Tensor, piece: dict[str, Any], shape: tuple[int, ...]) -> Shard | None:
    """Return one piece of the map, unless it is scaled or is no box of both tensors."""
    (source, source_strides), (start, strides) = piece["source"], piece["dest"]
    local = tuple(parameter.shape)
    boxes = (tuple(source_strides), tuple(strides)) == (dense_strides(shape), dense_strides(local))
    if not boxes or "scale" in piece or not parameter.numel():
        return None
    corner = zip(np.unravel_index(start, local), piece["shape"], strict=True)
    part = parameter.detach()[tuple(slice(low, low + size) for low, size in corner)]
    offset = [int(low) for low in np.unravel_index(source, shape)]
    return Shard(part, offset, shape) if list(part.shape) == piece["shape"] else None
