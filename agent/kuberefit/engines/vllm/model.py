"""One of vLLM's workers as a receiver: its target model, its draft and its adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from vllm.config import vllm as vllm_config
from vllm.distributed import get_pp_group
from vllm.lora.layers import BaseLayerWithLoRA

from kuberefit.engines.base import Engine
from kuberefit.engines.twin import substituted
from kuberefit.engines.vllm import releases
from kuberefit.engines.vllm.adapters import MERGE, VllmAdapters
from kuberefit.engines.vllm.loader import OnAnotherStage, VllmDraft, VllmModel
from kuberefit.errors import UnsupportedReshard
from kuberefit.net.protocol import DRAFT_SET


class VllmEngine(VllmModel, Engine):
    """`runner` is the worker's model runner, which has the draft, the adapters and the balancer."""

    def __init__(
        self, model: nn.Module, config: Any, device: torch.device, runner: Any = None
    ) -> None:
        load_config = config.load_config
        loaded = load_config.load_format != "dummy"
        super().__init__(
            model, config, config.model_config, load_config, device, initial_weights=loaded
        )
        self.balancer = lambda: getattr(runner, "eplb_state", None)
        loras = getattr(runner, "lora_manager", None)
        self._adapters = None if loras is None else VllmAdapters(loras, config)
        self._draft = None
        if config.speculative_config is not None:
            last = get_pp_group().is_last_rank
            if (draft := releases.draft_model(runner) if last else OnAnotherStage()) is not None:
                self._draft = VllmDraft(draft, model, config, device)
                self._draft.balancer = self.balancer

    @property
    def adapter_names(self) -> list[str]:
        return [] if self._adapters is None else self._adapters.names

    def forget_adapter_slots(self) -> None:
        if self._adapters is not None:
            self._adapters.forget_slots()

    def adapters(self) -> VllmAdapters:
        if self._adapters is None:
            raise UnsupportedReshard(
                f"vLLM serves adapters only with --enable-lora. Start it so, or else: {MERGE}"
            )
        return self._adapters

    def draft(self) -> VllmDraft:
        if self._draft is None:
            raise UnsupportedReshard(
                f"vLLM has no draft model for the weight set {DRAFT_SET}. Start it with a "
                "--speculative-config that has one, or give the Publisher another name=."
            )
        if setting := releases.setting_against_draft_refits(self._config.speculative_config):
            raise UnsupportedReshard(
                f"With {setting}, vLLM's draft is not as its loader has left it, and cannot be "
                "refitted. Take that out of --speculative-config."
            )
        return self._draft

    def substitute(self, module: nn.Module) -> nn.Module:
        """vLLM wraps layers for LoRA after it has loaded them, and that changes their names."""
        inner: nn.Module = module.base_layer if isinstance(module, BaseLayerWithLoRA) else module
        return inner

    def connect(self, *, group: str, rank: int, world_size: int, control: str) -> None:
        # Loaders may read this global, and the worker saves and restores it around its own steps.
        # A capture that did the same from its thread would unset it in the middle of one.
        vllm_config._current_vllm_config = self._config
        super().connect(group=group, rank=rank, world_size=world_size, control=control)

    @contextmanager
    def reloading(self) -> Iterator[None]:
        with substituted(self.model, self.substitute), super().reloading():
            yield
        releases.restore_logit_order(self.model)
