"""Hooks into SGLang. They do nothing unless it runs with `--custom-weight-loader kuberefit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kuberefit.wire.engine_words import ASLEEP, DRAIN, NAME

if TYPE_CHECKING:
    from kuberefit.engines.sglang import SglangEngine

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_MANAGER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_WEIGHTS = "weights"

# A scheduler has a process to itself.
_engine: SglangEngine | None = None


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks: dict[str, Callable[..., Any]] = {
        "sglang.srt.model_loader.loader._initialize_model": _initialize_model,
        f"{_SCHEDULER}.__init__": _start_scheduler,
        f"{_SCHEDULER}.get_internal_state": _internal_state,
        f"{_MANAGER}.release_memory_occupation": _release_memory,
        f"{_MANAGER}.resume_memory_occupation": _resume_memory,
        f"{_UPDATER}.end_weight_update": _end_session,
        f"{_TOKENIZER}.pause_generation": _pause,
    }
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def attach(updater: Any) -> SglangEngine:
    from sglang.srt.platforms import current_platform

    from kuberefit.engines.sglang import SglangEngine

    global _engine
    _engine = SglangEngine(updater)
    handlers = {**current_platform.get_weight_update_handlers(), NAME: _engine.handle}
    current_platform.get_weight_update_handlers = lambda: handlers
    _engine.start()
    return _engine


def _enabled() -> bool:
    from sglang.srt.runtime_context import get_model

    return NAME in (get_model().custom_weight_loader or ())


def _initialize_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    if _enabled():
        from kuberefit.engines.sglang import record_blueprint

        record_blueprint(model)
    return model


def _start_scheduler(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # Only now, since a capture or a pinning would break the recording of CUDA graphs.
    if _enabled():
        attach(self.tp_worker.model_runner.weight_updater)


def _internal_state(original: Callable[..., Any], self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is not None:
        answer.internal_state[ASLEEP] = bool(self.weight_updater.offload_tags)
    return answer


def _release_memory(original: Callable[..., Any], self: Any, request: Any) -> Any:
    if _engine is None or _WEIGHTS not in (request.tags or [_WEIGHTS]):
        return original(self, request)
    _engine.sleep()
    try:
        return original(self, request)
    finally:
        if _WEIGHTS not in self.offload_tags:
            _engine.wake()


def _resume_memory(original: Callable[..., Any], self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is not None and _WEIGHTS not in self.offload_tags:
        _engine.wake()
    return answer


def _end_session(original: Callable[..., str | None], self: Any, **kwargs: Any) -> str | None:
    if _engine is None or self.get_model() is not _engine.model:
        return original(self, **kwargs)
    return _engine.end_session(lambda: original(self, **kwargs))


async def _pause(original: Callable[..., Any], self: Any, request: Any) -> None:
    if request.control_id == DRAIN:
        if self.tokenizer_ipc_name is not None:
            raise ValueError("inFlight: Wait needs --tokenizer-worker-num 1.")
        async with self.is_pause_cond:
            self.is_pause = True
        # Each running request holds the reader's side.
        async with self.model_update_lock.writer_lock:
            pass
    await original(self, request)
