"""What a Publisher reads at each publish: the rank's weights, as pieces of full tensors."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import ITEM_SIZES, Catalog, TensorSpec
from kuberefit.trainers.layout import Layout, Part
from kuberefit.trainers.reading import Reading

Weights = (
    nn.Module | Mapping[str, Any] | Callable[[], Mapping[str, Any] | Iterable[tuple[str, Any]]]
)
WireDtype = torch.dtype | Callable[[str], torch.dtype | None] | None
Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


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
        self._weights, self._dtype, self._convert = weights, dtype, convert
        self._signature: list[Hashable] | None = None
        self._catalog = Catalog({})
        self._parts: list[tuple[str, Part]] = []

    @torch.no_grad()
    def read(self) -> Held:
        weights = self._weights
        if isinstance(weights, nn.Module):
            weights = weights.state_dict()
        named = weights() if callable(weights) else weights
        reading = Reading(named.items() if isinstance(named, Mapping) else named)
        if reading.signature != self._signature:
            self._arrange(reading.layouts())
            self._signature = reading.signature
        tensors = [tensor.detach() for tensor in reading.locals]
        pieces = [Piece(name, p.box, _view(tensors[p.local], p)) for name, p in self._parts]
        return Held(self._catalog, pieces)

    def _arrange(self, layouts: Mapping[str, Layout]) -> None:
        tensors: dict[str, TensorSpec] = {}
        aliases: dict[str, str] = {}
        firsts: dict[Hashable, str] = {}
        for name, layout in layouts.items():
            spec = TensorSpec(self._wire_dtype(name, layout.dtype), layout.shape)
            first = firsts.setdefault((spec, layout.parts), name)
            if first == name or 0 in layout.shape:
                tensors[name] = spec
            elif layout.parts:
                aliases[name] = first
            # Else this rank holds nothing of either and cannot tell whether they are tied. It
            # leaves the name to the ranks that can.
        self._catalog = Catalog(tensors, aliases)
        self._parts = [(name, part) for name in tensors for part in layouts[name].parts]

    def _wire_dtype(self, name: str, own: torch.dtype) -> str:
        if callable(self._dtype):
            dtype = self._dtype(name) or own
        else:
            dtype = self._dtype if self._dtype and own.is_floating_point else own
        text = str(dtype).removeprefix("torch.")
        if text not in ITEM_SIZES:
            raise UnsupportedReshard(f"{name} cannot be sent as {dtype}.")
        return text


def _view(local: Tensor, part: Part) -> Tensor:
    if not part.start and local.shape == part.box.shape and local.stride() == part.strides:
        return local
    return local.as_strided(part.box.shape, part.strides, int(local.storage_offset()) + part.start)
