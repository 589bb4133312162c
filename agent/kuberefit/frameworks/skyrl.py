"""SkyRL's weight sync. As `trainer.override_entrypoint`, this module runs SkyRL's own training."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import ray
import skyrl
import torch

from kuberefit.engines.releases import check_release
from kuberefit.errors import RefitError
from kuberefit.frameworks.sync import check_options
from kuberefit.frameworks.vllm import InitInfo, TrainerEngine
from kuberefit.trainer.sources.bridge import BridgedModel, can_trace
from kuberefit.trainer.sources.source import Weights

check_release("SkyRL", skyrl.__version__, "0.4", "0.4")

from skyrl.backends.skyrl_train.weight_sync import control_plane, sources, weight_senders  # noqa: E402

__all__ = ["enable", "main"]

_WORKERS = {"fsdp": "FSDPPolicyWorkerBase", "megatron": "MegatronPolicyWorkerBase"}
# The one that this worker has built, if any.
_senders: list[TrainerEngine] = []


def enable(cfg: Any, **options: Any) -> None:
    """Have SkyRL sync through kuberefit. Call it in the process that builds the experiment.

    Args:
        cfg: The config from which the experiment is yet to be built. This call changes it.
        options: Arguments of `Publisher`, except `rank`, `world_size`, `run` and `snapshot=False`.
            `timeout` bounds what the engines take over a sync, in seconds.
    """
    check_options(options)
    _check(cfg)
    engine, strategy = cfg.generator.inference_engine, cfg.trainer.strategy
    engine.engine_init_kwargs["weight_transfer_config"] = {"backend": InitInfo.backend}
    workers: Any = import_module(f"skyrl.backends.skyrl_train.workers.{strategy}.{strategy}_worker")
    base: Any = getattr(workers, _WORKERS[strategy])

    # SkyRL's workers are Ray actors, which a patch made in this process would not reach.
    class PolicyWorker(base):  # type: ignore[misc]
        async def init_weight_sync_state(self, *args: Any, **kwargs: Any) -> None:
            _replace_builder(options)
            await super().init_weight_sync_state(*args, **kwargs)

    workers.PolicyWorker = ray.remote(num_gpus=1)(PolicyWorker)


def main() -> None:
    from skyrl.train.entrypoints import main_base

    # SkyRL leaves in the setting that has led here, though its config has no such field.
    settings = [arg for arg in sys.argv[1:] if not arg.startswith("trainer.override_entrypoint=")]
    cfg = main_base.SkyRLTrainConfig.from_cli_overrides(settings)
    main_base.validate_cfg(cfg)
    _check(cfg)
    main_base.initialize_ray(cfg)
    ray.get(ray.remote(num_cpus=1)(_train).remote(cfg))


def _train(cfg: Any) -> None:
    from skyrl.train.entrypoints.main_base import BasePPOExp

    enable(cfg)
    BasePPOExp(cfg).run()


def _check(cfg: Any) -> None:
    engine, lora = cfg.generator.inference_engine, cfg.trainer.policy.model.lora
    refused = {
        # With any other, SkyRL pauses and places its engines for that backend.
        "generator.inference_engine.weight_sync_backend": engine.weight_sync_backend != "nccl",
        "generator.inference_engine.fp8_weight_sync_mode": engine.fp8_weight_sync_mode,
        "generator.inference_engine.speculative_config": engine.speculative_config,
        "trainer.policy.model.lora.sync_mode": lora.sync_mode != "disk",
    }
    for setting, changed in refused.items():
        if changed:
            raise RefitError(f"kuberefit cannot sync SkyRL with {setting} set. Leave it out.")


def _replace_builder(options: Mapping[str, Any]) -> None:
    weight_senders.build_trainer_engine = partial(_build, options)


def _build(
    options: Mapping[str, Any],
    *,
    ie_cfg: Any,
    rank: int,
    source_factory: Callable[[torch.dtype, str], Any],
    server_urls: list[str],
    data_parallel_size: int,
    **_: object,
) -> TrainerEngine:
    dtype = getattr(torch, ie_cfg.model_dtype)
    source = source_factory(dtype, InitInfo.backend)
    client = control_plane.SkyrlWeightSyncClient(server_urls, data_parallel_size)
    # The sync asks this server for its checkpoint, which is that of all the others.
    client.base_url = server_urls[0]
    info = InitInfo({"dtype": dtype, **options}, rank=rank)
    # A worker that is given new engines builds another sender, beside one that is still attached.
    while _senders:
        _senders.pop().shutdown()
    _senders.append(_SkyrlTrainerEngine.trainer_init(info, client=client, source=source))
    return _senders[0]


class _SkyrlTrainerEngine(weight_senders.SkyrlTrainerCapabilities, TrainerEngine):  # type: ignore[misc]
    def _weights(self, rank: int) -> tuple[Weights, dict[str, Any]]:
        source = self.source
        all_of_it = type(source) is sources.MegatronWeightSource and not source._param_filter
        if all_of_it and can_trace(source._bridge, source._module):
            return BridgedModel(source._bridge, source._module), {}
        if not isinstance(source, sources.FsdpWeightSource):
            return super()._weights(rank)
        if not source.weight_prefix:
            return source.model, {}

        def convert(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {source.weight_prefix + name: tensor for name, tensor in weights.items()}

        return source.model, {"convert": convert}
