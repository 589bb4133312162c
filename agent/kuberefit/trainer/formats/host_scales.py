"""Finds the scales of cut FP8 blocks in host memory with the C pass, which is faster than torch.

With many ranks, shards cut every block. The publish pass finds the scale of each block that a tile
touches, so it is given one row of each band as a tile, and nothing to write.
"""

from collections.abc import Iterable

import numpy as np
import torch

from kuberefit import kernels
from kuberefit.kernels.block_fp8 import SIDE
from kuberefit.tiles.arena import THREADS
from kuberefit.tiles.tensors import is_plain_memory
from kuberefit.trainer.formats.blocks import Work
from kuberefit.trainer.formats.rules import BlockFp8


def find_on_host(work: Iterable[Work]) -> list[Work]:
    """Find the scales that the pass can, which must be 0 so far. Return the rest of the work."""
    rest, rows = [], []
    for each in work:
        if _can_walk(each):
            rows += _probes(each)
        else:
            rest.append(each)
    if rows:
        addresses, widths, pitches, held, *places = np.array(rows, np.int64).T
        zeros, tiles = 0 * widths, kernels.Tiles(addresses, widths, 0 * widths + 1, widths, pitches)
        nothing = zeros, zeros, zeros, kernels.Patches(zeros, zeros), zeros, 0
        kernels.publish(tiles, held == 4, *nothing, THREADS, kernels.Blocks(*places))
    return rest


def _can_walk(work: Work) -> bool:
    values, encoding = work.values, work.encoding
    return (
        kernels.NATIVE
        and (encoding.rule, encoding.wire) == (BlockFp8((SIDE, SIDE)), torch.bfloat16)
        and values.dtype in (torch.bfloat16, torch.float32)
        and values.is_cpu
        and is_plain_memory(values)
        and values.untyped_storage().nbytes() > 0
        and values.stride()[1:] == (1,)
    )


def _probes(work: Work) -> list[tuple[int, ...]]:
    """List the first row of the box in each band: its tile's columns, and then its `Blocks`."""
    values, whole, box = work.values, work.encoding.box, work.box
    (top, left), (height, width) = (at % SIDE for at in whole.offset), whole.shape
    down, across = (at - start for at, start in zip(box.offset, whole.offset, strict=True))
    held, pitch = values.itemsize, values.stride(0) * values.itemsize
    start = values.data_ptr() + across * held
    shard = work.encoding.scales.data_ptr(), top, top + height, left, left + width
    firsts = down, *range(down + SIDE - (top + down) % SIDE, down + box.shape[0], SIDE)
    return [
        (start + row * pitch, box.shape[1], pitch, held, *shard, top + row, left + across)
        for row in firsts
    ]
