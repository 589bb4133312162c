"""Reloads modules whose post-load step replaced their parameters, as quantisation does."""

from weakref import WeakKeyDictionary

from torch import Tensor, nn

from kuberefit.accelerators import copy_all
from kuberefit.capture.recipes.pool import TensorPool
from kuberefit.engines.twin import Blueprint, TensorForm, own_parameters, stand_in
from kuberefit.errors import InstallFailed

# For each model, the host memory of its last rebuild, which the next one uses again.
_POOLS: WeakKeyDictionary[nn.Module, TensorPool] = WeakKeyDictionary()


class Rebuild:
    """Gives such modules fresh parameters in host memory, for the engine to load and process.

    `finish` then copies what came of them into the old tensors, which CUDA graphs still point to.
    """

    def __init__(self, model: nn.Module, blueprint: Blueprint) -> None:
        self._old: dict[nn.Module, dict[str, Tensor]] = {}
        pool = _POOLS.setdefault(model, TensorPool())
        for path, module in model.named_modules():
            live, wanted = own_parameters(module), blueprint(module)
            changed = [name for name in wanted if not _loads_like(live.get(name), wanted[name])]
            if changed:
                self._old[module] = _tensors(module)
            for name in changed:
                like = wanted[name]
                data = pool.empty((path, name), like.shape, like.dtype, stride=like.stride())
                # What the loader leaves out, such as padding, must not hold the last rebuild's.
                setattr(module, name, stand_in(like, data.zero_()))

    def finish(self) -> None:
        for module, old in self._old.items():
            new = _tensors(module)
            for name, tensor in old.items():
                if name not in new or (new[name].shape, new[name].dtype) != (
                    tensor.shape,
                    tensor.dtype,
                ):
                    raise InstallFailed(
                        f"The engine's post-load step did not remake {name} of "
                        f"{type(module).__name__} as it did at the start."
                    )
            copy_all([(tensor, new[name]) for name, tensor in old.items()])
            self._put_back(module)

    def abandon(self) -> None:
        for module in self._old:
            self._put_back(module)

    def _put_back(self, module: nn.Module) -> None:
        for name, tensor in self._old[module].items():
            setattr(module, name, tensor)


def _loads_like(live: Tensor | None, wanted: Tensor) -> bool:
    return (
        live is not None
        and TensorForm.of(live) == TensorForm.of(wanted)
        and isinstance(live, type(wanted))
        and hasattr(live, "weight_loader") >= hasattr(wanted, "weight_loader")
    )


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    attributes = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
    return attributes | dict(module.named_buffers(recurse=False)) | own_parameters(module)
