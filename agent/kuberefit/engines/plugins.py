"""The entry points. Engines call them in every process, in use or not, so they import little."""

import os
import sys
from contextlib import suppress
from functools import wraps
from typing import Any

from kuberefit.engines import configs, vllm_labels
from kuberefit.engines.server import finds_a_job

_VLLM_BACKENDS = {
    "WeightTransferEngineFactory": ("kuberefit.engines.vllm", "Plugin"),
    "WeightTransferTrainerFactory": ("kuberefit.frameworks.vllm", "TrainerEngine"),
}
_PREFIX, _RAY_PREFIXES = "KUBEREFIT_", "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


def register_vllm() -> None:
    """Register our backends by name only, so that an old vLLM is refused when one is chosen."""
    try:
        from vllm.distributed.weight_transfer import factory
    except ImportError:
        return
    _forward_variables_to_ray()
    for kind, backend in _VLLM_BACKENDS.items():
        if hasattr(factory, kind):
            with suppress(ValueError):  # It is registered already.
                getattr(factory, kind).register_engine("kuberefit", *backend)
    # Only a process that is to be an HTTP server has imported this.
    serving = sys.modules.get("vllm.entrypoints.openai.models.serving")
    if models := getattr(serving, "OpenAIServingModels", None):
        models.__init__ = _extending_the_server(models.__init__)
    if "vllm.engine.arg_utils" in sys.modules:
        from kuberefit.engines import vllm_server

        vllm_server.register(serves=serving is not None)
        vllm_labels.narrow_in_answers()
    if workers := sys.modules.get("vllm.v1.worker.worker_base"):
        workers.WorkerBase.__init__ = _remembering_configs(workers.WorkerBase.__init__)
    # A process that has read an engine's arguments may go on to run its core, or to fork it.
    if sys.modules.keys() & {"vllm.v1.engine.core", "vllm.engine.arg_utils"}:
        from vllm.v1.engine.core import EngineCore

        # Plugins may be loaded within a core's __init__, which calls this afterwards.
        EngineCore._initialize_kv_caches = _gating_requests(EngineCore._initialize_kv_caches)


def register_sglang() -> None:
    from kuberefit.engines.sglang.hooks import register

    register()


def _forward_variables_to_ray() -> None:
    """Have vLLM give our variables to the data-parallel engines that it starts on Ray."""
    prefixes = [*filter(None, os.environ.get(_RAY_PREFIXES, "").split(","))]
    in_use = finds_a_job() or any(name.startswith(_PREFIX) for name in os.environ)
    if in_use and _PREFIX not in prefixes:
        os.environ[_RAY_PREFIXES] = ",".join([*prefixes, _PREFIX])


def _takes_refits(config: Any) -> bool:
    return getattr(getattr(config, "weight_transfer_config", None), "backend", None) == "kuberefit"


def _extending_the_server(init: Any) -> Any:
    @wraps(init)
    def init_and_extend(models: Any, *args: Any, **kwargs: Any) -> None:
        init(models, *args, **kwargs)
        config: Any = getattr(getattr(models, "engine_client", None), "vllm_config", None)
        if not _takes_refits(config):
            return
        if config.parallel_config.data_parallel_size > 1:
            from kuberefit.engines.vllm_requests import ask_every_engine

            ask_every_engine(models.engine_client)
        if config.lora_config:
            from kuberefit.engines.vllm.adapters import name_adapters

            name_adapters(models)

    return init_and_extend


def _remembering_configs(init: Any) -> Any:
    @wraps(init)
    def init_and_remember(worker: Any, *args: Any, **kwargs: Any) -> None:
        init(worker, *args, **kwargs)
        config = worker.vllm_config
        if _takes_refits(config):
            from kuberefit.engines import vllm_caches

            vllm_caches.check(config)
        # verl's workers take refits with no backend set.
        if _takes_refits(config) or "VERL_REPLICA_RANK" in os.environ:
            draft = getattr(config.speculative_config, "draft_model_config", None)
            for model in filter(None, (config.model_config, draft)):
                configs.remember(model.hf_config)

    return init_and_remember


def _gating_requests(initialize: Any) -> Any:
    @wraps(initialize)
    def gate_and_initialize(core: Any, *args: Any, **kwargs: Any) -> Any:
        # A process that is also a trainer has registered twice.
        if _takes_refits(core.vllm_config) and not hasattr(core, "_kuberefit_gate"):
            from kuberefit.engines.vllm_caches import CoreCaches
            from kuberefit.engines.vllm_requests import RequestGate

            core._kuberefit_gate = RequestGate(core)
            CoreCaches(core)
            if core.vllm_config.lora_config:
                vllm_labels.send_from(core)
        return initialize(core, *args, **kwargs)

    return gate_and_initialize
