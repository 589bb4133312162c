"""An engine under FSDP2, whose modules hold gathered parameters after a forward pass.

A refit writes the shards, which FSDP2 keeps aside meanwhile, and drops the gathered copies.
"""

from collections import defaultdict
from typing import Any

from torch import nn


def parameter_groups(model: nn.Module) -> list[Any]:
    groups: list[Any] = []
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            from torch.distributed._composable_state import _get_module_state

            # A shadow's modules have the class, but no state. Older torch has a single group.
            state = _get_module_state(module)
            one = vars(state).get("_fsdp_param_group") if state else None
            groups += getattr(state, "_fsdp_param_groups", [one] if one else [])
    return groups


def keepers(model: nn.Module) -> dict[nn.Module, dict[str, Any]]:
    """For each module and name, the object whose `sharded_param` is that parameter's shard."""
    found: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
    for keeper in (each for group in parameter_groups(model) for each in group.fsdp_params):
        where = keeper._module_info
        found[where.module][where.param_name] = keeper
        for module, name in zip(where.shared_modules, where.shared_param_names, strict=True):
            found[module][name] = keeper
    return dict(found)


def is_own_hook(hook: Any) -> bool:
    """FSDP2's hooks around load_state_dict only put the shards in place."""
    function = getattr(hook, "hook", hook)
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp._fully")
