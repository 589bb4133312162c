"""One rule for each format: a block's scale from its largest magnitude, and then its codes.

A scale never falls as that magnitude grows, and its bits order as integers, with NaN on top. So
ranks that share a block can each find a scale for their own part, and take the largest.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

E4M3_MAX, E2M1_MAX = 448.0, 6.0
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


@dataclass(frozen=True)
class Rule(ABC):
    """Makes one format's scales and codes.

    Blocks span the last two dimensions. `factors` are NVFP4's global scales, as multipliers.
    """

    block: tuple[int, int]
    scales_dtype: torch.dtype

    codes_dtype: ClassVar[torch.dtype] = torch.float8_e4m3fn
    # How many values are packed into one element of the codes.
    word: ClassVar[int] = 1

    @property
    def nan(self) -> int:
        """The bits of the scale of a block that has a NaN or an Inf."""
        return {
            torch.uint8: 0xFF,
            torch.float8_e4m3fn: 0x7F,
            torch.bfloat16: 0x7FC0,
            torch.float16: 0x7E00,
            torch.float32: 0x7FC00000,
        }[self.scales_dtype]

    @abstractmethod
    def scales(self, maxima: Tensor, factors: Tensor) -> Tensor:
        """Turn float32 maxima into scales. Where a maximum is not finite, any will do."""

    @abstractmethod
    def codes(self, values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        """Return a byte for each value. The other arguments broadcast over the values."""


@dataclass(frozen=True)
class BlockFp8(Rule):
    """The least power of two under which the maximum rounds to 448 or less, and at least 2**-22.

    So the largest code is over 224, unless the scale is the least that a requantiser makes.
    """

    scales_dtype: torch.dtype = torch.float32

    def scales(self, maxima: Tensor, factors: Tensor) -> Tensor:
        return (_exponents(maxima, 464 / 256, 8).clamp_(min=127 - 22) << 23).view(torch.float32)

    def codes(self, values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        return _e4m3(values / scales, scales.isnan())


@dataclass(frozen=True)
class Mxfp8(Rule):
    """The least power of two under which the maximum is 448 or less."""

    block: tuple[int, int] = (1, 32)
    scales_dtype: torch.dtype = torch.uint8

    def scales(self, maxima: Tensor, factors: Tensor) -> Tensor:
        return _exponents(maxima, E4M3_MAX / 256, 8).clamp_(min=0).to(torch.uint8)

    def codes(self, values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        return _e4m3(values * _reciprocals(scales), scales == self.nan)


@dataclass(frozen=True)
class Mxfp4(Rule):
    """The least power of two under which the maximum is below 7."""

    block: tuple[int, int] = (1, 32)
    scales_dtype: torch.dtype = torch.uint8
    codes_dtype = torch.uint8
    word = 2

    def scales(self, maxima: Tensor, factors: Tensor) -> Tensor:
        return _exponents(maxima, 7 / 4 - 2**-23, 2).clamp_(min=0).to(torch.uint8)

    def codes(self, values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        return _e2m1(values * _reciprocals(scales))


@dataclass(frozen=True)
class Nvfp4(Rule):
    """A sixth of the maximum, times the global scale, as the nearest positive E4M3 number."""

    block: tuple[int, int] = (1, 16)
    scales_dtype: torch.dtype = torch.float8_e4m3fn
    codes_dtype = torch.uint8
    word = 2

    def scales(self, maxima: Tensor, factors: Tensor) -> Tensor:
        wanted = _divided(maxima, E2M1_MAX) * factors
        return wanted.clamp_(2**-9, E4M3_MAX).to(self.scales_dtype)

    def codes(self, values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        return _e2m1(values / (scales.float() / factors))


@dataclass(frozen=True)
class Int4(Rule):
    """The maximum over 7.5. A code is the quotient, rounded to the values' dtype and then whole."""

    scales_dtype: torch.dtype = torch.bfloat16
    codes_dtype = torch.int32
    word = 8

    def scales(self, maxima: Tensor, factors: Tensor) -> Tensor:
        limits = torch.finfo(self.scales_dtype)
        least = limits.tiny * limits.eps if self.scales_dtype == torch.float16 else limits.tiny
        return _divided(maxima, 7.5).clamp_(least, limits.max).to(self.scales_dtype)

    def codes(self, values: Tensor, scales: Tensor, factors: Tensor) -> Tensor:
        quotients = (values / scales.float()).to(values.dtype)
        return quotients.nan_to_num_(0).round_().clamp_(-8, 7).add_(8).to(torch.uint8)


def _exponents(maxima: Tensor, mantissa: float, power: int) -> Tensor:
    """Find the least e, biased by 127, with a maximum at most `mantissa * 2**(power + e)`."""
    carry = (2 << 23) - 1 - round(mantissa * 2**23)
    return ((maxima.view(torch.int32) + carry) >> 23) - power


def _reciprocals(exponents: Tensor) -> Tensor:
    """Invert E8M0 scales. The least of those is itself subnormal in float32."""
    inverse = ((254 - exponents.int()) << 23).view(torch.float32)
    return inverse.masked_fill_(exponents == 0xFF, torch.nan)


def _divided(maxima: Tensor, by: float) -> Tensor:
    """Divide exactly. Given a Python number, a GPU would multiply by its reciprocal."""
    return maxima / maxima.new_full((1,), by)


def _e4m3(scaled: Tensor, not_finite: Tensor) -> Tensor:
    codes = scaled.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8).masked_fill_(not_finite, 0x7F)


def _e2m1(scaled: Tensor) -> Tensor:
    """Round to 0, 0.5, 1, 1.5, 2, 3, 4 or 6, with ties to the even code. The sign is bit 3."""
    signs = scaled.nan_to_num_(0).signbit().view(torch.uint8)
    sizes = scaled.abs_()
    # The spacing doubles at 2 and at 4, so the right code is the least that any spacing gives.
    codes = (sizes * 2).round_()
    torch.minimum(codes, sizes.round().add_(2), out=codes)
    torch.minimum(codes, sizes.mul_(0.5).round_().add_(4), out=codes)
    return codes.clamp_(max=7).to(torch.uint8).add_(signs, alpha=8)
