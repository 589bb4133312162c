"""One look at a rank's weights: its local tensors, and all else that their geometry depends on."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box, subtract
from kuberefit.trainers import dtensor, regroup
from kuberefit.trainers.layout import LocalParts, Part
from kuberefit.trainers.shard import Shard


class Reading:
    """Two readings with equal signatures have equal layouts, which cost far more to work out."""

    def __init__(self, weights: Iterable[tuple[str, Any]]) -> None:
        self.locals: dict[int, Tensor] = {}
        self.signature: list[Hashable] = []
        self._by_memory: dict[Hashable, int] = {}
        self._values: list[tuple[str, Any, list[int]]] = []
        for name, value in weights:
            self._add(name, value)

    def layouts(self) -> dict[str, LocalParts]:
        """Names that share memory come out with the same `Part.local`."""
        layouts: dict[str, LocalParts] = {}
        for name, value, slots in self._values:
            if isinstance(value, list):
                layout = self._of_shards(name, value, slots)
            else:
                layout = self._of_tensor(name, value, slots[0])
            if layouts.setdefault(name, layout) is not layout:
                raise UnsupportedReshard(
                    f"{name} is published twice. Give its parts as one list of Shards."
                )
        return layouts

    def _add(self, name: str, value: Any) -> None:
        where: Hashable
        if not isinstance(name, str):
            raise UnsupportedReshard(f"A tensor's name is a string, and {name!r} is not.")
        if not isinstance(value, Tensor):
            value = _shards(name, value)
            slots = [self._slot(name, shard.tensor) for shard in value]
            where = tuple((shard.offset, shard.shape) for shard in value)
        elif (local := getattr(value, "_local_tensor", None)) is not None:
            slots, where = [self._slot(name, local)], value._spec  # type: ignore[attr-defined]
        else:
            slots, where = [self._slot(name, value)], None
        self._values.append((name, value, slots))
        self.signature.append((name, where, *slots))

    def _slot(self, name: str, tensor: Tensor) -> int:
        address = _address(name, tensor)
        form = (tensor.dtype, tensor.shape, tensor.stride())
        memory = (address, tensor.device, form)
        slot = self._by_memory.setdefault(memory, len(self.locals))
        if slot == len(self.locals):
            self.locals[slot] = tensor.detach() if tensor.requires_grad else tensor
            self.signature.append(form)
        return slot

    def _of_shards(self, name: str, shards: list[Shard], slots: list[int]) -> LocalParts:
        first = shards[0]
        if len({(shard.shape, shard.tensor.dtype) for shard in shards}) > 1:
            raise UnsupportedReshard(
                f"The Shards of {name} differ in their dtype or in the full tensor's shape."
            )
        parts: list[Part] = []
        for shard, slot in zip(shards, slots, strict=True):
            local = shard.tensor
            if local.numel():
                part = Part(Box(tuple(shard.offset), tuple(local.shape)), slot, 0, local.stride())
                fresh = subtract([part.box], [earlier.box for earlier in parts])
                parts += (regroup.crop(part, box) for box in fresh)
        return LocalParts(first.tensor.dtype, tuple(first.shape), tuple(parts))

    def _of_tensor(self, name: str, tensor: Tensor, slot: int) -> LocalParts:
        local, shape = self.locals[slot], tuple(tensor.shape)
        splits = dtensor.splits_of(name, tensor) if hasattr(tensor, "placements") else []
        if splits is None:
            return LocalParts(tensor.dtype, shape, ())
        size, parts = dtensor.parts(shape, splits, slot, local.stride())
        if size != local.shape and (parts or local.numel()):
            raise UnsupportedReshard(
                f"{name} has a local tensor of {list(local.shape)}, but its placements give this "
                f"rank {list(size)} of {list(shape)}. Pass the true shape and stride to "
                "DTensor.from_local, or publish it as a Shard."
            )
        return LocalParts(tensor.dtype, shape, parts)


def _address(name: str, tensor: Tensor) -> int:
    """Refuses a tensor that has no values to read."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        raise UnsupportedReshard(
            f"{name} is not a dense tensor. Publish its to_dense(), or its parts as Shards."
        ) from None
    if address != tensor.storage_offset() * tensor.element_size() or not tensor.numel():
        return address
    if tensor.is_meta or type(tensor) in (Tensor, Parameter):
        raise UnsupportedReshard(
            f"{name} has no data: it is on the meta device, or its memory was freed. "
            "Load the weights before you publish."
        )
    # A subclass that wraps its data has no address of its own.
    return id(tensor)


def _shards(name: str, value: Any) -> list[Shard]:
    shards = list(value) if isinstance(value, list | tuple) else [value]
    if not shards or not all(isinstance(shard, Shard) for shard in shards):
        raise UnsupportedReshard(
            f"{name} is a {type(value).__name__}. "
            "Publish a tensor, a DTensor, a Shard or a list of one or more Shards."
        )
    return shards
