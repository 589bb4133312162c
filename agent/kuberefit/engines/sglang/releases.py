"""Hides the differences between SGLang's releases, which it detects and does not look up.

The entry point imports this in every process, so it imports SGLang only when it is called.
"""

import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from inspect import signature
from typing import Any

from kuberefit.engines.releases import SUPPORTED, check_release
from kuberefit.errors import RefitError

OLDEST, NEWEST = SUPPORTED["sglang"]

SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATERS = "sglang.srt.model_executor.model_runner_components.weight_updater"
UPDATER = f"{_UPDATERS}.WeightUpdater"
_LOADERS = "sglang.srt.model_loader.loader"
_CONTEXT = "sglang.srt.runtime_context"
# What a build from source calls itself when it finds no tag.
_UNTAGGED = "0.0.0"


@cache
def _find_in_loaders(name: str) -> Any:
    """Resolve a name once, for use in each pause, where a failed import would take too long."""
    return find(f"{_LOADERS}.{name}")


def find(path: str) -> Any:
    """Resolve a dotted name, or return None if this release has nothing of that name."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def check() -> None:
    from sglang.version import __version__

    if not __version__.startswith(_UNTAGGED):
        check_release("SGLang", __version__, OLDEST, NEWEST)


# Settings


def server_args() -> Any:
    get = find(f"{_CONTEXT}.get_server_args")
    return (get or find("sglang.srt.server_args.get_global_server_args"))()


def setting(name: str, *default: Any) -> Any:
    """Return a setting in effect. From 0.5.17, those are kept apart from the given arguments."""
    for group in ("model", "serving", "parallel", "memory", "disagg", "mm"):
        if get := find(f"{_CONTEXT}.get_{group}"):
            with suppress(AttributeError, ValueError):
                return getattr(get(), name)
    return getattr(server_args(), name, *default)


def check_parallelism() -> None:
    """Refuse ranks that do not install together. Before 1.0, dp_size also counts attention's."""
    if setting("dp_size") > 1 and not setting("enable_dp_attention", False):
        raise RefitError(
            "SGLang has no plugin updates for data-parallel replicas in one server. "
            "Run a server for each replica."
        )
    groups = max(setting("dp_size"), setting("attn_dp_size", 1))
    if groups > 1 and setting("enable_dp_attention_local_control_broadcast", False):
        raise RefitError(
            "With --enable-dp-attention-local-control-broadcast, each of SGLang's attention groups "
            "would install alone, though they share their other layers. Start it without that "
            "flag, or the one that implies it."
        )


def serves_from_rust() -> bool:
    """Whether the server has no tokenizer manager, as it may from 1.0."""
    variable = getattr(find("sglang.srt.environ.envs"), "SGLANG_RUST_SERVER", None)
    return variable is not None and bool(variable.get())


def takes_updates_over_http(arguments: Any) -> bool:
    """Whether anybody can use the routes for pauses and updates. From 1.0 that takes a key."""
    key = arguments.admin_api_key or os.environ.get("SGLANG_ADMIN_API_KEY")
    return bool(key) or not has_sessions()


# The scheduler


def updates_class() -> str:
    """Name the class that answers requests about weights. In 0.5.12 that is the scheduler."""
    return _MANAGER if find(_MANAGER) else SCHEDULER


def released_memory(scheduler: Any) -> set[str]:
    tags: set[str] = getattr(scheduler, "weight_updater", scheduler).offload_tags
    return tags


def has_sessions() -> bool:
    """Whether a plugin can take part in SGLang's sessions for updates, as from 1.0."""
    return find(f"{_MANAGER}.plugin_weight_update") is not None


def gather(scheduler: Any, outcome: Any) -> list[Any]:
    """Gather from the ranks that answer a request together. Pipeline stages take turns."""
    import torch.distributed as dist

    communication = "sglang.srt.distributed.communication_op"
    if among_ranks := find(f"{communication}.control_request_all_gather_object"):
        return list(among_ranks(outcome))
    outcomes = [None] * dist.get_world_size(scheduler.tp_cpu_group)
    dist.all_gather_object(outcomes, outcome, scheduler.tp_cpu_group)
    return outcomes


