"""Hooks into SGLang's scheduler, and into its tokenizer process, which takes the requests.

Every SGLang process loads them, so they import little, and do nothing unless the server has
found a job, or runs with `--custom-weight-loader kuberefit`. A framework that starts the server
before its job gives `JOINS_ON_CALL` in that flag, and names the job in a later request.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kuberefit.engines import configs, labels
from kuberefit.engines.server import Server, ending_a_command, finds_a_job
from kuberefit.engines.sglang import answers, caches, releases, requests
from kuberefit.errors import RefitError
from kuberefit.net import ASLEEP, JOINS_ON_CALL, NAME, WHOLE

if TYPE_CHECKING:
    from kuberefit.engines.sglang.plugin import SglangEngine

Hook = Callable[..., Any]

_WEIGHTS = "weights"
# Where else SGLang takes weights from, beside the disk.
_SOURCES = "tensor", "distributed", "ipc"

# A scheduler has a process to itself.
_engine: SglangEngine | None = None
_drafts: list[Any] = []
# The targets of hooks that this release lacks. That is an error only once refits are asked for.
_missing: list[str] = []
# In the tokenizer process. An event loop keeps no reference to its tasks.
_unloading: set[asyncio.Task[None]] = set()

# Fields of the scheduler's internal state.
_ADAPTERS = "kuberefit_adapters"
_ADAPTER_VERSIONS = "kuberefit_adapter_versions"
_WHY_HALF_WRITTEN = "kuberefit_why_half_written"
_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_RUST = (
    "SGLang's Rust server cannot follow a job. Unset SGLANG_RUST_SERVER, or to take no refits, "
    "leave kuberefit out of SGLANG_PLUGINS."
)


def hooks() -> dict[str, Hook]:
    updates = releases.updates_class()
    sessions: dict[str, Hook] = {
        f"{updates}.begin_weight_update": _begin_session,
        f"{updates}.plugin_weight_update": _update_in_session,
        f"{releases.UPDATER}.end_weight_update": _process,
        f"{updates}.end_weight_update": _end_session,
    }
    relabel = f"{releases.SCHEDULER}.record_weight_version_change"
    return {
        "sglang.srt.server_args.ServerArgs.check_server_args": _check_arguments,
        "sglang.srt.model_loader.loader._initialize_model": _initialize_model,
        "sglang.srt.model_executor.model_runner.ModelRunner.load_model": _load_model,
        f"{releases.SCHEDULER}.__init__": _start_scheduler,
        f"{releases.SCHEDULER}.get_internal_state": _internal_state,
        f"{releases.SCHEDULER}.unload_lora_adapter": _unload_adapter,
        f"{releases.SCHEDULER}.process_input_requests": _take_requests,
        f"{releases.SCHEDULER}._add_request_to_queue": _queue_request,
        f"{releases.SCHEDULER}.continue_generation": _continue,
        f"{releases.SCHEDULER}.attach_hicache_storage_wrapped": _attach_store,
        f"{updates}.check_weights": _check_weights,
        f"{updates}.update_weights_from_disk": _install,
        **{f"{updates}.update_weights_from_{source}": _load_otherwise for source in _SOURCES},
        f"{updates}.release_memory_occupation": _release_memory,
        f"{updates}.resume_memory_occupation": _resume_memory,
        **(sessions if releases.has_sessions() else {}),
        **({relabel: _relabel} if releases.find(relabel) else {}),
        f"{_TOKENIZER}.__init__": _start_tokenizer,
        f"{_TOKENIZER}._wait_one_response": _answer,
        f"{_TOKENIZER}.update_weights_from_disk": _update,
        f"{_TOKENIZER}._update_model_path_info": _note_path,
    }


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for target, hook in hooks().items():
        if releases.find(target) is None:
            _missing.append(target)
        else:
            HookRegistry.register(target, hook, HookType.AROUND)


def attach(scheduler: Any, drafts: Sequence[Any]) -> SglangEngine:
    from sglang.srt.platforms import current_platform

    from kuberefit.engines.sglang.plugin import SglangEngine

    global _engine
    _engine = SglangEngine(scheduler, drafts)
    if releases.has_sessions():
        handlers = {**current_platform.get_weight_update_handlers(), NAME: _engine.handle}
        current_platform.get_weight_update_handlers = lambda: handlers
    if not _joins_on_call():
        _engine.start()
    return _engine


def _enabled() -> bool:
    """Whether refits are asked for. Raises if they are and this release cannot take them."""
    try:
        loaders = releases.setting("custom_weight_loader")
    except Exception:  # Tools build SGLang's models with no server's settings.
        return False
    if not {NAME, JOINS_ON_CALL}.intersection(loaders or ()) and Server.inherited() is None:
        return False
    _check_release()
    return True


def _joins_on_call() -> bool:
    return JOINS_ON_CALL in (releases.setting("custom_weight_loader") or ())


def _check_release() -> None:
    releases.check()
    if _missing:
        raise RefitError(
            f"kuberefit works with SGLang {releases.OLDEST} to {releases.NEWEST}, and this one "
            f"has no {_missing[0]}."
        )


def _check_arguments(original: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Switch the plugin on, in the process that is about to start all the others."""
    answer = original(self, *args, **kwargs)
    flagged = NAME in (self.custom_weight_loader or ())
    command = sys.argv[1:2] == ["serve"] or sys.argv[0].endswith("launch_server.py")
    Server.forget()
    if flagged or (command and finds_a_job()):
        with ending_a_command(command):
            _check_release()
            # With both, a caller can install through SGLang's routes. The server then leaves
            # installs to that caller, unless the job's spec names its engine.
            by_hand = flagged and releases.takes_updates_over_http(self)
            in_rust = releases.serves_from_rust()
            if in_rust and not by_hand:
                raise RefitError(_RUST)
            Server.prepare(self.port, follows=not by_hand, listens=not in_rust)
    return answer


