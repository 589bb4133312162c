"""Keeps vLLM's balancer of experts in step with installs.

vLLM's loader always puts experts in their first slots, wherever the balancer has moved them since.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kuberefit.engines.vllm import releases


class ExpertSlots:
    """Routes a model's tokens to the first slots, and notes when its experts leave those.

    `balancer` returns the worker's balancer, or None if it has none.
    """

    def __init__(self, model: nn.Module, balancer: Callable[[], Any]) -> None:
        self._model, self._balancer = model, balancer
        self._watched: object = None
        # The balancer's own maps are not read for this, as they lie on a GPU that may be asleep.
        self.moved = False

    def reset(self) -> None:
        """Route to the first slots. Call it when the loader has put every expert there."""
        if (balancer := self._balancer()) is None:
            return
        for state in balancer.model_states.values():
            if any(module is state.model for module in self._model.modules()):
                slots = balancer.build_initial_global_physical_to_logical_map(
                    state.model.num_routed_experts, state.model.num_redundant_experts
                )
                layers = state.model.num_moe_layers
                releases.commit_expert_slots(state, torch.tensor(slots).repeat(layers, 1))
                self._watch(balancer)
        self.moved = False

    def _watch(self, balancer: Any) -> None:
        def note_and_rearrange(*args: Any, **kwargs: Any) -> Any:
            self.moved = True
            return rearrange(*args, **kwargs)

        if balancer is not self._watched:
            rearrange, balancer.rearrange = balancer.rearrange, note_and_rearrange
            self._watched = balancer