def flush_cache(scheduler: Any) -> bool:
    """Flush the cache. Before 0.5.21 SGLang refuses while requests wait, so those are hidden."""
    if "ignore_waiting" in signature(scheduler.is_fully_idle).parameters:
        return bool(scheduler.flush_cache(empty_cache=False))
    waiting, scheduler.waiting_queue = scheduler.waiting_queue, []
    try:
        return bool(scheduler.flush_cache(empty_cache=False))
    finally:
        scheduler.waiting_queue = waiting


def drop_embeddings() -> None:
    """Empty the cache of encoded images, which has moved between modules."""
    for module in ("mm_schedule", "mm_utils"):
        embeddings = getattr(
            sys.modules.get(f"sglang.srt.managers.{module}"), "embedding_cache", None
        )
        if embeddings is not None:
            embeddings.clear()


def label(scheduler: Any, version: str | None) -> None:
    """Tell the scheduler the model's label, which it keeps from 0.5.19. None is the same one."""
    if hasattr(scheduler, "record_weight_version_change"):
        scheduler.record_weight_version_change(new_version=version or setting("weight_version"))


# Reloading


def objection(runner: Any) -> str | None:
    """Return SGLang's own reason, from 0.5.17, why that model's weights must not change."""
    updater: Any = getattr(runner, "weight_updater", None)
    reason: str | None = None
    if hasattr(updater, "load_rejection"):
        reason = updater.load_rejection("A refit")
    elif ask := find(f"{_UPDATERS}._unsupported_derived_weight_cache_error"):
        reason = ask(runner.model) if signature(ask).parameters else ask()
    return reason


def weight_scope(runner: Any) -> AbstractContextManager[None]:
    scope: AbstractContextManager[None] = getattr(runner, "weight_update_scope", nullcontext)()
    return scope


@contextmanager
def reloading(runner: Any) -> Iterator[None]:
    """Run SGLang's steps before and after a load. Before 0.5.21 we must do them ourselves."""
    updater: Any = getattr(runner, "weight_updater", None)
    if hasattr(updater, "begin_weight_update"):
        updater.begin_weight_update()
        yield
        if error := updater.end_weight_update(run_post_load=True):
            raise RuntimeError(error)
        return
    for module in runner.model.modules():
        scheme: Any = vars(module).get("scheme")
        if hasattr(scheme, "restore_weights_before_loading"):
            scheme.restore_weights_before_loading(module)
    yield
    _process(runner)


def quantises_in_its_loader(model: Any) -> bool:
    """Whether the loader itself quantises, as with --load-format flash_rl."""
    return bool(_find_in_loaders("QuantizedRLModelLoader").is_reload_scenario(model))


def finish_steps(model: Any) -> None:
    """Do what SGLang does for the whole model after its modules' steps, as from 1.0."""
    if finish := _find_in_loaders("finalize_gfx115_weight_padding"):
        finish(model)


def _process(runner: Any) -> None:
    import torch
    from sglang.srt.model_loader.loader import device_loading_context

    model = runner.model
    if hasattr(model, "post_load_weights"):
        model.post_load_weights()
    for module in () if quantises_in_its_loader(model) else list(model.modules()):
        if method := getattr(module, "quant_method", None):
            with device_loading_context(module, torch.device(runner.device)):
                method.process_weights_after_loading(module)


# Adapters


def free_slot(pool: Any, lora_id: str) -> None:
    """Remove an unloaded adapter from the device's pool, where it stays before 0.5.16."""
    from sglang.srt.lora.mem_pool import EMPTY_SLOT

    if lora_id in pool.uid_to_buffer_id:
        pool.buffer_id_to_uid[pool.uid_to_buffer_id.pop(lora_id)] = EMPTY_SLOT
        pool.eviction_policy.remove(lora_id)
