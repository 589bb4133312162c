"""The bit patterns that are NaN or infinite in each floating-point dtype."""

from __future__ import annotations

from typing import NamedTuple


class FloatFormat(NamedTuple):
    """A number of `size` bytes is not finite if `bits & mask == pattern`."""

    size: int
    mask: int
    pattern: int


# A format's code is its place in this list. c/passes.c has the same list.
FORMATS = [
    FloatFormat(1, 0, 1),  # Nothing matches.
    FloatFormat(2, 0x7F80, 0x7F80),
    FloatFormat(2, 0x7C00, 0x7C00),
    FloatFormat(4, 0x7F80 << 16, 0x7F80 << 16),
    FloatFormat(8, 0x7FF0 << 48, 0x7FF0 << 48),
    FloatFormat(1, 0x7C, 0x7C),
    FloatFormat(1, 0x7F, 0x7F),
    FloatFormat(1, 0xFF, 0x80),
    FloatFormat(1, 0xFF, 0xFF),
]

_CODES = {
    "bfloat16": 1,
    "float16": 2,
    "float32": 3,
    "complex64": 3,
    "float64": 4,
    "complex128": 4,
    "float8_e5m2": 5,
    "float8_e4m3fn": 6,
    "float8_e4m3fnuz": 7,
    "float8_e5m2fnuz": 7,
    "float8_e8m0fnu": 8,
}


def float_format(dtype_name: str) -> int:
    """The code that makes `publish` look for NaN and infinity. 0 for a dtype that has neither."""
    return _CODES.get(dtype_name, 0)
