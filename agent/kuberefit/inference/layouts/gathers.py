"""Learns the live tensors that repeat, shuffle or cast the elements of one small parameter.

Every element of the small parameters has a number, and successive probes show its digits as powers
of two, which survive each cast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kuberefit.inference.layouts.marks import SYMBOLS, digits_for
from kuberefit.inference.layouts.probes import Source
from kuberefit.inference.layouts.spans import BITS


@dataclass(frozen=True, eq=False)
class Gather:
    """Makes a live tensor from the values of a small parameter."""

    source: str
    live: str
    # The values are cast to this. Several of them may then be packed into one live element.
    cast: torch.dtype
    # The values of padding, which `index` finds after those of the parameter.
    constants: Tensor
    # Has no slice twice in a row. For each axis, `repeats` says which slice comes where.
    index: Tensor
    repeats: tuple[Tensor | None, ...]

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.constants, self.index, *self.repeats) if t is not None)

    def write(self, values: Tensor, live: Tensor) -> None:
        live.copy_(self._make(values).view(live.dtype).view(live.shape))

    def holds(self, values: Tensor, live: Tensor) -> bool:
        return torch.equal(self._make(values), _units(live, self.cast))

    def _make(self, values: Tensor) -> Tensor:
        cast = _units(values.to(self.cast), self.cast).view(-1)
        made = torch.cat([cast, self.constants]).index_select(0, self.index.view(-1))
        made = made.view(self.index.shape)
        for axis, repeats in enumerate(self.repeats):
            made = made if repeats is None else made.index_select(axis, repeats)
        return made


class Numbering:
    """Numbers the elements of a module's small parameters, one parameter after another."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources, self._first, count = sources, {}, 0
        for name, source in sources.items():
            self._first[name], count = count, count + source.shape.numel()
        # Even and odd rounds have different symbols, so only padding is the same in two.
        self.digits = max(2, digits_for(count)) if sources else 0

    def digit(self, nth: int) -> dict[str, Tensor]:
        values = {}
        for name, source in self._sources.items():
            numbers = self._first[name] + torch.arange(source.shape.numel(), device=source.device)
            symbols = _symbols(nth, source.device).to(source.dtype)
            values[name] = source.padded(symbols[numbers // SYMBOLS**nth % SYMBOLS])
        return values

    def gather(self, live: str, rounds: Sequence[Tensor]) -> Gather | None:
        """Find the gather that gives those values of a live tensor, one for each digit."""
        like = rounds[0]
        if any(n > 1 and not step for n, step in zip(like.shape, like.stride(), strict=True)):
            return None
        row = (like.shape[-1] if like.ndim else 1) * like.itemsize
        for name, source in self._sources.items():
            own = [like.dtype] if like.is_floating_point() and like.itemsize > 1 else []
            for cast in dict.fromkeys([*own, source.dtype, torch.float8_e8m0fnu]):
                if not row % cast.itemsize and (found := self._try(name, live, cast, rounds)):
                    return found
        return None

    def _try(
        self, name: str, live: str, cast: torch.dtype, rounds: Sequence[Tensor]
    ) -> Gather | None:
        shown = [_units(tensor, cast) for tensor in rounds]
        padding, count = shown[0] == shown[1], self._sources[name].shape.numel()
        index = torch.full_like(shown[0], -self._first[name], dtype=torch.int64)
        for nth, units in enumerate(shown):
            symbols = _units(_symbols(nth, units.device).to(cast), cast)
            digits = torch.searchsorted(symbols, units).clamp_(max=SYMBOLS - 1)
            if not (padding | (symbols[digits] == units)).all():
                return None
            index += digits * SYMBOLS**nth
        if not (padding | (index >= 0) & (index < count)).all():
            return None
        constants, which = shown[0][padding].unique(return_inverse=True)
        index[padding] = count + which
        index, repeats = index.int(), []
        for axis, length in enumerate(index.shape):
            slices = index.movedim(axis, 0).reshape(length, -1)
            new = torch.cat([padding.new_ones(1), (slices[1:] != slices[:-1]).any(1)])
            repeats.append(None if new.all() else new.cumsum(0).int() - 1)
            index = index.index_select(axis, new.nonzero().view(-1))
        return Gather(name, live, cast, constants, index.contiguous(), tuple(repeats))


def _symbols(nth: int, device: torch.device) -> Tensor:
    """Return a round's powers of two, in ascending order. float16 has them all."""
    first = 1 if nth % 2 else 1 - SYMBOLS
    powers = [2.0**exponent for exponent in range(first, first + SYMBOLS)]
    return torch.tensor(powers, dtype=torch.float32, device=device)


def _units(tensor: Tensor, cast: torch.dtype) -> Tensor:
    """Return a tensor's bits, as integers of the size of `cast` along its last axis."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return flat.view(BITS[cast.itemsize]).view(*tensor.shape[:-1], -1)
