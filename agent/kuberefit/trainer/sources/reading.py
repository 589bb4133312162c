"""Takes a reading of a rank's weights: its local tensors, and all that decides their geometry."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter

from kuberefit.errors import UnsupportedReshard
from kuberefit.tiles.boxes import Box, disjoint
from kuberefit.tiles.tensors import is_plain_memory
from kuberefit.trainer.sources import parallel, sharding
from kuberefit.trainer.sources.layout import LocalParts, Part, crop
from kuberefit.trainer.sources.shard import Shard
from kuberefit.trainer.sources.sharding import FlatShard


class _Boxes(NamedTuple):
    """Where a list of Shards lies."""

    offsets: tuple[tuple[int, ...], ...]
    shapes: tuple[tuple[int, ...], ...]


class _FlatRange(NamedTuple):
    """Where a FlatShard lies."""

    first: int
    shape: tuple[int, ...]


class Reading:
    """The weights at one moment. Equal signatures mean equal layouts, which cost far more."""

    def __init__(self, weights: Iterable[tuple[str, Any]]) -> None:
        self.locals: dict[int, Tensor] = {}
        self._forms: list[Hashable] = []
        # Each name, where its local tensors lie in the full one, and their numbers.
        self._entries: list[tuple[str, Any, tuple[int, ...]]] = []
        self._by_memory: dict[Hashable, int] = {}
        for name, value in weights:
            self._add(name, value)

    @property
    def signature(self) -> object:
        return self._entries, self._forms

    def names_in(self, tensors: Iterable[Tensor]) -> set[str]:
        """Return the names whose local tensors are all among these."""
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
        held = {(t.data_ptr(), t.device) for t in local if is_plain_memory(t) and _is_dense(t)}
        inside = {n for n, t in self.locals.items() if (t.data_ptr(), t.device) in held}
        return {name for name, _, numbers in self._entries if inside.issuperset(numbers)}

    def layouts(self) -> dict[str, LocalParts]:
        """Work out each name's parts. Names that share memory get the same `Part.local`."""
        layouts: dict[str, LocalParts] = {}
        for name, where, numbers in self._entries:
            local = self.locals[numbers[0]]
            if isinstance(where, _Boxes):
                layout = self._of_shards(name, where, numbers)
            elif isinstance(where, _FlatRange):
                layout = LocalParts(
                    local.dtype, where.shape, sharding.flat_parts(*where, local, numbers[0])
                )
            else:
                layout = self._of_tensor(name, where, numbers[0])
            if layouts.setdefault(name, layout) is not layout:
                raise UnsupportedReshard(
                    f"{name} is published twice. Give its parts as one list of Shards."
                )
        return layouts

    def _add(self, name: str, value: Any) -> None:
        where: Hashable
        if not isinstance(name, str):
            raise UnsupportedReshard(f"A tensor's name is a string, and {name!r} is not.")
        if isinstance(value, Parameter) and vars(value):
            value = parallel.as_parts(name, value)
        if hasattr(value, "ds_tensor"):
            value = sharding.of_zero3(name, value)
        if type(value) in (Tensor, Parameter):
            self._entries.append((name, None, (self._number(name, value),)))
            return
        if isinstance(value, FlatShard):
            tensors, where = [value.tensor], _FlatRange(value.first, value.shape)
        elif not isinstance(value, Tensor) or hasattr(value, "local_shards"):
            shards = _shards(name, value)
            tensors = [shard.tensor for shard in shards]
            where = _Boxes(*zip(*((shard.offset, shard.shape) for shard in shards), strict=True))
        elif (local := getattr(value, "_local_tensor", None)) is not None:
            tensors, where = [local], value._spec  # type: ignore[attr-defined]
        else:
            tensors, where = [value], None
        self._entries.append((name, where, tuple(self._number(name, each) for each in tensors)))

    def _number(self, name: str, tensor: Tensor) -> int:
        """Return the number of the local tensor with these values. Tied names get one number."""
        address, form = _address(name, tensor), _form(tensor)
        number = self._by_memory.setdefault((address, tensor.device, form), len(self.locals))
        if number == len(self.locals):
            self.locals[number] = tensor.detach() if tensor.requires_grad else tensor
            self._forms.append(form)
        return number

    def _of_shards(self, name: str, where: _Boxes, numbers: tuple[int, ...]) -> LocalParts:
        tensors = [self.locals[number] for number in numbers]
        if len(set(where.shapes)) > 1 or len({tensor.dtype for tensor in tensors}) > 1:
            raise UnsupportedReshard(
                f"The Shards of {name} differ in their dtype or in the full tensor's shape."
            )
        given = [
            Part(Box(offset, tuple(tensor.shape)), number, 0, tensor.stride())
            for offset, number, tensor in zip(where.offsets, numbers, tensors, strict=True)
            if tensor.numel()
        ]
        fresh = zip(given, disjoint([part.box for part in given]), strict=True)
        parts = tuple(crop(part, box) for part, boxes in fresh for box in boxes)
        return LocalParts(tensors[0].dtype, where.shapes[0], parts)

    def _of_tensor(self, name: str, spec: Any, number: int) -> LocalParts:
        """Lay out a DTensor by its `spec`, or with None a tensor that the rank holds whole."""
        local = self.locals[number]
        shape = tuple(local.shape if spec is None else spec.shape)
        splits = [] if spec is None else sharding.splits_of(name, spec)
        if splits is None:
            return LocalParts(local.dtype, shape, ())
        size, parts = sharding.dtensor_parts(shape, splits, number, local.stride())
        if size != local.shape and (parts or local.numel()):
            raise UnsupportedReshard(
                f"{name} has a local tensor of {list(local.shape)}, but its placements give this "
                f"rank {list(size)} of {list(shape)}. Pass the true shape and stride to "
                "DTensor.from_local, or publish it as a Shard."
            )
        return LocalParts(local.dtype, shape, parts)


