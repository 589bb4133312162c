"""Keeps a model from computing while its weights are no whole version.

Each module gets a `forward` of its own that raises, and loses it again afterwards, so a healthy
model pays nothing. A hook would not do: a direct call of `forward` skips hooks, and compiled code
does not notice new ones.
"""

from typing import Any

from torch import nn

from kuberefit.errors import InstallFailed

# A blocked module also has its stand-in under this name, since its owner may wrap `forward`.
_BLOCKED = "_kuberefit_blocked"


class BlockedForward:
    """Stands in for a module's forward(). It has a reason for each weight set that blocks it."""

    def __init__(self, module: nn.Module) -> None:
        self.reasons: dict[str, str] = {}
        # What it has displaced among the module's own attributes, if anything.
        self.displaced = vars(module).get("forward")
        # Libraries read the signature of forward() before they call it.
        self.__wrapped__: Any = getattr(module, "forward", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for reason in self.reasons.values():
            raise InstallFailed(
                f"The model does not compute until update() has installed a version, because "
                f"{reason}."
            )
        return self.__wrapped__(*args, **kwargs)


def block(model: nn.Module, weight_set: str, reason: str) -> None:
    for module in model.modules():
        if _BLOCKED not in (state := vars(module)):
            state[_BLOCKED] = state["forward"] = BlockedForward(module)
        state[_BLOCKED].reasons[weight_set] = reason


def unblock(model: nn.Module, weight_set: str) -> None:
    """Take back that weight set's block, also one that an earlier Receiver has left."""
    for state in map(vars, model.modules() if _BLOCKED in vars(model) else ()):
        if _BLOCKED not in state:
            continue
        blocked: BlockedForward = state[_BLOCKED]
        blocked.reasons.pop(weight_set, None)
        if blocked.reasons:
            continue
        del state[_BLOCKED]
        if state.get("forward") is blocked:
            del state["forward"]
            if blocked.displaced is not None:
                state["forward"] = blocked.displaced


def own_forward(module: nn.Module) -> Any:
    """Return the module's forward(), past any block."""
    return vars(module)[_BLOCKED].__wrapped__ if _BLOCKED in vars(module) else module.forward
