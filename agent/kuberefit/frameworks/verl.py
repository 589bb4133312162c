"""verl's checkpoint engine "kuberefit".

verl imports this module by itself, in use or not, so the rest of kuberefit is imported late.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
import torch
from verl.checkpoint_engine.base import (
    CheckpointEngine,
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.ray import RayClassWithInitArgs, RayWorkerGroup
from verl.utils.ray_utils import auto_await
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.rollout.replica import RolloutReplica

from kuberefit.errors import RefitError, UnsupportedReshard
from kuberefit.frameworks.verl_vllm import METHOD
from kuberefit.net import NAME

if TYPE_CHECKING:
    from kuberefit.frameworks.workers import Note
    from kuberefit.trainer.sources.bridge import BridgedModel

log = logging.getLogger(__name__)
# As verl's own modules do, since one of its imports has the root logger drop warnings.
log.setLevel(os.getenv("VERL_LOGGING_LEVEL", "WARN"))

# The one mode in which verl's worker hands its checkpoint engine the model, and gathers nothing.
_WITH_THE_MODEL = "delta_sharded"
# How long a sync waits for the reports of replicas that have installed.
_REPORT_SECONDS = 2.0
# The engine's `quantization_config`, or else whether its checkpoint is quantised.
_Format = dict[str, Any] | bool


class Backend(CheckpointEngine):  # type: ignore[misc]
    """Publishes from verl's trainer workers, and hands whole tensors to its rollout workers.

    Args:
        bucket_size: The bytes in a batch of whole tensors.
        is_master: Whether this worker proposes the rendezvous, and starts one if there is none.
        options: Arguments of `Publisher`, and `timeout`, the seconds that a wait may take.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        from kuberefit.frameworks.workers import SyncWorker

        self._worker, self._is_master = SyncWorker(bucket_size, **options), is_master
        self._engine_dtype: torch.dtype | None = None
        self._quantize: _Format = False

    def prepare(self) -> "Note | None":
        if not self._is_master:
            return None
        return self._worker.propose(lambda: ray.util.get_node_ip_address().strip("[]"))

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: Sequence["Note | None"]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        from kuberefit.frameworks.workers import for_engines

        note = next(filter(None, metadata))
        rollouts = [for_engines(note)] * rollout_world_size
        return {"note": [note] * actor_wg_world_size}, {"note": rollouts}

    def init_process_group(
        self, note: "Note", dtype: str | None = None, quantize: _Format = False
    ) -> None:
        self._worker.adopt(note)
        self._quantize = quantize
        self._engine_dtype = PrecisionType.to_dtype(dtype) if dtype else None

    def finalize(self) -> None:
        """Keep the connections, which the next sync needs."""

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        """Publish `weights`, which are verl's training engine, or else its gathered tensors."""
        from kuberefit.frameworks.workers import on_own_device

        if not hasattr(weights, "get_per_tensor_param"):
            await self._worker.publish(weights)
            return
        # verl starts both sides from one checkpoint, and this is the trainer's own copy of it.
        checkpoint = weights.model_config.local_path
        quantize = checkpoint if self._quantize is True else self._quantize or None
        if _holds_plain_shards(weights):
            await self._worker.publish(weights.module, dtype=self._engine_dtype, quantize=quantize)
        elif model := await on_own_device(partial(_bridged, weights)):
            await self._worker.publish(model, dtype=self._engine_dtype, quantize=quantize)
        else:
            pairs, adapter = await on_own_device(weights.get_per_tensor_param)
            if adapter is not None:
                raise UnsupportedReshard(
                    f"verl's {type(weights).__name__} would send its base without the LoRA "
                    "adapter. Set actor_rollout_ref.model.lora.merge=True."
                )
            await self._worker.publish(pairs, quantize=quantize)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        from kuberefit.frameworks.workers import own_device

        async for batch in self._worker.batches(own_device()):
            for pair in batch:
                yield pair


def _holds_plain_shards(engine: Any) -> bool:
    """Whether it is plain FSDP. Other engines have forms that only verl's export undoes."""
    fsdp = type(engine).__module__ == "verl.workers.engine.fsdp.transformer_impl"
    return fsdp and not getattr(engine, "_qat_enabled", False)


