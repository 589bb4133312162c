"""Hooks into the process of SGLang's that takes requests, and knows adapters by name."""

from collections.abc import Callable
from typing import Any

from kuberefit.engines.sglang.releases import setting
from kuberefit.net.protocol import DRAIN, NAME

# Fields of the scheduler's internal state.
ADAPTERS = "kuberefit_adapters"
WHY_PAUSED = "kuberefit_why_paused"

_TOKENIZER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_ONE_WORKER = "inFlight: Wait needs --tokenizer-worker-num 1."


async def _pause(original: Callable[..., Any], self: Any, request: Any) -> None:
    if getattr(request, "control_id", None) == DRAIN and not await _drain(self):
        raise ValueError(_ONE_WORKER)
    await original(self, request)


async def _update(
    original: Callable[..., Any], self: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    if request.load_format == DRAIN:
        return (True, "Success.", 0) if await _drain(self) else (False, _ONE_WORKER, 0)
    answer = await original(self, request, *args, **kwargs)
    if request.load_format != NAME or not answer[0]:
        return answer
    state = (await self.get_internal_state())[0]
    for name, lora_id in state[ADAPTERS].items():
        if name not in self.lora_registry.get_all_adapters():
            from kuberefit.engines.sglang.adapters import reference

            await self.lora_registry.register(reference(name, lora_id))
        # Once it is unloaded, SGLang must not look for it on disk.
        self.lora_ref_cache.pop(name, None)
    return (False, state[WHY_PAUSED], 0) if state[WHY_PAUSED] else answer


def _note_path(original: Callable[..., None], self: Any, path: str, load_format: str) -> None:
    """After an update from disk, SGLang would serve the model under the path's name."""
    if load_format != NAME:
        original(self, path, load_format)


async def _drain(tokenizer: Any) -> bool:
    """Holds new requests and waits for the running ones. False if other workers have some too."""
    if setting("tokenizer_worker_num") > 1:
        return False
    async with tokenizer.is_pause_cond:
        tokenizer.is_pause = True
    # Each running request holds the reader's side.
    async with tokenizer.model_update_lock.writer_lock:
        return True


HOOKS: dict[str, Callable[..., Any]] = {
    f"{_TOKENIZER}.pause_generation": _pause,
    f"{_TOKENIZER}.update_weights_from_disk": _update,
    f"{_TOKENIZER}._update_model_path_info": _note_path,
}
