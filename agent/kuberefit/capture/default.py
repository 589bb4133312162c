"""The loader for a model that is given none."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from kuberefit.capture.isolation import fsdp
from kuberefit.capture.pretrained import SavedNames
from kuberefit.capture.weights import Load
from kuberefit.geometry.catalog import Catalog

# What compiling and activation checkpointing put into names. Neither changes a tensor.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def default_loader(model: nn.Module, catalog: Catalog) -> Load:
    own: Load | None = getattr(model, "load_weights", None)
    if callable(own):
        return own
    model = getattr(model, "_orig_mod", model)
    return partial(_load_state, model, SavedNames(model, dict(_persistent(model)), catalog))


def _load_state(
    model: nn.Module, checkpoint: SavedNames, weights: Iterable[tuple[str, Tensor]]
) -> None:
    """`load_state_dict`, without holding every tensor at once where the model allows it."""
    weights = checkpoint.load(dict(_persistent(model)), weights)
    if any(map(_customises_loading, model.modules())):
        names = {_bare(name): name for name in model.state_dict()}
        model.load_state_dict({names.get(_bare(n), n): w for n, w in weights}, strict=False)
    else:
        copy_into(model, weights)


def copy_into(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Each tensor into the model's of that name, if it has one."""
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
    """This rank's part of a DTensor, and of the full tensor for it. No collective runs."""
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
        not all(map(fsdp.is_own_hook, hooks))
        or cls.load_state_dict is not nn.Module.load_state_dict
        or cls._load_from_state_dict is not nn.Module._load_from_state_dict
        or cls.set_extra_state is not nn.Module.set_extra_state
    )


def _bare(name: str) -> str:
    """A name without wrappers. `module` is DDP's only at the start."""
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    return ".".join(parts[1:] if parts[0] == "module" and len(parts) > 1 else parts)