def _bridged(engine: Any) -> "BridgedModel | None":
    """Return a Megatron engine's model with its weights in place, unless it must be gathered."""
    from kuberefit.trainer.sources.bridge import BridgedModel, can_trace

    if type(engine).__module__ != "verl.workers.engine.megatron.transformer_impl":
        return None
    if engine.peft_cls or engine._qat_enabled or not can_trace(engine.bridge, engine.module):
        return None
    from verl.utils.megatron_utils import load_megatron_model_to_gpu

    load_megatron_model_to_gpu(engine.module, load_grad=False)
    return BridgedModel(engine.bridge, engine.module)


class _DriverSync:
    """Runs one sync, in verl's driver. The engines serve until the trainer has published."""

    def __init__(self, manager: Any, global_steps: int | None) -> None:
        self._manager, self._step = manager, global_steps
        self._replicas = list(manager.replicas)
        self._options = manager.config.engine_kwargs.get(NAME, {})
        self._timeout = self._options.get("timeout")
        self._seconds: dict[str, float] = {}

    async def run(self) -> dict[str, float]:
        from kuberefit.frameworks.workers import for_engines, for_step

        manager, began = self._manager, time.monotonic()
        if not self._replicas:
            return {}
        notes = await _on_all(manager.actor_wg, "prepare")
        note = for_step(next(filter(None, notes)), self._step)
        reason = next(filter(None, map(_why_verl_loads, self._replicas)), "")
        server = self._replicas[0].server_handle
        quantised = not reason and await server.__ray_call__.remote(_format_of)
        if quantised and self._options.get("quantize", True) is None:
            reason = "the engine is quantised, and quantize is turned off"
        # Only a captured loader can say which tensors its engine holds wider than the rest.
        dtype = None if reason else self._replicas[0].config.dtype
        await self._timed("publish", self._publish(note, dtype, not reason and quantised))
        note = for_engines(note)
        if reason:
            if getattr(manager, "_kuberefit_reason", None) != reason:
                manager._kuberefit_reason = reason
                log.warning("verl will load whole tensors, with no staging, because %s.", reason)
            await self._wait(note, "committed", self._timeout)
            await self._timed("pause", self._stream(note))
        else:
            await self._timed("stage", self._stage(note))
            await self._timed("pause", self._install(note))
        metrics = {}
        with suppress(RefitError):  # The engines serve already, so only the figures are lost.
            metrics = await self._wait(note, "serving", _REPORT_SECONDS)
        # verl's training loop waits for the whole sync.
        whole = (f"{NAME}/sync_seconds", f"{NAME}/trainer_wait_seconds")
        return metrics | self._seconds | dict.fromkeys(whole, time.monotonic() - began)

    async def _timed(self, stage: str, work: Awaitable[None]) -> None:
        began = time.monotonic()
        await work
        self._seconds[f"{NAME}/{stage}_seconds"] = time.monotonic() - began

    async def _publish(self, note: "Note", dtype: str | None, quantize: _Format) -> None:
        actors = self._manager.actor_wg
        await _on_all(actors, "init_process_group", note=note, dtype=dtype, quantize=quantize)
        await asyncio.gather(*actors.update_weights(global_steps=self._step, mode=_WITH_THE_MODEL))

    async def _stage(self, note: "Note") -> None:
        await self._in_engines(note["rendezvous"])
        await self._wait(note, "staged", self._timeout)

    async def _wait(self, note: "Note", state: Any, timeout: float | None) -> dict[str, float]:
        """Wait for the next version, also while the job is held, and return its figures."""
        from kuberefit.frameworks.sync import HoldAwareClient, metrics_of, outlasting_holds

        def wait() -> dict[str, float]:
            options = {"state": state, "min_replicas": len(self._replicas), "run": note["run"]}
            with HoldAwareClient(note["rendezvous"]) as client:
                once = partial(client.wait, note["version"] + 1, timeout, **options)
                return metrics_of(outlasting_holds(once))

        return await asyncio.to_thread(wait)

    async def _install(self, note: "Note") -> None:
        """Pause, install and resume. The cache keeps its memory, or vLLM would drop the weights."""
        await self._manager.abort_replicas()
        order = {"version": note["version"] + 1, "run": note["run"], "timeout": self._timeout}
        await self._in_engines(note["rendezvous"], order)
        servers = [replica.server_handle for replica in self._replicas]
        await asyncio.gather(*(server.clear_kv_cache.remote() for server in servers))
        if self._step is not None:
            await asyncio.gather(
                *(server.set_global_steps.remote(self._step) for server in servers)
            )
        await self._manager.resume_generation_replicas()

    async def _in_engines(
        self, rendezvous: str | None, order: dict[str, Any] | None = None
    ) -> None:
        """Have each replica join the job if it has not, and with an `order` install a version."""
        from kuberefit.frameworks import verl_sglang

        def call(replica: Any) -> Any:
            if replica.config.name == "vllm":
                arguments = {"rendezvous": rendezvous, "order": order}
                return replica.server_handle.collective_rpc.remote(METHOD, kwargs=arguments)
            if order is None:
                return loop.run_in_executor(threads, verl_sglang.join, replica, rendezvous)
            return loop.run_in_executor(threads, verl_sglang.install, replica, order)

        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(len(self._replicas)) as threads:
            await asyncio.gather(*map(call, self._replicas))

    async def _stream(self, note: "Note") -> None:
        manager = self._manager
        workers = RayWorkerGroup(
            worker_handles=[worker for replica in self._replicas for worker in replica.workers],
            ray_cls_with_init=RayClassWithInitArgs(cls=ray.remote(CheckpointEngineWorker)),
        )
        await _on_all(workers, "init_process_group", note=note)
        await manager.abort_replicas()
        await manager.release_kv_cache_replicas()
        await asyncio.gather(*workers.update_weights(global_steps=self._step))
        await manager.resume_kv_cache_replicas()
        await manager.resume_generation_replicas()