def _initialize_model(original: Hook, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    if enabled := _enabled():
        configs.remember(model_config.hf_config)
    model = original(model_config, *args, **kwargs)
    if enabled:
        from kuberefit.engines.sglang import blueprints

        blueprints.record(model)
    return model


def _load_model(original: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _enabled():
        releases.check_parallelism()
        caches.check()
        # Each kind of speculation keeps its runners in a place of its own.
        if self.is_draft_worker:
            _drafts.append(self)
    return original(self, *args, **kwargs)


def _start_scheduler(original: Hook, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # Only now, since a capture or a pinning would break the recording of CUDA graphs.
    if _enabled():
        attach(self, _drafts)


def _internal_state(original: Hook, self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is not None:
        answer.internal_state.update(
            {
                ASLEEP: bool(releases.released_memory(self)),
                WHOLE: _engine.whole,
                _ADAPTERS: _engine.adapter_ids,
                _ADAPTER_VERSIONS: dict(_engine.adapter_versions),
                _WHY_HALF_WRITTEN: _engine.why_half_written(),
            }
        )
    return answer


def _relabel(original: Hook, self: Any, new_version: str | None) -> None:
    if _engine is not None and new_version is not None:
        new_version = labels.with_adapters(new_version, _engine.adapter_versions)
    original(self, new_version)


def _unload_adapter(original: Hook, self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is not None:
        _engine.lose_adapter(request.lora_id)
    return answer


def _take_requests(original: Hook, self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    # The batch that had the last install has been passed on by now, so no stage waits for this one.
    if _engine is not None and batch:
        _engine.collect_stage_outcomes()
    return original(self, batch, *args, **kwargs)


def _queue_request(original: Hook, self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    reason = ""
    if _engine is not None:
        _engine.caches.give_key(request)
        reason = _engine.why_refused(request)
    if not (reason and requests.refuse(self, request, reason)):
        original(self, request, *args, **kwargs)


def _continue(original: Hook, self: Any, request: Any) -> Any:
    if _engine is not None:
        if _engine.why_not_serving():
            requests.abort_all(self)
        _engine.end_requests_for_withdrawn_adapters()
    return original(self, request)


def _attach_store(original: Hook, self: Any, request: Any) -> Any:
    from sglang.srt.managers.io_struct import AttachHiCacheStorageReqOutput

    if _engine is not None:
        try:
            caches.check_new_store()
        except RefitError as error:
            return AttachHiCacheStorageReqOutput(success=False, message=str(error))
    return original(self, request)


def _check_weights(original: Hook, self: Any, request: Any) -> Any:
    if _engine is not None and request.action == "reset_tensors":  # It fills them with noise.
        _engine.forget_models()
    return original(self, request)


def _load_otherwise(original: Hook, self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is not None and answer.success:
        _engine.note_other_load()
    elif _engine is not None:
        _engine.forget()  # It may have written a part, or gone back to its own checkpoint.
    return answer


def _install(original: Hook, self: Any, request: Any) -> Any:
    if request.load_format != NAME:
        return _load_otherwise(original, self, request)
    from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqOutput

    error = f"SGLang takes no refits. Start it with --custom-weight-loader {NAME}."
    fields = request.manifest or {}
    if _engine is not None and "join" in fields and _joins_on_call():
        error = _engine.join(**fields["join"])
    elif _engine is not None:
        error = _engine.install(
            fields, flush_cache=request.flush_cache, label=request.weight_version
        )
    return UpdateWeightFromDiskReqOutput(success=not error, message=error or "Success.")


def _release_memory(original: Hook, self: Any, request: Any) -> Any:
    if _engine is None or _WEIGHTS not in (request.tags or [_WEIGHTS]):
        return original(self, request)
    arguments = releases.server_args()
    _engine.sleep(
        discards=arguments.enable_memory_saver and not arguments.enable_weights_cpu_backup
    )
    try:
        return original(self, request)
    finally:
        if _WEIGHTS not in self.offload_tags:
            _engine.wake()


def _resume_memory(original: Hook, self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is not None and _WEIGHTS not in self.offload_tags:
        _engine.wake()
    return answer


def _begin_session(original: Hook, self: Any, request: Any) -> Any:
    if _engine is None or request.selector == "draft":
        return original(self, request)
    return _engine.begin_session(lambda: original(self, request))


def _update_in_session(original: Hook, self: Any, request: Any) -> Any:
    if request.handler != NAME:
        return _load_otherwise(original, self, request)
    answer = original(self, request)
    if _engine is not None and not answer.success:
        _engine.fail_session()  # Another rank has failed, or the cache was not flushed.
    return answer


def _process(original: Hook, self: Any, **kwargs: Any) -> Any:
    if _engine is None or self.get_model() is not _engine.model:
        return original(self, **kwargs)
    return _engine.process(lambda: original(self, **kwargs))


def _end_session(original: Hook, self: Any, request: Any) -> Any:
    answer = original(self, request)
    if _engine is None:
        return answer
    if reason := _engine.end_session("" if answer.success else answer.message):
        return type(answer)(success=False, message=reason)
    return answer


# In the tokenizer process


def _start_tokenizer(original: Hook, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not _enabled():
        return
    if releases.setting("load_format") == "dummy":
        requests.skip_warm_up_requests()
    if releases.server_args().enable_lora or releases.server_args().lora_paths:
        self.kuberefit_adapter_versions = {}
    from kuberefit.engines.sglang.server import take_calls

    take_calls(self)


async def _update(original: Hook, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    answer = await original(self, request, *args, **kwargs)
    if request.load_format != NAME or not answer[0]:
        return answer
    state = (await self.get_internal_state())[0]
    if hasattr(self, "kuberefit_adapter_versions"):
        self.kuberefit_adapter_versions = state[_ADAPTER_VERSIONS]
    for name, known in self.lora_registry.get_all_adapters().items():
        if known.lora_path == f"{NAME}:{name}" and known.lora_id != state[_ADAPTERS].get(name):
            await self.lora_registry.unregister(name)
            # Its count of requests goes once those have ended, which takes the end of this pause.
            task = asyncio.create_task(self.lora_registry.wait_for_unload(known.lora_id))
            _unloading.add(task)
            task.add_done_callback(_unloading.discard)
    for name, lora_id in state[_ADAPTERS].items():
        if name not in self.lora_registry.get_all_adapters():
            from kuberefit.engines.sglang.adapters import reference

            await self.lora_registry.register(reference(name, lora_id))
        # Once it is unloaded, SGLang must not look for it on disk.
        self.lora_ref_cache.pop(name, None)
    return (False, reason, 0) if (reason := state[_WHY_HALF_WRITTEN]) else answer


def _answer(original: Hook, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(self, request, *args, **kwargs)
    if not hasattr(self, "kuberefit_adapter_versions"):
        return own
    return answers.labelled(own, request.lora_path, lambda: self.kuberefit_adapter_versions)


def _note_path(original: Hook, self: Any, path: str, load_format: str) -> None:
    """Keep SGLang from renaming the model after a path, as it does on an update from disk."""
    if load_format != NAME:
        original(self, path, load_format)
