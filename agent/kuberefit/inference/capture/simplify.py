"""Rewrites the steps of a trace that only look like computing, as the copies and fills they are.

These are `fill_(weight.item())`, a copy of `zeros_like(weight)` or of a zeroed source, and what a
loader works out only to check it. The result holds as long as the loader is not run for them.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch

from kuberefit.inference.capture.trace import Area, Effect, Memory, MemoryKind, TracedStep, lossless
from kuberefit.tiles.views import unfilled

aten = torch.ops.aten
_ZEROS = (aten.zeros_like.default, aten.new_zeros.default)


def simplified(steps: Sequence[TracedStep], kept: Iterable[Area], asks: bool) -> list[TracedStep]:
    """Return the steps. `kept` is what the loader holds on to, and `asks` keeps its questions."""
    zeros: dict[Memory, Area] = {}
    numbers: dict[Memory, Area] = {}
    rewritten, released = [], set[Memory]()
    for step in steps:
        if step.effect is Effect.COPY and step.writes[0].memory.kind is MemoryKind.MODEL:
            memory = step.reads[0].memory
            if (memory in zeros or memory in numbers) and (plain := _plain(step, zeros, numbers)):
                released.add(memory)
                step = plain
        elif step.effect is Effect.ASK and not asks:
            released.update(memories(step.reads))
            continue
        else:
            for area in step.writes:
                zeros.pop(area.memory, None)
            func = step.call and step.call.func
            if func in _ZEROS or (step.effect is Effect.FILL and is_zero(step.value)):
                (area,) = step.results or step.writes
                zeros |= {} if area.memory.kind is MemoryKind.MODEL else {area.memory: area}
            elif func is aten._local_scalar_dense.default and step.results:
                numbers[step.results[0].memory] = step.reads[0]
        rewritten.append(step)
    return _without_unneeded(rewritten, released, set(memories(kept))) if released else rewritten


def is_zero(value: complex) -> bool:
    return value == 0 and not str(value).startswith("-")


def memories(areas: Iterable[Area]) -> Iterator[Memory]:
    """Yield the memories of these areas, and those of which they are lazy copies."""
    for area in areas:
        yield area.memory
        yield from memories(parent for _, parent in area.memory.parts)


def _plain(
    copy: TracedStep, zeros: dict[Memory, Area], numbers: dict[Memory, Area]
) -> TracedStep | None:
    (source,), (target,) = copy.reads, copy.writes
    if zeroed := zeros.get(source.memory):
        known = not (source.view.empty or zeroed.view.empty or "e8m0" in str(target.dtype))
        if known and not unfilled(source.bytes, [zeroed.bytes]):
            return TracedStep(Effect.FILL, (), copy.writes)
        return None
    element = numbers[source.memory]
    # A fill raises for a number that is out of range, where a copy does not.
    rounds = element.dtype == torch.float32 and target.dtype == torch.bfloat16
    viewed = source.memory.written or source.dtype != source.memory.dtype
    if (
        viewed
        or not element.memory.sources
        or not (rounds or lossless(element.dtype, target.dtype))
    ):
        return None
    shape = target.view.shape
    spread = element.view._replace(shape=shape, strides=(0,) * len(shape))
    return copy._replace(reads=(element._replace(view=spread),))


def _without_unneeded(
    steps: list[TracedStep], released: set[Memory], needed: set[Memory]
) -> list[TracedStep]:
    """Drop the steps whose results only a step that is gone has read."""
    left = []
    for step in reversed(steps):
        made = [area.memory for area in (*step.writes, *step.results)]
        in_model = any(memory.kind is MemoryKind.MODEL for memory in made)
        if in_model or released.isdisjoint(made) or not needed.isdisjoint(made):
            needed.update(memories(step.reads))
            left.append(step)
        else:
            released.update(memories(step.reads))
    return left[::-1]
