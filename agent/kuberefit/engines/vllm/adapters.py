"""Checks adapters, loads them into vLLM's workers, and names them in its HTTP server.

vLLM loads each as it would from disk, and again after an eviction. Its own route for naming one is
not used, since that would also let any client load adapters from the server's disk.
"""

import json
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
from torch import Tensor
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import PPMissingLayer

from kuberefit.engines.adapters import MERGE, Adapter, AdapterSlots
from kuberefit.engines.bases import EngineBase, LinearPart
from kuberefit.engines.vllm import releases
from kuberefit.engines.vllm_requests import NO_PATH, REMOVE
from kuberefit.errors import UnsupportedReshard
from kuberefit.inference.capture.names import PREFIX
from kuberefit.tiles.host import memory_file

_FACTOR = re.compile(r"\.(lora_[AB]\.weight|lora_embedding_[AB])$")

# A method of the workers, which lists the adapters that they hold.
ADAPTERS = "kuberefit_adapters"
_TRIAL_ID = 2**31 - 1


class VllmAdapters(AdapterSlots):
    """Serves an installed adapter to each request that names it, whatever its number and path.

    `loras` is the worker's LoRA manager. Only `check` may be called from another thread.
    """

    def __init__(self, loras: Any, config: Any) -> None:
        self._loras = loras
        self._checks = _AdapterChecks(loras._adapter_manager, config)
        self.base = _Base(loras._adapter_manager)
        followed = {"use_rslora", "rank_pattern", "alpha_pattern"}
        self.settings = tuple(followed.difference(releases.ignored_adapter_settings()))
        self._saved: dict[str, _AdapterFiles] = {}
        self.has_unloaded = False
        # vLLM's caches know an adapter only by the number in its requests.
        self._names: dict[int, str] = {}
        self._read_from_disk, loras._load_adapter = loras._load_adapter, self._read

    @property
    def names(self) -> list[str]:
        return list(self._saved)

    def check(self, adapter: Adapter) -> None:
        self._checks.check(adapter)

    def load(self, adapter: Adapter) -> None:
        old, self._saved[adapter.name] = self._saved.get(adapter.name), _AdapterFiles(adapter)
        if old is not None:
            old.close()
        numbers = [number for number, name in self._names.items() if name == adapter.name]
        for number in numbers:
            self._loras.remove_adapter(number)
        # An error must come now. In the middle of a step it would end the engine.
        self._loras.add_adapter(LoRARequest(adapter.name, max(numbers, default=_TRIAL_ID), NO_PATH))
        self._loras.remove_adapter(_TRIAL_ID)
        self._names.pop(_TRIAL_ID, None)
        self.forget_slots()

    def unload(self, name: str) -> None:
        if (saved := self._saved.pop(name, None)) is None:
            return
        saved.close()
        for number in [number for number, known in self._names.items() if known == name]:
            self._loras.remove_adapter(number)
            del self._names[number]
        self.has_unloaded = True
        self.forget_slots()

    def forget_slots(self) -> None:
        releases.forget_adapter_slots(self._loras._adapter_manager)

    def _read(self, request: Any) -> Any:
        self._names[request.lora_int_id] = request.lora_name
        if (saved := self._saved.get(request.lora_name)) is None:
            return self._read_from_disk(request)
        request = copy(request)
        with saved.folder() as request.lora_path:
            return self._read_from_disk(request)


class _Base(EngineBase):
    """The layers that vLLM's LoRA manager has wrapped."""

    def __init__(self, manager: Any) -> None:
        self._model, self._renames = manager.model, releases.adapter_renames(manager.model)
        self._layers: dict[str, LinearPart] = {}
        for path, module in manager.modules.items():
            if isinstance(layer := module.base_layer, LinearBase):
                whole = self._layers[path] = LinearPart(layer, None, module.tp_rank, module.tp_size)
                parts = manager.packed_modules.get(path, ())
                if len(parts) == len(getattr(layer, "output_sizes", ())):
                    self._layers |= {name: whole._replace(part=n) for n, name in enumerate(parts)}

    def linear(self, path: str) -> LinearPart | None:
        own, _ = parse_fine_tuned_lora_name(f"{PREFIX}{path}.lora_A.weight", self._renames)
        return self._layers.get(own)

    def parameters(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters())


class _AdapterFiles:
    """An adapter's two files. That of the weights is in memory, and ends with the process."""

    def __init__(self, adapter: Adapter) -> None:
        self._config = json.dumps(adapter.config)
        self._weights = os.fdopen(memory_file("kuberefit-adapter"), "wb")
        self._weights.write(safetensors.torch.save(adapter.tensors))
        self._weights.flush()

    @contextmanager
    def folder(self) -> Iterator[str]:
        with TemporaryDirectory(prefix="kuberefit-") as folder:
            Path(folder, "adapter_config.json").write_text(self._config)
            weights = f"/proc/self/fd/{self._weights.fileno()}"
            Path(folder, "adapter_model.safetensors").symlink_to(weights)
            yield folder

    def close(self) -> None:
        self._weights.close()


def name_adapters(models: Any) -> None:
    """Have the HTTP server's `models` follow the workers' adapters, as those come and go."""
    client = models.engine_client
    call: Callable[..., Awaitable[Any]] = client.collective_rpc

    def unname(names: Iterable[str]) -> None:
        for name in names:
            if getattr(models.lora_requests.get(name), "lora_path", "") == NO_PATH:
                del models.lora_requests[name]

    async def call_and_name(method: Any, *args: Any, **kwargs: Any) -> Any:
        if method == REMOVE:
            unname(*kwargs.get("args") or [()])
        try:
            return await call(method, *args, **kwargs)
        finally:
            # A session that fails for one weight set may still have installed another.
            if method == "finish_weight_update":
                held = set.intersection(*map(set, await call(ADAPTERS)))
                unname(models.lora_requests.keys() - held)
                for name in sorted(held - models.lora_requests.keys()):
                    number = models.lora_id_counter.inc(1)
                    models.lora_requests[name] = LoRARequest(name, number, NO_PATH)

    client.collective_rpc = call_and_name


class _Refusal(Exception):
    """Why an adapter is refused. Its text ends a sentence that begins with the adapter's name."""


class _AdapterChecks:
    """Checks adapters against the layers at the start, as a refit may be taking those apart."""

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
        if modules := settings.get("modules_to_save"):
            raise _Refusal(f"has modules_to_save={modules!r}, which this vLLM lacks. {MERGE}")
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
