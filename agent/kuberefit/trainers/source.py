"""What a Publisher reads at each publish: the rank's weights, as pieces of full tensors."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import ITEM_SIZES, Catalog, TensorSpec
from kuberefit.trainers import huggingface, megatron, wrappers
from kuberefit.trainers.layout import LocalParts, Part, Values
from kuberefit.trainers.reading import Reading
from kuberefit.trainers.shard import Shard
from kuberefit.trainers.tracing import Conversion, trace
from kuberefit.trainers.tracing import Convert as Convert

Weights = (
    nn.Module
    | Sequence[nn.Module]
    | Mapping[str, Any]
    | Callable[[], Mapping[str, Any] | Iterable[tuple[str, Any]]]
)
WireDtype = torch.dtype | Callable[[str], torch.dtype | None] | None


class Piece(NamedTuple):
    name: str
    box: Box
    tensor: Tensor


class Held(NamedTuple):
    catalog: Catalog
    pieces: list[Piece]


class Source:
    """Reads the tensors afresh each time, and works out their geometry only when it changes."""

    def __init__(
        self, weights: Weights, *, dtype: WireDtype = None, convert: Convert | None = None
    ) -> None:
        if not (isinstance(weights, Mapping) or callable(weights) or megatron.chunks(weights)):
            raise TypeError(
                "Weights are read afresh at each publish, so pass a module, a mapping or a "
                f"function that returns them, not a {type(weights).__name__}."
            )
        self._weights, self._dtype, self._convert = weights, dtype, convert
        self._signature: list[Hashable] | None = None
        self._catalog = Catalog({})
        self._parts: list[tuple[str, Part]] = []

    @torch.no_grad()
    def read(self) -> Held:
        named, default = self._named()
        reading = Reading(named)
        if reading.signature != self._signature:
            self._signature = None
            layouts = wrappers.plain_names(reading.layouts())
            convert = self._convert or default
            traced = trace(convert, layouts) if convert else Conversion(layouts)
            wrappers.refuse_adapters([*traced.layouts, *(layouts.keys() - traced.used)])
            self._arrange(traced.layouts)
            self._signature = reading.signature if traced.repeatable else None
        values = Values(reading.locals)
        return Held(self._catalog, [Piece(name, p.box, values[p]) for name, p in self._parts])

    def _named(self) -> tuple[Iterable[tuple[str, Any]], Convert | None]:
        """The weights by name, and their framework's way to the checkpoint's names."""
        weights: Any = self._weights
        if chunks := megatron.chunks(weights):
            return megatron.shards(chunks).items(), megatron.converter(chunks[0])
        if isinstance(weights, nn.Module):
            model = wrappers.innermost(weights)
            return wrappers.state(model).items(), huggingface.converter(model)
        named = weights() if callable(weights) else weights
        return named.items() if isinstance(named, Mapping) else _drain(named), None

    def _arrange(self, layouts: Mapping[str, LocalParts]) -> None:
        tensors: dict[str, TensorSpec] = {}
        aliases: dict[str, str] = {}
        firsts: dict[Hashable, str] = {}
        self._parts = []
        for name, layout in layouts.items():
            dtype = self._wire_dtype(name, layout.dtype)
            spec = TensorSpec(str(dtype).removeprefix("torch."), layout.shape)
            if spec.dtype not in ITEM_SIZES:
                raise UnsupportedReshard(f"{name} cannot be sent as {dtype}.")
            first = firsts.setdefault((spec, layout.parts), name)
            if first == name or 0 in layout.shape:
                tensors[name] = spec
                self._parts += ((name, _uncast(part, dtype)) for part in layout.parts)
            elif layout.parts:
                aliases[name] = first
            # Else this rank holds nothing of either and cannot tell whether they are tied. It
            # leaves the name to the ranks that can.
        catalog = Catalog(tensors, aliases)
        if catalog.key != self._catalog.key:
            self._catalog = catalog

    def _wire_dtype(self, name: str, own: torch.dtype) -> torch.dtype:
        if not own.is_floating_point:
            return own
        dtype = (self._dtype(name) if callable(self._dtype) else self._dtype) or own
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise UnsupportedReshard(
                f"dtype= gives {dtype!r} for {name}. Give a floating dtype, such as torch.bfloat16."
            )
        return dtype


def _uncast(part: Part, wire: torch.dtype) -> Part:
    """The copy into the snapshot makes the last cast, and needs no memory for it."""
    return part._replace(casts=part.casts[:-1]) if part.casts[-1:] == (wire,) else part


def _drain(pairs: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """All the pairs at once, unless a generator has reused a tensor that it gave earlier."""
    seen = [(name, value, _writes(value)) for name, value in pairs]
    for name, value, writes in seen:
        if _writes(value) != writes:
            raise UnsupportedReshard(
                f"{name} was overwritten while later weights were produced. Yield a new tensor "
                "for each name."
            )
    return [(name, value) for name, value, _ in seen]


def _writes(value: Any) -> int:
    tensor = value.tensor if isinstance(value, Shard) else value
    return tensor._version if isinstance(tensor, Tensor) and not tensor.is_inference() else 0
