"""Makes the loader for a model that is given none: its `load_weights`, or `load_state_dict`.

A transformers model may hold its tensors in another form than its checkpoint, and can convert only
towards the checkpoint. Tracing that shows which elements go where, and loading reverses it.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kuberefit.inference.capture import placeholder, slots
from kuberefit.inference.capture.trace import Trace, Untraceable, flows, strided, view_of
from kuberefit.inference.capture.weights import Load
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.views import Lattice, View, place

# What compiling and activation checkpointing put into names. Neither changes a tensor.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def default_loader(model: nn.Module, catalog: Catalog) -> Load:
    own: Load | None = getattr(model, "load_weights", None)
    if callable(own):
        return own
    model = getattr(model, "_orig_mod", model)
    return partial(_load_state, model, _SavedNames(model, dict(_persistent(model)), catalog))


class _SavedTensor(NamedTuple):
    shape: tuple[int, ...]
    # Elements of the model's tensors, by name, each paired with its place in the saved tensor.
    parts: list[tuple[str, Lattice]]
    # The model's name for it, if that is the only difference.
    renamed: str | None


class _SavedNames:
    """Maps a transformers checkpoint's tensors to the model's own."""

    def __init__(self, model: nn.Module, state: Mapping[str, Tensor], catalog: Catalog) -> None:
        """Use `state` for the model's tensors, as state_dict() may disturb a forward pass."""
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
                    local, box = _local_box(targets[own])
                    for part in lattice.clip(box):
                        here, there = part.views(view_of(local), box.offset)
                        strided(local, here).copy_(strided(weight, there))


def _local_box(target: Any) -> tuple[Tensor, Box]:
    """Return this rank's part of a tensor, and its box in the full one."""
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
    """Find which of the model's elements make up a saved tensor. None if it is computed."""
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


def _load_state(
    model: nn.Module, checkpoint: _SavedNames, weights: Iterable[tuple[str, Tensor]]
) -> None:
    """Do what `load_state_dict` does, one tensor at a time where the model allows it."""
    weights = checkpoint.load(dict(_persistent(model)), weights)
    if any(map(_customises_loading, model.modules())):
        names = {_bare(name): name for name in model.state_dict()}
        model.load_state_dict({names.get(_bare(n), n): w for n, w in weights}, strict=False)
    else:
        copy_into(model, weights)


def copy_into(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Copy each tensor into the model's tensor of that name, if it has one."""
    targets = dict(_persistent(model))
    bare = {_bare(name): target for name, target in targets.items()}
    for name, weight in weights:
        target = targets[name] if name in targets else bare.get(_bare(name))
        if target is None:
            continue
        if target.ndim == 0 and weight.shape == (1,):
            weight = weight[0]
        if weight.shape != target.shape:
            raise ValueError(f"the engine needs the shape {list(target.shape)}")
        if hasattr(target, "device_mesh"):
            target, weight = _local(target, weight)
        target.copy_(weight)


def _local(target: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return this rank's part of a DTensor, and of the full tensor for it. No collective runs."""
    from torch.distributed.tensor import distribute_tensor

    part = distribute_tensor(weight, target.device_mesh, target.placements, src_data_rank=None)
    return target.to_local(), part.to_local()


def _persistent(model: nn.Module) -> Iterable[tuple[str, Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}" if path else name, tensor


def _customises_loading(module: nn.Module) -> bool:
    cls = type(module)
    hooks = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    return bool(
        not all(map(slots.is_own_hook, hooks))
        or cls.load_state_dict is not nn.Module.load_state_dict
        or cls._load_from_state_dict is not nn.Module._load_from_state_dict
        or cls.set_extra_state is not nn.Module.set_extra_state
    )


def _bare(name: str) -> str:
    """Strip the wrappers from a name. `module` is DDP's only at the start."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    return ".".join(parts[1:] if parts[0] == "module" and len(parts) > 1 else parts)
