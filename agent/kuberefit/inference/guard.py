"""Keeps a model from computing while its weights are no whole version.

Each module gets a `forward` of its own that raises, and loses it again afterwards, so a healthy
model pays nothing. A hook would not do: a direct call of `forward` skips hooks, and compiled code
does not notice new ones.
"""

from typing import Any, NoReturn

from torch import nn

from kuberefit.errors import InstallFailed


class BlockedForward:
    """Stands in for a module's forward(). It has a reason for each weight set that blocks it."""

    def __init__(self, module: nn.Module) -> None:
        self.reasons: dict[str, str] = {}
        # What it has displaced among the module's own attributes, if anything.
        self.displaced = vars(module).get("forward")
        # Libraries read the signature of forward() before they call it.
        self.__wrapped__ = getattr(module, "forward", None)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InstallFailed(
            f"The model does not compute until update() has installed a version, because "
            f"{next(iter(self.reasons.values()))}."
        )


def block(model: nn.Module, weight_set: str, reason: str) -> None:
    for module in model.modules():
        if not isinstance(blocked := vars(module).get("forward"), BlockedForward):
            blocked = BlockedForward(module)
        blocked.reasons[weight_set] = reason
        vars(module)["forward"] = blocked


def unblock(model: nn.Module, weight_set: str) -> None:
    """Take back that weight set's block, also one that an earlier Receiver has left."""
    if not isinstance(vars(model).get("forward"), BlockedForward):
        return
    for module in model.modules():
        if isinstance(blocked := vars(module).get("forward"), BlockedForward):
            blocked.reasons.pop(weight_set, None)
            if blocked.reasons:
                continue
            if blocked.displaced is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = blocked.displaced
