"""Runs `convert` on full-shaped placeholders, each of which knows the parts this rank holds.

A loader is traced backwards, from what it writes to what it must read. Here the question is the
opposite one, where do my parts end up, so each operation carries the parts forwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.tiles.accelerators import CPU
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.sources.layout import LocalParts, Part
from kuberefit.trainer.sources.operations import NeedsGather, apply

Convert = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


@dataclass
class Conversion:
    layouts: dict[str, LocalParts] = field(default_factory=dict)
    # The given names that reach a result.
    used: set[str] = field(default_factory=set)
    # False once a tensor from elsewhere takes part: it may differ at the next call.
    repeatable: bool = True

    def unwrap(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self.unwrap(item) for item in argument]
        return self.layout_of(argument) if isinstance(argument, Tensor) else argument

    def layout_of(self, tensor: Tensor) -> LocalParts:
        if isinstance(tensor, SourcePlaceholder):
            return tensor.held
        if tensor.is_meta or hasattr(tensor, "placements"):
            raise UnsupportedReshard(
                "convert used a DTensor or a meta tensor of its own. Add it to the weights, and "
                "take it from convert's argument."
            )
        self.repeatable = False
        parts = (Part.computed(Box.whole(tensor.shape), lambda _: tensor.detach()),)
        return LocalParts(tensor.dtype, tuple(tensor.shape), parts if tensor.numel() else ())


class SourcePlaceholder(Tensor):
    held: LocalParts
    origins: frozenset[str]
    within: Conversion

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, held: LocalParts, origins: frozenset[str], within: Conversion
    ) -> SourcePlaceholder:
        self = Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=CPU)
        self.held, self.origins, self.within = held, origins, within
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({self.dtype}, {list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        operands = [x for x in _flat([*args, *kwargs.values()]) if isinstance(x, cls)]
        trace, origins = operands[0].within, frozenset().union(*(x.origins for x in operands))
        try:
            named = {key: trace.unwrap(value) for key, value in kwargs.items()}
            result = apply(func, [trace.unwrap(value) for value in args], named)
        except NeedsGather as reason:
            raise UnsupportedReshard(
                f"convert applies {func.overloadpacket.__name__} to {min(origins)}, which {reason}"
            ) from None
        if isinstance(result, LocalParts):
            return cls(result, origins, trace)
        return type(result)(cls(layout, origins, trace) for layout in result)


def _flat(arguments: list[Any]) -> list[Any]:
    return [x for value in arguments for x in (value if isinstance(value, list) else [value])]


def trace(convert: Convert, layouts: Mapping[str, LocalParts]) -> Conversion:
    result = Conversion()
    # Inference mode would hand us composite operations whole.
    with torch.inference_mode(False), torch.no_grad():
        given = {
            name: SourcePlaceholder(x, frozenset([name]), result) for name, x in layouts.items()
        }
        try:
            converted = convert(dict(given))
        except RefitError:
            raise
        except Exception as error:
            raise UnsupportedReshard(f"convert failed on placeholders: {error!r}") from error
    if not isinstance(converted, Mapping):
        raise UnsupportedReshard(f"convert must return a dict, not a {type(converted).__name__}.")
    for name, tensor in converted.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise UnsupportedReshard(
                f"convert must map names to tensors, but gave {name!r} a {type(tensor).__name__}."
            )
        result.layouts[name] = result.layout_of(tensor)
        result.used.update(getattr(tensor, "origins", ()))
    return result
