"""Makes the values on which a module's post-load step is tried.

A large parameter gets any finite bits. A small one may be a scale or an index, and a GPU's kernel
that traps on a bad one takes the process with it. So small floats keep the sign of their real
values, and small integers keep their real values.
"""

import math
from collections.abc import Collection, Sequence
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor

from kuberefit.inference.layouts.spans import span_bytes
from kuberefit.kernels.tiles import Ints

# A parameter is small up to this size, or if it is this small beside its module's largest.
_SMALL_BYTES, _SMALL_SHARE = 4096, 1 / 48
# The codes of 240 and 448. A requantiser leaves a block alone if its largest lies between them.
_LEAST_MAXIMUM, _GREATEST_CODE = 0x77, 0x7E
# For each float, the bits of its last byte that are all set in every number that is not finite.
_NOT_FINITE = {
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
    torch.float16: 0x7C,
    torch.bfloat16: 0x7F,
    torch.float32: 0x7F,
    torch.float64: 0x7F,
}


class Unmappable(Exception):
    """A module's post-load step is more than a rearrangement. The message says how."""


class Magnitude(Enum):
    ANY = auto()
    LOW = auto()
    HIGH = auto()


class Domain(Enum):
    """The values of a small float on which a step has been tried, and so is known."""

    ANY = auto()
    POSITIVE = auto()
    POWERS_OF_TWO = auto()

    def admits(self, values: Tensor) -> bool:
        (least, greatest), numbers = self.exponents(values.dtype), values.float()
        sizes = numbers.abs() if self is Domain.ANY else numbers
        known = (sizes >= 2.0**least) & (sizes <= 2.0**greatest)
        if self is Domain.POWERS_OF_TWO:
            known &= torch.frexp(numbers).mantissa == 0.5
        return bool((known | (numbers == 0) if self is Domain.ANY else known).all())

    def exponents(self, dtype: torch.dtype) -> tuple[int, int]:
        # A requantiser raises a scale that is below 2 ** -22.
        least, greatest = (-22, 20) if self is Domain.POWERS_OF_TWO else (-60, 30)
        limits = torch.finfo(dtype)
        return max(least, int(math.log2(limits.tiny))), min(greatest, int(math.log2(limits.max)))


def is_small(parameter: Tensor, of_its_module: Collection[Tensor]) -> bool:
    """Whether a copy of it may be kept. Scales of one byte are too many for that."""
    share = _SMALL_SHARE * max(each.nbytes for each in of_its_module) * (parameter.itemsize > 1)
    return parameter.nbytes <= max(_SMALL_BYTES, share)