async def _on_all(workers: Any, method: str, **arguments: object) -> list[Any]:
    """Call that method of each worker's checkpoint engine."""
    each = {key: [value] * workers.world_size for key, value in arguments.items()}
    calls = workers.execute_checkpoint_engine([method] * workers.world_size, **each)
    return list(await asyncio.gather(*calls))


def _why_verl_loads(replica: Any) -> str:
    """Say why verl's own loading must be used, or "" if kuberefit can refit inside the workers."""
    if replica.rollout_mode.name != "STANDALONE":
        return "the engine shares its GPUs"
    return _setting_against(replica.config)


def _setting_against(config: Any) -> str:
    if config.name not in ("vllm", "sglang"):
        return f"the engine is {config.name}"
    own = config.engine_kwargs.get(config.name) or {}
    apart = config.data_parallel_size > 1 and not own.get("enable_dp_attention")
    reasons = {
        f"verl quantises with {config.quantization}": config.quantization not in (None, "fp8"),
        "verl has changed the engine's loader for QAT": _on(config.qat),
        "verl also refits the engine's MTP layers": _on(config.mtp) and config.mtp.enable_rollout,
        "prefill and decode are apart": getattr(config.disaggregation, "enabled", False),
        "the engine balances its experts": own.get("enable_eplb"),
        "one SGLang server has several replicas": config.name == "sglang" and apart,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _format_of(server: Any) -> _Format:
    """Return the engine's quantisation. It runs in the server's actor.

    verl's own FP8 is a config that it has given the engine.
    """
    if server.config.quantization:
        vllm = server.config.name == "vllm"
        engine = server.engine.vllm_config if vllm else server.tokenizer_manager
        return dict(engine.model_config.hf_config.quantization_config)
    return bool(getattr(server.model_config.hf_config, "quantization_config", None))


def _on(settings: Any) -> bool:
    return bool(settings and settings.get("enable"))


async def _sync(manager: Any, global_steps: int | None = None) -> Any:
    if manager.backend != NAME:
        return await OWN_SYNC(manager, global_steps)
    return await _DriverSync(manager, global_steps).run()


async def _start_standalone(replica: Any) -> None:
    config = replica.config
    is_the_policy = not (replica.is_reward_model or replica.is_teacher_model)
    ours = is_the_policy and config.checkpoint_engine.backend == NAME
    if ours and config.name == "sglang" and not _setting_against(config):
        from kuberefit.frameworks import verl_sglang

        verl_sglang.prepare(replica)
    await _OWN_START(replica)


CheckpointEngineRegistry.register(NAME)(Backend)
# verl's own order stops the engines before anything is sent, and it has no hook to change that.
OWN_SYNC = CheckpointEngineManager.update_weights
CheckpointEngineManager.update_weights = auto_await(_sync)
# SGLang's plugin must see the model before its first load.
_OWN_START = RolloutReplica.init_standalone
RolloutReplica.init_standalone = _start_standalone
