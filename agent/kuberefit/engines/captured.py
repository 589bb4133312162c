"""Sorts a capture by the tensor that it writes, so that one parameter can be loaded alone."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kuberefit.inference.capture.recipe import Fetch
from kuberefit.inference.capture.slots import slots
from kuberefit.inference.capture.traced import Traced
from kuberefit.inference.layouts.spans import BITS, Span, laid_over
from kuberefit.kernels.tiles import Ints
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog


class _Read(NamedTuple):
    """The cached copies from one box of a source into one tensor. They hold no values."""

    name: str
    box: Box
    dtype: torch.dtype
    copies: list[tuple[Tensor, Tensor]]


@dataclass(eq=False)
class Written:
    """A tensor of the twin, and what the loader writes into it."""

    tensor: Tensor
    recipe: Traced
    catalog: Catalog
    # The sources of its cached copies, as an ordered set.
    sources: dict[str, None] = field(default_factory=dict)
    fills: list[tuple[Tensor, complex]] = field(default_factory=list)
    # Whether the loader does more with it than to copy and to fill.
    is_rerun: bool = False

    @cached_property
    def span(self) -> Span:
        return Span.of(self.tensor)

    @property
    def outline(self) -> Hashable:
        """What tells it from a tensor of the same form with other padding."""
        needs = self.recipe.needs
        return frozenset(Counter(box.shape for n in self.sources for box in needs[n]).items())

    def relocated(self, view: Tensor, memory: Tensor) -> Tensor:
        """Return that view of the twin's tensor, in other memory that has the tensor's bytes."""
        return laid_over(memory, view, int(view.storage_offset()) * view.itemsize - self.span.start)

    def write_constants(self, data: Tensor) -> None:
        for view, value in self.fills:
            self.relocated(view, data).fill_(value)

    def load(self, data: Tensor, fetch: Fetch) -> None:
        """Do its cached copies and its fills, into a tensor of the same form."""
        for name, box, dtype, copies in self._reads:
            (view, source), *others = copies
            whole = source.is_contiguous() and source.numel() == box.volume
            into = None
            if whole and not others and dtype == source.dtype == view.dtype:
                with suppress(RuntimeError):  # Its strides may allow no such view.
                    into = self.relocated(view, data).view(box.shape)
            if into is not None:
                fetch(name, box, into)
                continue
            fetch(name, box, values := torch.empty(box.shape, dtype=dtype, device=data.device))
            for view, source in copies:
                self.relocated(view, data).copy_(laid_over(values, source, Span.of(source).start))
        self.write_constants(data)

    def indices(self, dense: Tensor) -> list[Ints]:
        """Return the indices that the copies reach along each axis of `dense`, a view of it."""
        views = [view for read in self._reads for view, _ in read.copies]
        if sum(view.nbytes for view in views) >= dense.nbytes:
            return [np.arange(length) for length in dense.shape]
        mask = torch.zeros(dense.shape, dtype=BITS[dense.itemsize], device=dense.device)
        for view in views:
            self.relocated(view, mask).view(BITS[view.itemsize]).fill_(1)
        mask, axes = mask[..., None].bool(), range(dense.ndim + 1)
        along = (mask.any([other for other in axes if other != axis]) for axis in axes[:-1])
        return [np.flatnonzero(each.cpu().numpy()) for each in along]

    @cached_property
    def _reads(self) -> list[_Read]:
        reads = []
        for name in self.sources:
            dtype = getattr(torch, self.catalog.tensors[name].dtype)
            for box in self.recipe.needs[name]:
                data = torch.empty(box.shape, dtype=dtype, device="meta")
                copies = [
                    (view, source)
                    for view, source in self.recipe.copies(name, box, data)
                    if isinstance(view, Tensor) and self.span.holds(Span.of(view))
                ]
                if copies:
                    reads.append(_Read(name, box, dtype, copies))
        return reads


class Captured:
    """The twin's tensors that the loader touches, by their names and by their memory."""

    def __init__(self, recipe: Traced, twin: nn.Module, catalog: Catalog) -> None:
        self.recipe, self.stable_scales = recipe, catalog.stable_scales
        unique: dict[int, Written] = {}
        self._by_storage: dict[int, list[Written]] = defaultdict(list)
        found = {}
        for slot in slots(twin):
            if slot.parameter or slot.name in recipe.sources:
                if id(slot.tensor) not in unique:
                    unique[id(slot.tensor)] = written = Written(slot.tensor, recipe, catalog)
                    self._by_storage[written.span.storage].append(written)
                found[slot.name] = unique[id(slot.tensor)]
        for name, sources in recipe.sources.items():
            found[name].sources.update(dict.fromkeys(sources.cached))
        for view, value in recipe.fills():
            for written in self.under(view):
                written.fills.append((view, value))
        rerun = {name for part in recipe.reruns for name in (*part.reads, *part.writes)}
        # Patches would undo a fill that lies over a copy. A buffer's fills are done each time.
        masked = (name for name, sources in recipe.sources.items() if sources.masked)
        rerun.update(name for name in masked if isinstance(found[name].tensor, nn.Parameter))
        for name in found.keys() & rerun:
            found[name].is_rerun = True
        self.tensors = {n: w for n, w in found.items() if w.sources or w.fills or w.is_rerun}

    def under(self, view: Tensor) -> Iterator[Written]:
        """Yield the tensors of which that is a view."""
        span = Span.of(view)
        return (each for each in self._by_storage.get(span.storage, ()) if each.span.holds(span))
