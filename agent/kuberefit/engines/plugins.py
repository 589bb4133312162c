"""The entry points. Engines call them in every process, in use or not, so they import little."""

import sys
from contextlib import suppress
from functools import wraps
from typing import Any

_VLLM_BACKENDS = {
    "WeightTransferEngineFactory": ("kuberefit.engines.vllm", "Plugin"),
    "WeightTransferTrainerFactory": ("kuberefit.frameworks.vllm", "TrainerEngine"),
}


def register_vllm() -> None:
    """Register our backends by name only, so that an old vLLM is refused when one is chosen."""
    try:
        from vllm.distributed.weight_transfer import factory
    except ImportError:
        return
    for kind, backend in _VLLM_BACKENDS.items():
        if hasattr(factory, kind):
            with suppress(ValueError):  # It is registered already.
                getattr(factory, kind).register_engine("kuberefit", *backend)
    # Only a process that is to be an HTTP server has imported this.
    serving = sys.modules.get("vllm.entrypoints.openai.models.serving")
    if models := getattr(serving, "OpenAIServingModels", None):
        models.__init__ = _naming_adapters(models.__init__)


def register_sglang() -> None:
    from kuberefit.engines.sglang.hooks import register

    register()


def _naming_adapters(init: Any) -> Any:
    @wraps(init)
    def init_and_name(models: Any, *args: Any, **kwargs: Any) -> None:
        init(models, *args, **kwargs)
        config = getattr(getattr(models, "engine_client", None), "vllm_config", None)
        backend = getattr(getattr(config, "weight_transfer_config", None), "backend", None)
        if backend == "kuberefit" and getattr(config, "lora_config", None):
            from kuberefit.engines.vllm.adapters import name_adapters

            name_adapters(models)

    return init_and_name
