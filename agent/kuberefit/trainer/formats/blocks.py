"""Applies a rule to many boxes of values at once, in bounded memory, on the values' own device.

A box is cut into chunks, each of which has whole blocks or lies within one, along each dimension.
Alike chunks are stacked, so thousands of small shards take one round of torch's operations.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kuberefit.tiles.accelerators import CPU
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.formats.rules import Rule, bits

# The values in one stack. Each takes up to 20 bytes meanwhile, which a CPU should keep in cache.
CPU_VALUES, GPU_VALUES = 1 << 18, 1 << 23
Index = tuple[slice, ...]


class Encoding(NamedTuple):
    """Says how a tensor of values becomes codes."""

    rule: Rule
    # The dtype that the values are first cast to.
    wire: torch.dtype
    # Where the values lie in their full tensor.
    box: Box
    # A scale for each block that the box touches.
    scales: Tensor
    # The global scales, on the host, and which of them is this tensor's.
    factors: Tensor
    factor: int

    def within(self, box: Box) -> "Encoding":
        """Return the encoding of a part of the values."""
        index = touched(self.rule, box).within(touched(self.rule, self.box))
        return self._replace(box=box, scales=self.scales[index])


class Work(NamedTuple):
    """Some values, the box of the full tensor that is wanted of them, and room for its codes."""

    values: Tensor
    encoding: Encoding
    box: Box
    codes: Tensor | None = None


def block_of(rule: Rule, dims: int) -> tuple[int, ...]:
    return (1,) * (dims - 2) + rule.block


def touched(rule: Rule, box: Box) -> Box:
    """Return the blocks in which a box has elements."""
    sides = block_of(rule, len(box.shape))
    low = [at // side for at, side in zip(box.offset, sides, strict=True)]
    return Box.between(low, [-(-at // side) for at, side in zip(box.end, sides, strict=True)])


def packed(rule: Rule, box: Box) -> Box:
    """Return the codes of a box of whole words."""
    offset, shape = ((*each[:-1], each[-1] // rule.word) for each in box)
    return Box(offset, shape)


def largest(work: Iterable[Work], count: int) -> Tensor:
    """Return the largest magnitude under each of `count` global scales, as a float32's bits."""
    # A small result that outlived its stack would keep the host's heap from using that room again.
    found = {CPU: torch.zeros(count, dtype=torch.int32, device=CPU)}
    for stack in _stacks(work):
        maxima = stack.values.abs().flatten(1).amax(1).to(stack.first.wire).float()
        if (device := maxima.device) not in found:
            found[device] = torch.zeros(count, dtype=torch.int32, device=device)
        numbers = stack.numbers.to(device, non_blocking=True)
        found[device].scatter_reduce_(0, numbers, bits(maxima) & 0x7FFFFFFF, "amax")
    return torch.stack([each.cpu() for each in found.values()]).amax(0)


def find_scales(work: Iterable[Work]) -> None:
    """Write the scales of the blocks that each box touches, as far as its values decide them."""
    for stack in _stacks(work):
        rule, sizes = stack.first.rule, stack.values.abs()
        in_rows = sizes.amax(-3, keepdim=True) if sizes.shape[-3] > 1 else sizes
        maxima = in_rows.amax(-1, keepdim=True).to(stack.first.wire).float()
        scales = bits(rule.scales(maxima, stack.factors()))
        scales = scales.masked_fill_(~maxima.isfinite(), rule.nan)[..., 0, :, 0]
        torch._foreach_copy_([bits(chunk.scales) for chunk in stack.chunks], scales.unbind())


