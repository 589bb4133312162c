"""Refuses the adapters of which vLLM would drop a part, or compute something else than PEFT."""

import re
from typing import Any

from torch import Tensor
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import PPMissingLayer

from kuberefit.engines.adapters import Adapter
from kuberefit.engines.vllm import releases
from kuberefit.errors import UnsupportedReshard

MERGE = "Leave out adapter= to have Publisher merge it."
_FACTOR = re.compile(r"\.(lora_[AB]\.weight|lora_embedding_[AB])$")
# PEFT's settings that change what an adapter computes, and that some releases do not even read.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)


class _Refusal(Exception):
    """The rest of a sentence that begins with the adapter, and the way out."""


class AdapterChecks:
    """Notes the model's layers at the start, since a refit takes them apart on another thread."""

    def __init__(self, manager: Any, config: Any) -> None:
        self._config = config
        self._renames = releases.adapter_renames(manager.model)
        self._other_stages = tuple(
            f"{path}."
            for path, module in manager.model.named_modules(remove_duplicate=False)
            if isinstance(module, PPMissingLayer)
        )
        # The modules that take an adapter, each with its inputs and outputs where those are known.
        self._sizes: dict[str, tuple[int | None, int | None]] = {}
        for path, module in manager.modules.items():
            layer = module.base_layer
            linear = isinstance(layer, LinearBase)
            inputs, outputs = (layer.input_size, layer.output_size) if linear else (None, None)
            if parts := manager.packed_modules.get(path):
                self._sizes |= dict.fromkeys(parts, (inputs, None))
            elif path.endswith(".experts"):  # PEFT nests the adapters of their two parameters.
                self._sizes |= dict.fromkeys([path, f"{path}.base_layer"], (None, None))
            else:
                # With fewer KV heads than ranks, vLLM counts each copy as outputs.
                fused = len(getattr(layer, "output_sizes", ())) > 1
                self._sizes[path] = inputs, None if fused else outputs

    def check(self, adapter: Adapter) -> None:
        try:
            self._check_server(adapter.name)
            self._check_settings(adapter.config)
            for name, tensor in adapter.tensors.items():
                self._check_tensor(name, tensor)
        except _Refusal as refusal:
            raise UnsupportedReshard(f"The adapter {adapter.name} {refusal}") from None

    def _check_server(self, name: str) -> None:
        if name == self._config.model_config.served_model_name:
            raise _Refusal("has the name of vLLM's base model. Give its Publisher another name=.")
        if self._config.parallel_config._api_process_count > 1:
            raise _Refusal(
                "would be known to only one of vLLM's API servers. "
                "Start vLLM with --api-server-count 1."
            )

    def _check_settings(self, settings: dict[str, Any]) -> None:
        for key in (*_UNSUPPORTED, *releases.ignored_adapter_settings()):
            if settings.get(key):
                raise _Refusal(f"has {key}={settings[key]!r}, which this vLLM lacks. {MERGE}")
        if (bias := settings.get("bias", "none")) != "none":
            raise _Refusal(f"has bias={bias!r}, which this vLLM lacks. {MERGE}")
        rank = max([settings.get("r", 0), *(settings.get("rank_pattern") or {}).values()])
        if rank > (limit := self._config.lora_config.max_lora_rank):
            raise _Refusal(
                f"has the rank {rank}, and vLLM's slots have {limit}. Raise --max-lora-rank."
            )
        try:
            PEFTHelper.from_dict(settings).validate_legal(self._config.lora_config)
        except ValueError as error:
            raise _Refusal(f"is refused by vLLM: {str(error).rstrip('.')}. {MERGE}") from error

    def _check_tensor(self, name: str, tensor: Tensor) -> None:
        if not _FACTOR.search(name):
            raise _Refusal(f"has {name}, which is no LoRA matrix. {MERGE}")
        path, is_first = parse_fine_tuned_lora_name(name, self._renames)
        if f"{path}.".startswith(self._other_stages):
            return
        if path not in self._sizes:
            raise _Refusal(
                f"has {name}, and vLLM would apply none to {path}. If the model has that module, "
                f"name it in --lora-target-modules. Otherwise: {MERGE}"
            )
        inputs, outputs = self._sizes[path]
        wanted, found = (inputs, tensor.shape[-1]) if is_first else (outputs, tensor.shape[0])
        if wanted not in (None, found):
            raise _Refusal(
                f"has {name} of the shape {list(tensor.shape)}, and vLLM's layer has {wanted} "
                f"{'inputs' if is_first else 'outputs'}. Train it on the model that vLLM serves."
            )