class CopiedReading(Reading):
    """A reading of an iterator, which may change or free each tensor when asked for the next.

    Each is copied to host memory as it comes, and the original is not held.
    """

    def _number(self, name: str, tensor: Tensor) -> int:
        address, copy = _address(name, tensor), host_copy(tensor)
        # The weak reference tells a freed storage from a new one at the same address.
        storage = StorageWeakRef(tensor.untyped_storage())
        memory = (storage, address, _form(tensor), 0 if tensor.is_inference() else tensor._version)
        earlier = self._by_memory.get(memory)
        # Writes through `.data`, or in inference mode, leave `_version` as it was.
        if earlier is not None and torch.equal(_bytes(self.locals[earlier]), _bytes(copy)):
            return earlier
        number = self._by_memory[memory] = len(self.locals)
        self.locals[number] = copy
        self._forms.append(_form(copy))
        return number


def host_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _form(tensor: Tensor) -> Hashable:
    """Return what, beside its address, decides a tensor's values. A lazy conjugate is such."""
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _address(name: str, tensor: Tensor) -> int:
    """Return what identifies a tensor's memory, and refuse one that has no values to read."""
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
    if hasattr(value, "local_shards"):  # A ShardedTensor, as in FSDP1's sharded state dict.
        shape, local = value.size(), value.local_shards()
        nothing = Shard(torch.empty(0, dtype=value.dtype), (0,) * len(shape), shape)
        return [Shard(s.tensor, s.metadata.shard_offsets, shape) for s in local] or [nothing]
    shards = list(value) if isinstance(value, list | tuple) else [value]
    if not shards or not all(isinstance(shard, Shard) for shard in shards):
        raise UnsupportedReshard(
            f"{name} is a {type(value).__name__}. "
            "Publish a tensor, a DTensor, a Shard or a list of one or more Shards."
        )
    return shards
