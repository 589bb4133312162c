"""Lets a transformers model take its checkpoint's names, which for experts are not its own.

transformers can turn the model's tensors into the checkpoint's. Tracing that shows which elements
go where, and loading is the same moves the other way.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.capture.tracing import placeholder
from kuberefit.capture.tracing.memory import flows, strided, view_of
from kuberefit.capture.tracing.trace import Trace, Untraceable
from kuberefit.geometry.box import Box
from kuberefit.geometry.catalog import Catalog
from kuberefit.geometry.view import Lattice, View, place


class _SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    # Elements of the model's tensors, by name, each paired with its place in the saved tensor.
    parts: list[tuple[str, Lattice]]
    # The model's name for it, if that is the only difference.
    renamed: str | None


class SavedNames:
    def __init__(self, model: nn.Module, state: Mapping[str, Tensor], catalog: Catalog) -> None:
        """`state` has the model's tensors. Its own state_dict() may disturb a forward pass."""
        self._saved: dict[str, _SavedTensor] = {}
        if not any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
            return
        saved = _convert(model, state)
        # A name may mean one layout in the checkpoint and another in the model, so the names that
        # only one of them has must tell which is published. A tied head can have either's.
        published = catalog.tensors.keys()
        only_saved, only_own = saved.keys() - state.keys(), state.keys() - saved.keys()
        if len(published & only_saved) >= len(published & only_own):
            self._saved = {n: own for n, own in saved.items() if own and own.renamed != n}

    def load(
        self, targets: Mapping[str, Tensor], weights: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """Copy the tensors that the model holds regrouped, and pass on the rest under its names."""
        for name, weight in weights:
            saved = self._saved.get(name)
            if saved is None or (name in targets and weight.shape != saved.shape):
                yield name, weight
            elif saved.renamed:
                yield saved.renamed, weight
            elif weight.shape != saved.shape:
                raise ValueError(f"the engine needs the shape {list(saved.shape)}")
            else:
                for own, lattice in saved.parts:
                    local, box = _held(targets[own])
                    for part in lattice.clip(box):
                        here, there = part.views(view_of(local), box.offset)
                        strided(local, here).copy_(strided(weight, there))


def _held(target: Any) -> tuple[Tensor, Box]:
    """What this rank has of a tensor."""
    if not hasattr(target, "device_mesh"):
        return target, Box.whole(target.shape)
    if any(type(p).__name__ not in ("Shard", "Replicate") for p in target.placements):
        raise ValueError(f"its tensor is placed as {target.placements}. Pass load= to Receiver")
    (chunk,) = target.__create_chunk_list__()
    return target.to_local(), Box(tuple(chunk.offsets), tuple(chunk.sizes))


def _convert(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, _SavedTensor | None]:
    trace = Trace()
    own = {n: placeholder.source(trace, n, tuple(t.shape), t.dtype) for n, t in state.items()}
    try:
        from transformers.core_model_loading import revert_weight_conversion

        with torch.inference_mode(False), torch.no_grad():
            saved = revert_weight_conversion(model, own)
    except (ImportError, NotImplementedError, Untraceable):
        return {}  # before transformers 5, or a conversion that has no reverse
    return {name: _follow(tensor) for name, tensor in saved.items()}


def _follow(tensor: Tensor) -> _SavedTensor | None:
    """None unless the tensor is only elements of the model's, moved."""
    if not isinstance(tensor, placeholder.Placeholder):
        return None
    dense = View.dense(tuple(tensor.shape))
    found = flows(tensor._area, dense)
    if not found or any(f.casts or f.source.dtype != f.source.memory.dtype for f in found):
        return None
    parts = []
    for flow in found:
        lattices = place(flow.source.view, flow.source.memory.shape, flow.target)
        if lattices is None:
            return None
        parts += [(flow.name, lattice) for lattice in lattices]
    memory, view, _ = found[0].source
    same = len(found) == 1 and view == found[0].target and memory.shape == dense.shape
    return _SavedTensor(dense.shape, parts, found[0].name if same else None)