class Source:
    """A parameter that the loader writes, with its axes in the order in which they lie.

    Args:
        blank: The parameter as it is before a load. Its padding keeps these values in a probe.
        written: For each axis, the indices that the loader writes.
        real: The values of a version, if the parameter is small.
    """

    def __init__(self, blank: Tensor, written: Sequence[Ints], real: Tensor | None) -> None:
        self.shape, self.dtype, self.device = blank.shape, blank.dtype, blank.device
        self.written, self.real, self.nbytes = written, real, blank.nbytes
        self.is_float = blank.dtype in _NOT_FINITE
        self.is_varied = real is not None and self.is_float and blank.itemsize > 1
        # Whether it holds FP8 codes whose every block has a largest one above 224.
        self.is_stable = False
        self.domain = Domain.ANY
        self._padding = []
        for axis, (length, own) in enumerate(zip(blank.shape, written, strict=True)):
            if len(own) < length:
                rest = self.index(np.setdiff1d(np.arange(length), own))
                self._padding.append((axis, rest, self._as_bytes(blank).index_select(axis, rest)))

    def index(self, numbers: Ints) -> Tensor:
        return torch.from_numpy(numbers).to(self.device)

    def padded(self, data: Tensor) -> Tensor:
        """Make a value for the parameter from as many bytes, with its padding put back."""
        values = span_bytes(data).view(self.dtype).view(self.shape)
        for axis, rest, padding in self._padding:
            self._as_bytes(values).index_copy_(axis, rest, padding)
        return values

    def background(self) -> Tensor:
        """Return the bytes among which marks stand out."""
        byte = _GREATEST_CODE if self.is_stable else 0
        return torch.full((self.nbytes,), byte, dtype=torch.uint8, device=self.device)

    def draw(self, magnitude: Magnitude, generator: torch.Generator) -> Tensor:
        if self.real is None:
            return self.padded(self._bits(magnitude, generator))
        return self.padded(self._floats(magnitude, generator)) if self.is_varied else self.real

    def edges(self) -> list[Tensor]:
        """Return values whose elements are all equal: the domain's least, its greatest, and 0."""
        least, greatest = (2.0**exponent for exponent in self.domain.exponents(self.dtype))
        numbers = (-greatest, greatest, 0) if self.domain is Domain.ANY else (least, greatest)
        like = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return [self.padded(torch.full_like(like, number)) for number in numbers]

    def shifted(self, values: Tensor) -> Tensor:
        """Move each written element of a value one place on, along every axis."""
        for axis, own in enumerate(self.written):
            order = np.arange(self.shape[axis])
            order[own] = np.roll(own, 1)
            values = values.index_select(axis, self.index(order))
        return values

    def _bits(self, magnitude: Magnitude, generator: torch.Generator) -> Tensor:
        words = torch.empty(-(-self.nbytes // 8), dtype=torch.int64, device=self.device)
        data = words.random_(-(2**63), None, generator=generator).view(torch.uint8)[: self.nbytes]
        last = data[self.dtype.itemsize - 1 :: self.dtype.itemsize]
        if magnitude is Magnitude.HIGH:
            last |= 0x40
        elif magnitude is Magnitude.LOW and self.is_stable:
            last.copy_(last & 0x80 | (last & 0x7F).clamp_(max=_LEAST_MAXIMUM))
        elif magnitude is Magnitude.LOW:
            last &= 0x9F
            if self.dtype.itemsize > 1:  # Zeros of both signs would be too rare.
                data.view(-1, self.dtype.itemsize)[3::61, :-1] = 0
                last[3::61] &= 0x80
        if mask := _NOT_FINITE.get(self.dtype):
            last ^= (last & mask == mask).view(torch.uint8) * (mask & -mask)
        return data

    def _floats(self, magnitude: Magnitude, generator: torch.Generator) -> Tensor:
        least, greatest = self.domain.exponents(self.dtype)
        least = 4 if magnitude is Magnitude.HIGH else least
        greatest = -10 if magnitude is Magnitude.LOW else greatest
        size, signs = torch.rand(
            2, self.shape.numel(), generator=generator, dtype=torch.float32, device=self.device
        )
        values = torch.exp2(least + size * (greatest - least))
        if self.domain is Domain.POWERS_OF_TWO:
            values = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        elif self.domain is Domain.ANY:
            values = torch.where(signs < 0.5, -values, values)
            values[3::16] = 0
        return values.to(self.dtype)

    def _as_bytes(self, values: Tensor) -> Tensor:
        return span_bytes(values).view(*self.shape, self.dtype.itemsize)


def without_padding(values: Tensor, written: Sequence[Ints]) -> Tensor:
    for axis, own in enumerate(written):
        if len(own) < values.shape[axis]:
            values = values.index_select(axis, torch.from_numpy(own).to(values.device))
    return values


def choose_domains(sources: Collection[Source], stable_scales: bool) -> None:
    """Narrow the probes to what the real values show, and to what the trainer guarantees."""
    largest = max(sources, key=lambda source: source.nbytes, default=None)
    stable = stable_scales and largest is not None and largest.dtype == torch.float8_e4m3fn
    for source in sources:
        source.is_stable = stable and source.dtype == torch.float8_e4m3fn
        if source.is_varied and source.real is not None:
            real = without_padding(source.real, source.written)
            domains = [Domain.POWERS_OF_TWO] * stable + [Domain.POSITIVE, Domain.ANY]
            domain = next((domain for domain in domains if domain.admits(real)), None)
            source.domain, source.is_varied = domain or Domain.ANY, domain is not None
