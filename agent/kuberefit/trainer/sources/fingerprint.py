"""Tells at little cost that a rank's weights lie where they lay at the last publish.

A wrong "yes" would publish from stale addresses, so anything unusual gives "no", and the weights
are then read in full. Both checks use map(), as Python's loops are several times slower.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain, compress
from operator import is_, is_not, itemgetter
from typing import Any

from torch import Tensor, nn

from kuberefit.tiles.tensors import TensorFingerprint
from kuberefit.trainer.sources.shard import Shard

_PLAIN = {Tensor, nn.Parameter}
_CONTAINERS = itemgetter(
    "_parameters",
    "_buffers",
    "_modules",
    "_non_persistent_buffers_set",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
)
_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")


class WeightsFingerprint:
    """The names of some weights, their local tensors, and where those lie in the full ones."""

    def __init__(self, names: Sequence[str], tensors: Sequence[Tensor], places: object) -> None:
        self._names, self._places = list(names), places
        self._tensors = TensorFingerprint.of(tensors)

    @classmethod
    def at(cls, names: Sequence[str], values: Sequence[Any]) -> WeightsFingerprint | None:
        """Take a fingerprint, or return None unless each value is a tensor, DTensor or Shard."""
        found = _local_tensors(values)
        if found is None or any(hasattr(value, "ds_tensor") for value in values):
            return None
        return cls(names, *found)

    def matches(self, names: Sequence[str], values: Sequence[Any]) -> bool:
        if names != self._names or (found := _local_tensors(values)) is None:
            return False
        tensors, places = found
        try:
            return places == self._places and self._tensors.matches(tensors)
        except RuntimeError:  # A sparse tensor has no address.
            return False


def _local_tensors(values: Sequence[Any]) -> tuple[Sequence[Tensor], object] | None:
    """Return the local tensors, and what places each in its full tensor, if all are plain."""
    if set(map(type, values)) <= _PLAIN:
        return values, None
    tensors: list[Tensor] = []
    places: list[object] = []
    for value in values:
        if isinstance(value, Shard):
            tensors.append(value.tensor)
            places.append((value.offset, value.shape))
        else:
            tensors.append(getattr(value, "_local_tensor", value))
            places.append(getattr(value, "_spec", None))
    return (tensors, places) if set(map(type, tensors)) <= _PLAIN else None


class StateDictCache:
    """Gives a module's state dict again without a walk, for as long as its tree is the same."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        self._modules = [module for _, module in modules]
        self._kinds = list(map(type, self._modules))
        self._states = list(map(vars, self._modules))
        self._containers = list(chain.from_iterable(map(_CONTAINERS, self._states)))
        self._empty = [each for each in self._containers if not each]
        self._filled = [each for each in self._containers if each]
        self._sizes = list(map(len, chain(self._states, self._filled)))
        self._keys = list(chain.from_iterable(self._filled))
        self._parents = [module._modules for module in self._modules if module._modules]
        self._children = list(chain.from_iterable(map(dict.values, self._parents)))
        self._hooked = [(path, module) for path, module in modules if module._state_dict_pre_hooks]
        self._holders: list[dict[str, Any]] = [
            h for m in self._modules for h in (m._parameters, m._buffers) if h
        ]
        slots = [
            (f"{path}.{name}" if path else name, tensor, name in module._non_persistent_buffers_set)
            for path, module in modules
            for name, tensor in chain(module._parameters.items(), module._buffers.items())
        ]
        self._present = [tensor is not None for _, tensor, _ in slots]
        self._saved = [tensor is not None and not unsaved for _, tensor, unsaved in slots]
        self.names = [name for name, _, _ in compress(slots, self._saved)]

    @classmethod
    def of(cls, model: nn.Module, state: Mapping[str, Any]) -> StateDictCache | None:
        """Make a cache, or return None unless `state` is just what the model's modules hold."""
        modules = list(model.named_modules(remove_duplicate=False))
        if any(_customises_saving(module) for _, module in modules):
            return None
        listing = cls(modules)
        values = listing.values(model) if listing.names == list(state) else None
        return listing if values is not None and all(map(is_, values, state.values())) else None

    def values(self, model: nn.Module) -> list[Any] | None:
        """Return the tensors in the order of `names`, or None if more than those has changed."""
        if model is not self._modules[0] or not self._same_tree():
            return None
        for path, module in self._hooked:  # This is how FSDP2 puts its shards back.
            for hook in module._state_dict_pre_hooks.values():
                hook(module, path and f"{path}.", True)
        values = list(chain.from_iterable(map(dict.values, self._holders)))
        present = list(map(is_not, values, [None] * len(values)))
        return list(compress(values, self._saved)) if present == self._present else None

    def _same_tree(self) -> bool:
        containers = chain.from_iterable(map(_CONTAINERS, self._states))
        children = chain.from_iterable(map(dict.values, self._parents))
        return (
            list(map(len, chain(self._states, self._filled))) == self._sizes
            and all(map(is_, containers, self._containers))
            and not any(self._empty)
            and list(chain.from_iterable(self._filled)) == self._keys
            and all(map(is_, children, self._children))
            and list(map(type, self._modules)) == self._kinds
        )


def _customises_saving(module: nn.Module) -> bool:
    return bool(module._state_dict_hooks) or any(
        name in vars(module) or getattr(type(module), name) is not getattr(nn.Module, name)
        for name in _SAVING
    )
