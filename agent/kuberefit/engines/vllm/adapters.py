"""A worker's adapters. vLLM loads each as it would from disk, and again after an eviction."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
from vllm.lora.request import LoRARequest

from kuberefit.engines.adapters import Adapter, AdapterSlots
from kuberefit.engines.vllm import releases
from kuberefit.engines.vllm.adapter_checks import AdapterChecks

# A method of the workers, which lists the adapters that they hold.
ADAPTERS = "kuberefit_adapters"
# vLLM would look for a relative path on the Hugging Face Hub.
NO_PATH = "/kuberefit"
_TRIAL_ID = 2**31 - 1


class _AdapterFiles:
    """An adapter's two files. The weights' is in memory, and goes with the process."""

    def __init__(self, adapter: Adapter) -> None:
        self._config = json.dumps(adapter.config)
        self._weights = os.fdopen(os.memfd_create("kuberefit-adapter"), "wb")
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


class VllmAdapters(AdapterSlots):
    """A request that names an installed adapter gets it, whatever number and path it has.

    `loras` is the worker's LoRA manager. Only `check` may be called from another thread.
    """

    def __init__(self, loras: Any, config: Any) -> None:
        self._loras = loras
        self._checks = AdapterChecks(loras._adapter_manager, config)
        self._saved: dict[str, _AdapterFiles] = {}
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

    def forget_slots(self) -> None:
        releases.forget_adapter_slots(self._loras._adapter_manager)

    def _read(self, request: Any) -> Any:
        self._names[request.lora_int_id] = request.lora_name
        if (saved := self._saved.get(request.lora_name)) is None:
            return self._read_from_disk(request)
        request = copy(request)
        with saved.folder() as request.lora_path:
            return self._read_from_disk(request)
