"""Finds the slots in which a model holds tensors.

FSDP2 keeps its shards aside during a forward pass: a refit writes those, and not the gathered copy.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from kuberefit.inference.capture.trace import is_plain, plain_parts

# The attributes in which torch itself keeps a module's parameters, children and hooks.
REGISTRIES = frozenset(vars(nn.Module()))


class TensorSlot(NamedTuple):
    """A place where a module holds a tensor."""

    name: str
    # A dict, or a list.
    holder: Any
    key: Any
    tensor: Tensor
    parameter: bool

    def now(self) -> object:
        # A scripted module's holders have no `get`.
        return self.holder[self.key] if self.key in self.holder else None  # noqa: SIM401


def slots(model: nn.Module) -> Iterator[TensorSlot]:
    return slots_in(list(model.named_modules(remove_duplicate=False)))


def slots_in(modules: Sequence[tuple[str, nn.Module]]) -> Iterator[TensorSlot]:
    """Yield the slots of these modules, which come with their paths."""
    sharded = _keepers_in(module for _, module in modules)
    for path, module in modules:
        keepers, state = sharded.get(module, {}), vars(module)
        parameters = module._parameters
        for holder in (parameters, module._buffers, state):
            for key, value in list(holder.items()):
                if (holder is state and key in REGISTRIES) or not isinstance(value, Tensor):
                    continue
                name = f"{path}.{key}" if path else key
                if keeper := keepers.get(key):
                    yield TensorSlot(
                        name, vars(keeper), "sharded_param", keeper.sharded_param, True
                    )
                else:
                    yield TensorSlot(name, holder, key, value, holder is parameters)


def saved_buffers(model: nn.Module) -> set[str]:
    """Return the names of the buffers that a checkpoint of the model has."""
    return {
        f"{path}.{key}" if path else key
        for path, module in model.named_modules(remove_duplicate=False)
        for key, _ in module._buffers.items()
        if key not in module._non_persistent_buffers_set
    }


def fits(new: object, old: Tensor) -> bool:
    return isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype)


def layout_of(tensor: Tensor) -> tuple[object, ...]:
    """Return a tensor's storage, then its address and form in TensorFingerprint's order."""
    if not is_plain(tensor):
        parts = [part for part in plain_parts(tensor) if is_plain(part)]
        return tuple(item for part in parts for item in layout_of(part)) or (id(tensor),)
    storage = tensor.untyped_storage()
    return storage._cdata, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def parameter_groups(model: nn.Module) -> list[Any]:
    return _groups_in(model.modules())


def _groups_in(modules: Iterable[nn.Module]) -> list[Any]:
    groups: list[Any] = []
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            from torch.distributed._composable_state import _get_module_state

            # A shadow's modules have the class, but no state. Older torch has a single group.
            state = _get_module_state(module)
            one = vars(state).get("_fsdp_param_group") if state else None
            groups += getattr(state, "_fsdp_param_groups", [one] if one else [])
    return groups


def fsdp_keepers(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """Find, by module and name, the object whose `sharded_param` is that parameter's shard."""
    return _keepers_in(model.modules())


def _keepers_in(modules: Iterable[nn.Module]) -> dict[nn.Module, dict[str, Any]]:
    found: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
    for keeper in (each for group in _groups_in(modules) for each in group.fsdp_params):
        where = keeper._module_info
        found[where.module][where.param_name] = keeper
        for module, name in zip(where.shared_modules, where.shared_param_names, strict=True):
            found[module][name] = keeper
    return dict(found)


def is_own_hook(hook: Any) -> bool:
    """Whether it is one of FSDP2's load_state_dict hooks, which only put the shards in place."""
    function = getattr(hook, "hook", hook)
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp._fully")
