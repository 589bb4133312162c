"""Makes the loader for a model that is given none: its `load_weights`, or `load_state_dict`.

A transformers model takes what `from_pretrained` would, and a PEFT model also its base's names.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture import slots
from kuberefit.inference.capture.bases import local_box
from kuberefit.inference.capture.conversions import Placement, is_pretrained, placements
from kuberefit.inference.capture.names import plain_name, unwrapped
from kuberefit.inference.capture.trace import strided, view_of
from kuberefit.inference.capture.weights import Load
from kuberefit.tiles.catalog import Catalog


def default_loader(model: nn.Module, catalog: Catalog) -> Load:
    own: Load | None = getattr(model, "load_weights", None)
    if callable(own):
        return own
    model = getattr(model, "_orig_mod", model)
    _refuse_merged_adapters(model, catalog)
    inner = (m for path, m in model.named_modules() if is_pretrained(m) and not plain_name(path))
    state = {plain_name(name): tensor for name, tensor in _persistent(model)}
    bare = next(inner, None)
    return partial(_load_state, model, {} if bare is None else placements(bare, state, catalog))


def _refuse_merged_adapters(model: nn.Module, catalog: Catalog) -> None:
    merged = (name for each in model.modules() for name in vars(each).get("merged_adapters", ()))
    if (adapter := next(merged, None)) and not any("base_layer." in n for n in catalog.tensors):
        raise UnsupportedReshard(
            f"The adapter {adapter} is merged into the model's weights, so a new base would "
            "overwrite it. Call unmerge_adapter()."
        )


def _placed(
    model: nn.Module, places: Mapping[str, Placement], weights: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Copy the tensors that the model holds regrouped, and pass on the rest under its names."""
    targets = _by_any_name(dict(_persistent(model)))
    for name, weight in weights:
        copies, parts, fault = places.get(name) or Placement([name], [])
        if fault:
            raise ValueError(fault)
        yield from ((own, weight) for own in copies)
        for own, lattice in parts:
            local, box = local_box(targets[own])
            for part in lattice.clip(box):
                here, there = part.views(view_of(local), box.offset)
                strided(local, here).copy_(strided(weight, there))


def _load_state(
    model: nn.Module, places: Mapping[str, Placement], weights: Iterable[tuple[str, Tensor]]
) -> None:
    """Do what `load_state_dict` does, one tensor at a time where the model allows it."""
    weights = _placed(model, places, weights) if places else weights
    if any(map(_customises_loading, model.modules())):
        names = _by_any_name({name: name for name in model.state_dict()})
        own = {names.get(n) or names.get(unwrapped(n), n): w for n, w in weights}
        model.load_state_dict(own, strict=False)
    else:
        copy_into(model, weights)


def _by_any_name(own: dict[str, Any]) -> dict[str, Any]:
    """Add the names that a model's tensors would have with no wrappers, and with no PEFT."""
    plain = {plain_name(name): value for name, value in own.items()}
    return plain | {unwrapped(name): value for name, value in own.items()} | own


def copy_into(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Copy each tensor into the model's tensor of that name, if it has one."""
    targets = _by_any_name(dict(_persistent(model)))
    for name, weight in weights:
        target = targets[name] if name in targets else targets.get(unwrapped(name))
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
