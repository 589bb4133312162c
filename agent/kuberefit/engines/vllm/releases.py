"""Hides the differences between vLLM's releases, which it detects and does not look up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed.eplb import eplb_state
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.lora.peft_helper import PEFTHelper
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import reload, utils, weight_utils
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info


def route_updates(worker: Any, backend: Any) -> None:
    """Have the worker leave a whole update to its backend, as it does from 0.25.

    In 0.24 it would take the model apart when a session starts, before a version is at hand.
    Its own sessions then never open, and the backend finishes without one.
    """
    if not hasattr(WeightTransferEngine, "start_weight_update"):
        worker.start_weight_update = lambda is_checkpoint_format=True: None
        worker.update_weights = backend.update_weights


def dev_routers() -> list[Callable[[Any], None]]:
    """List the functions that add dev mode's routes to an app. The second was split off in 0.32."""
    from vllm.entrypoints.serve import register_vllm_dev_api_routers

    with suppress(ModuleNotFoundError):
        from vllm.entrypoints.rl.factories import register_rl_api_routers

        return [register_vllm_dev_api_routers, register_rl_api_routers]
    return [register_vllm_dev_api_routers]


def reloads_in_place(model: nn.Module) -> bool:
    """Whether vLLM reloads in place: from 0.35, but not with LoRA or online quantisation."""
    check = getattr(getattr(reload, "direct", None), "reloads_directly", None)
    return check is not None and bool(check(model))


def only_reloads_whole(config: Any) -> bool:
    """Whether the parameters are offloaded or wrapped, which only vLLM's own reload allows for."""
    offload = config.offload_config
    offloads = offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
    return bool(offloads or config.model_config.quantization == "torchao")


def pass_steps_on(model: nn.Module) -> None:
    """Have the wrapper that LoRA puts on experts' methods run their post-load step, as 0.35's does.

    Older releases would leave reloaded experts unpacked.
    """
    for module in model.modules():
        wrapper: Any = getattr(module, "quant_method", None)
        inner = getattr(wrapper, "old_quant_method", None)
        if inner is not None and "process_weights_after_loading" not in vars(type(wrapper)):
            wrapper.process_weights_after_loading = inner.process_weights_after_loading


def start_reload(model: nn.Module) -> None:
    for module in model.modules():
        if validate := getattr(type(module), "validate_weight_reload", None):  # From 0.35.
            validate(module)
    getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)
    # In place, 0.35 leaves the mark by which a step has renamed a parameter, and the next step
    # would not find its input.
    for module in model.modules():
        for name in get_layerwise_info(module).restore_metadata[0]:
            marks = getattr(module._parameters.get(name), "__dict__", {})
            if "runtime_name" in marks:
                marks["runtime_name"] = name
    # From 0.35 vLLM checks the names that its loader returns, and most copies bypass the loader.
    # The capture has checked every element instead.
    vars(model)["_loaded_params"] = None


def finish_reload(model: nn.Module, model_config: Any, device: torch.device) -> None:
    if hasattr(reload, "finish_reload"):
        reload.finish_reload(model, model_config, device)
        return
    reload.finalize_layerwise_reload(model, model_config)
    _run_last_hooks(model)


def run_model_hooks(model: nn.Module, model_config: Any, device: torch.device) -> None:
    """Run what a cold load runs after the quantisation methods' steps."""
    if hasattr(weight_utils, "finalize_model_weights"):
        weight_utils.finalize_model_weights(model, device)
        return
    for module in model.modules():
        hook = getattr(module, "process_weights_after_loading", None)
        if hook and isinstance(module, (AttentionLayerBase, MMEncoderAttention)):
            hook(model_config.dtype)
    _run_last_hooks(model)


def _run_last_hooks(model: nn.Module) -> None:
    """Run the hooks that, before 0.34, only a cold load does."""
    fused: Any = getattr(utils, "HpcModule", ())
    for module in model.modules():
        if isinstance(module, fused):
            module.process_weights_after_loading(model)
    if last_step := getattr(model, "process_weights_after_loading", None):
        last_step()


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Undo what a reload does, before 0.26, to buffers that are not in a checkpoint.

    It makes them persistent, fills any beside a parameter with garbage, and loses late ones.
    """
    if hasattr(get_layerwise_info(model), "kernel_non_persistent_buffers"):
        yield
        return
    before = [(m, dict(m._buffers), set(m._non_persistent_buffers_set)) for m in model.modules()]
    for module, buffers, computed in before:
        _, recorded = get_layerwise_info(module).restore_metadata
        for name in computed & recorded.keys():
            if (live := buffers.get(name)) is not None:
                recorded[name] = live.detach()
    try:
        yield
    finally:
        for module, buffers, computed in before:
            module._buffers.update(buffers | module._buffers)
            module._non_persistent_buffers_set.update(computed)


def unused_weights(model: nn.Module) -> Callable[[str], bool]:
    """Return a test for the names that a cold load keeps from the model's loader, from 0.32."""
    return getattr(model, "is_unused_checkpoint_weight", None) or (lambda name: False)


def preserved_parameters(model_config: Any) -> Sequence[str]:
    """List patterns of the parameters that outlive a sleep, from 0.31."""
    return getattr(model_config, "sleep_preserve_parameter_names", ())


def commit_expert_slots(state: Any, slots: Tensor) -> None:
    """Set which expert is in each slot, by a function until 0.34, and then by a method."""
    owner = type(state) if hasattr(state, "_commit_eplb_maps") else eplb_state
    owner._commit_eplb_maps(state, slots)


def draft_model(runner: Any) -> nn.Module | None:
    """Find the runner's draft model, for which it has a method from 0.26."""
    if hasattr(runner, "get_draft_model"):
        model = runner.get_draft_model()
    else:
        drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
        model = getattr(drafter, "model", None)
        model = getattr(model, "unwrap", lambda: model)()  # Out of its CUDA graphs.
    return model if isinstance(model, nn.Module) else None


def setting_against_draft_refits(speculation: Any) -> str | None:
    """Name a setting that quantises a borrowed head or frees most of the draft, if one is set."""
    settings = "draft_lm_head_quantization", "prefill_context_kv_only"
    return next((name for name in settings if getattr(speculation, name, None)), None)


def adapter_renames(model: nn.Module) -> Any:
    """Return the model's renames without the fusing of layers that its mapper has from 0.25."""
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    for method in ("get_rename_mapper", "get_unstacked_mapper"):
        if hasattr(mapper, method):
            return getattr(mapper, method)()
    return mapper


def ignored_adapter_settings() -> tuple[str, ...]:
    """List the settings that vLLM ignores: before 0.32, all modules share one alpha and rank."""
    return () if hasattr(PEFTHelper, "get_rank_and_scaling") else ("alpha_pattern", "rank_pattern")


def forget_adapter_slots(manager: Any) -> None:
    """Have vLLM look up adapters' slots again, which older releases do only for a new batch."""
    manager._last_mapping = None


def restore_logit_order(model: nn.Module) -> None:
    """Rewrite LoRA's logit mapping, which a sleep discards and only some releases make again."""
    for module in model.modules():
        if isinstance(module, LogitsProcessorWithLoRA) and module.sharded_to_full_mapping:
            module.sharded_to_full_mapping_gpu.copy_(torch.tensor(module.sharded_to_full_mapping))
