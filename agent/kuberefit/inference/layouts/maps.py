"""Says where each nibble of a parameter lies once the engine has padded and shuffled it.

Kernels rearrange their weights by splitting, swapping and reordering axes. So the place of an
element is a sum of one offset for each axis, and a map takes about as much memory as a few rows.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kuberefit.kernels.tiles import Ints


@dataclass(frozen=True, eq=False)
class LayoutMap:
    """Maps a parameter, in the form in which the loader writes it, onto a live tensor.

    Modules of one kind and shape share their maps. No two nibbles have the same place.
    """

    # One table for each of the parameter's dimensions, and a last one for the nibbles of an
    # element, lowest first. A nibble lies at the sum of its entries, which is counted in nibbles
    # from the start of the live tensor. The low nibble of a byte comes first.
    axes: tuple[Ints, ...]
    # If the engine recodes each byte before it places its nibbles, what it makes of the 256 values.
    values: bytes | None = None


class Mapped(NamedTuple):
    """The destination of a cached copy, which is reached through a map."""

    # The destination within the parameter, which is contiguous and starts at offset 0. It is on
    # the meta device, since only its dtype, shape, strides and offset count.
    view: Tensor
    map: LayoutMap
    # All the bytes of the live tensor, in one dimension.
    live: Tensor
    # Names the module, which is trusted or distrusted as a whole.
    owner: Hashable


def memory_of(destination: Tensor | Mapped) -> Tensor:
    """Return the tensor in whose memory a destination lies."""
    return destination.live if isinstance(destination, Mapped) else destination