def encode(copies: Iterable[tuple[Tensor, Tensor, Encoding, Box]]) -> None:
    """Fill each first tensor with that box of the codes which the values and encoding give."""
    work = (
        Work(values, encoding, _unpacked(encoding.rule, box), codes)
        for codes, values, encoding, box in copies
    )
    for stack in _stacks(work):
        rule = stack.first.rule
        scales = torch.stack([bits(chunk.scales) for chunk in stack.chunks]).view(rule.scales_dtype)
        values = stack.values.to(stack.first.wire)
        codes = rule.codes(values, scales[..., None, :, None], stack.factors())
        codes = codes.contiguous().flatten(-4, -3).flatten(-2)
        if rule.word > 1:
            pairs = codes.view(torch.int16)
            codes = (pairs | pairs >> 4).to(torch.uint8)
        targets = [bits(chunk.codes) for chunk in stack.chunks if chunk.codes is not None]
        with torch.inference_mode():
            torch._foreach_copy_(targets, bits(codes.view(rule.codes_dtype)).unbind())


def _unpacked(rule: Rule, box: Box) -> Box:
    offset, shape = ((*each[:-1], each[-1] * rule.word) for each in box)
    return Box(offset, shape)


class _Chunk(NamedTuple):
    values: Tensor
    scales: Tensor
    codes: Tensor | None
    encoding: Encoding


class _Stack:
    """Alike chunks. `values` has the dims [chunk, ..., block, row, block, column]."""

    def __init__(self, chunks: Sequence[_Chunk]) -> None:
        self.chunks, self.first = chunks, chunks[0].encoding
        own = [chunk.values for chunk in chunks]
        values = (torch.stack(own) if len(own) > 1 else own[0][None]).contiguous()
        rows, columns = chunks[0].scales.shape[-2:]
        self.values = values.unflatten(-1, (columns, -1)).unflatten(-3, (rows, -1))

    @property
    def numbers(self) -> Tensor:
        return torch.tensor([chunk.encoding.factor for chunk in self.chunks], device="cpu")

    def factors(self) -> Tensor:
        if not len(factors := self.first.factors):
            return factors
        shape = (-1, *(1,) * (self.values.ndim - 1))
        return factors[self.numbers].view(shape).to(self.values.device, non_blocking=True)


def _stacks(work: Iterable[Work]) -> Iterator[_Stack]:
    waiting: dict[Hashable, list[_Chunk]] = defaultdict(list)
    for values, encoding, box, codes in work:
        limit = CPU_VALUES if values.is_cpu else GPU_VALUES
        kind = encoding.rule, encoding.wire, values.dtype, values.device
        for shape, own, blocks, words in _chunks(encoding.rule, encoding.box, box, limit):
            target = None if codes is None else _at(codes, words)
            chunks = waiting[kind, shape]
            chunks.append(_Chunk(_at(values, own), _at(encoding.scales, blocks), target, encoding))
            if (len(chunks) + 1) * math.prod(shape) > limit:
                yield _Stack(waiting.pop((kind, shape)))
    yield from map(_Stack, waiting.values())


def _at(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if index else tensor


@lru_cache(4096)
def _chunks(
    rule: Rule, held: Box, box: Box, limit: int
) -> list[tuple[tuple[int, ...], Index, Index, Index]]:
    """Return each chunk's shape, and its index in the values, the scales and the box's codes."""
    spans, room = [], limit
    sides = block_of(rule, len(box.shape))
    for dim in reversed(range(len(sides))):
        step = max(room // math.prod(sides[: dim + 1]), 1) * sides[dim]
        spans.append(list(runs(box.offset[dim], box.end[dim], sides[dim], step)))
        room //= max(stop - start for start, stop in spans[-1])
    chunks = (Box.between(*zip(*each, strict=True)) for each in itertools.product(*spans[::-1]))
    return [
        (
            chunk.shape,
            _index(chunk, held),
            _index(touched(rule, chunk), touched(rule, held)),
            _index(packed(rule, chunk), packed(rule, box)),
        )
        for chunk in chunks
    ]


def _index(inner: Box, outer: Box) -> Index:
    return () if inner == outer else inner.within(outer)


def runs(start: int, stop: int, side: int, step: int | None = None) -> Iterator[tuple[int, int]]:
    """Cut a range into the end of a block, whole blocks `step` at a time, and the start of one."""
    first = min(start + -start % side, stop)
    last = max(stop - stop % side, first)
    return itertools.pairwise(sorted({start, *range(first, last, step or stop), last, stop}))
