"""Tells whether an engine has the base on which an adapter was trained.

The trainer sends a few elements of each of some weights. Each rank of either side reads only those
that it holds, so nothing is gathered. A cast or a quantiser moves every element a little, and
another checkpoint moves them further.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.names import is_allowed, plain_name
from kuberefit.inference.capture.slots import TensorSlot, slots
from kuberefit.inference.guard import own_forward
from kuberefit.net.protocol import some
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, Sample
from kuberefit.tiles.samples import positions

# How far two copies of one weight may lie apart, as a share of its root mean square.
QUANTISED = 0.25
_HALF_PRECISION = 2**-7
_FULL_PRECISION = 1e-4
# How many weights are read again to see whether the base has changed.
_SPOT = 2
_NEVER = object()
_installs = 0

# Reads this rank's elements of the weight of that name. None if it cannot.
Read = Callable[[str], Sample | None]


def elements(
    shape: Sequence[int], wanted: Iterable[int], parts: Iterable[tuple[Box, Tensor]]
) -> Sample:
    """Read those of the wanted elements that lie in these parts of a weight, and are finite."""
    shape, found = tuple(shape), dict[int, float]()
    flat = np.fromiter(wanted, np.int64)
    indices = np.stack(np.unravel_index(flat, shape or (1,)), axis=1)
    for box, tensor in parts:
        local = indices - (box.offset or 0)
        inside = ((local >= 0) & (local < (box.shape or 1))).all(axis=1)
        values = torch.atleast_1d(tensor.detach())[tuple(torch.from_numpy(local[inside].T))]
        found.update(zip(flat[inside].tolist(), values.tolist(), strict=True))
    kept = sorted(position for position, value in found.items() if math.isfinite(value))
    return Sample(shape, tuple(kept), tuple(found[position] for position in kept))


def probed(
    shape: Sequence[int],
    wanted: Sequence[int],
    box: Box,
    multiply: Callable[[Tensor], Tensor],
    like: Tensor,
) -> Sample:
    """Read a matrix in any form, however packed, by multiplying its `box` with unit vectors.

    `multiply` takes inputs with the dtype and device of `like`.
    """
    (top, left), (height, width) = box
    columns = sorted(
        {c for position in wanted if left <= (c := position % shape[1]) < left + width}
    )
    units = like.new_zeros(len(columns), width)
    units[range(len(columns)), [column - left for column in columns]] = 1
    with torch.no_grad():
        found = multiply(units).cpu() if columns else units
    parts = ((Box((top, c), (height, 1)), found[n, :, None]) for n, c in enumerate(columns))
    return elements(shape, wanted, parts)


def is_quantised(module: nn.Module) -> bool:
    """Whether the module holds a matrix as anything but plain floats."""
    local = (getattr(p, "_local_tensor", p) for p in module._parameters.values() if p is not None)
    return hasattr(module, "qweight") or any(
        not tensor.dtype.is_floating_point
        or tensor.dtype.itemsize < 2
        or hasattr(tensor, "quant_state")  # bitsandbytes can keep its codes in floats.
        or hasattr(tensor, "__tensor_flatten__")
        for tensor in local
    )


def of_quantised(module: Any, wanted: Sequence[int] | None, like: Tensor) -> Sample | None:
    """Read the weight of a quantised linear layer that no rank shares with another."""
    if not hasattr(module, "in_features"):
        return None
    shape = module.out_features, module.in_features
    bias = module.bias if isinstance(getattr(module, "bias", None), Tensor) else 0

    def multiply(units: Tensor) -> Tensor:
        outputs: Tensor = own_forward(module)(units) - bias  # The module's hooks must not run.
        return outputs

    sample = probed(shape, wanted or positions(shape), Box.whole(shape), multiply, like)
    return sample._replace(error=QUANTISED)


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(p, "device_mesh") or hasattr(p, "ds_id") for p in model.parameters())


def note_install() -> None:
    """Have every base in this process read again, as a refit has written to some model."""
    global _installs
    _installs += 1


def writes_to(tensor: Tensor) -> Hashable:
    """Return what changes when a tensor is replaced, or is written to other than by `.data`."""
    # A subclass, such as DTensor, may have no address of its own.
    where = tensor.data_ptr() if type(tensor) in (nn.Parameter, Tensor) else id(tensor)
    return where, 0 if tensor.is_inference() else tensor._version


class Sampler:
    """Samples a base again only when it may have changed.

    That is when `writes` returns something new. Not every write shows there, so a few weights are
    also read each time, in turn.
    """

    def __init__(self, names: Iterable[str], read: Read, writes: Callable[[], Hashable]) -> None:
        self._names, self._read, self._writes = list(names), read, writes
        self._samples: dict[str, Sample] = {}
        self._seen: Hashable = _NEVER
        self._turn = 0

    def samples(self) -> dict[str, Sample]:
        """Return the samples by name. It is the same object for as long as they are the same."""
        stride = max(-(-len(self._names) // _SPOT), 1)
        self._turn = (self._turn + 1) % stride
        known, spot, writes = self._samples, self._names[self._turn :: stride], self._writes()
        if writes != self._seen or any(self._sample(name) != known.get(name) for name in spot):
            found = {name: sample for name in self._names if (sample := self._sample(name))}
            self._samples, self._seen = known if found == known else found, writes
        return self._samples

    def _sample(self, name: str) -> Sample | None:
        sample = self._read(name)
        return sample if sample and sample.positions else None


class BaseCheck:
    """Raises, when it is called, unless the model now has the base of the published adapter.

    A glob of `ignore` that matches "base.NAME" lets that weight differ.
    """

    def __init__(
        self, catalog: Catalog, model: nn.Module | Read, ignore: Sequence[str] = ()
    ) -> None:
        self._published = catalog.base
        names = [n for n in catalog.base if not is_allowed("base", n, ignore)]
        read, held = model, []
        if isinstance(read, nn.Module):
            by_name = {plain_name(slot.name): slot for slot in slots(read)} if names else {}
            read, held = _reader(read, by_name, catalog.base), [*map(by_name.get, names)]

        def writes() -> Hashable:
            tensors = (slot.now() for slot in held if slot)
            return _installs, *(writes_to(each) for each in tensors if isinstance(each, Tensor))

        self._sampler = Sampler(sorted(names), read, writes)
        self._passed: object = None

    def __call__(self) -> None:
        own = self._sampler.samples()
        if own is self._passed:
            return
        if differing := _differing(self._published, own):
            raise UnsupportedReshard(
                f"The adapter was trained on another base than the engine's: {some(differing)} "
                "differ. Start the engine on the trainer's checkpoint, or install the trainer's "
                "base first, published within `with model.disable_adapter():`. If that is meant, "
                "list 'base.*' in ignore= or KUBEREFIT_IGNORE."
            )
        self._passed = own


def _differing(published: Mapping[str, Sample], own: Mapping[str, Sample]) -> list[str]:
    differing, quantised = [], {}
    for name, mine in own.items():
        theirs = published[name]
        values = dict(zip(theirs.positions, theirs.values, strict=True))
        errors = [values[at] - value for at, value in zip(mine.positions, mine.values, strict=True)]
        # float16 has no digits below this.
        distance = max(_rms(errors) - 2**-24, 0) / max(_rms(theirs.values), 2**-24)
        if tolerance := theirs.error + mine.error:
            quantised[name] = distance / tolerance
        elif distance > _rounding(theirs.values, mine.values):
            differing.append(name)
    # A quantiser may move the few elements of one weight far, but not those of most.
    if quantised and statistics.median(quantised.values()) > 1:
        differing += [name for name, share in quantised.items() if share > 1]
    return differing


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _rounding(theirs: Sequence[float], own: Sequence[float]) -> float:
    """Find the tolerance from the values, which may have passed through 16 bits on their way."""
    for values, dtype in product((theirs, own), (torch.bfloat16, torch.float16)):
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        if torch.equal(tensor.to(dtype).double(), tensor):
            # The elements that one rank holds may be the sample's largest.
            return _HALF_PRECISION * max(_rms(own) / max(_rms(theirs), 2**-24), 1)
    return _FULL_PRECISION


def _reader(
    model: nn.Module, held: Mapping[str, TensorSlot], published: Mapping[str, Sample]
) -> Read:
    """Read a model's weights by their names without PEFT. One of another shape is passed over."""
    if not held:
        return lambda _: None
    # A base layer comes after the layer that wraps it, and has the same plain name.
    modules = {plain_name(path): each for path, each in model.named_modules(remove_duplicate=False)}
    sharded = is_sharded(model)

    def read(name: str) -> Sample | None:
        owner, _, key = name.rpartition(".")
        shape, wanted = published[name].shape, published[name].positions
        if owner in modules and is_quantised(module := modules[owner]):
            sizes = getattr(module, "out_features", 0), getattr(module, "in_features", 0)
            if sharded or key != "weight" or sizes != shape:
                return None
            return of_quantised(module, wanted, an_input(model, module))
        tensor: Any = held[name].now() if name in held else None
        if tensor is None or tensor.shape != shape or tensor.is_meta:
            return None
        if not hasattr(tensor, "device_mesh"):
            return elements(shape, wanted, [(Box.whole(shape), tensor)])
        if not is_a_box(tensor):
            return None
        local, box = local_box(tensor)
        return elements(shape, wanted, [(box, local)])

    return read


def an_input(model: nn.Module, layer: nn.Module) -> Tensor:
    """Make an empty tensor of the dtype and on the device in which a quantised layer computes."""
    floats = (p.dtype for p in model.parameters() if p.is_floating_point() and p.itemsize > 1)
    device = next(iter([*layer.parameters(), *layer.buffers()])).device
    return torch.empty(0, dtype=next(floats, torch.float32), device=device)


def is_a_box(tensor: Any) -> bool:
    """Whether this rank's part of a DTensor is one box of the full tensor."""
    return all(type(each).__name__ in ("Shard", "Replicate") for each in tensor.placements)


def local_box(tensor: Any) -> tuple[Tensor, Box]:
    """Return this rank's part of a tensor, and its box in the full one."""
    if not hasattr(tensor, "device_mesh"):
        return tensor, Box.whole(tensor.shape)
    if not is_a_box(tensor):
        raise ValueError(f"its tensor is placed as {tensor.placements}. Pass load= to Receiver")
    (chunk,) = tensor.__create_chunk_list__()
    return tensor.to_local(), Box(tuple(chunk.offsets), tuple(chunk.sizes))
