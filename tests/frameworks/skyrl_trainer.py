"""One rank of SkyRL's own FSDP worker, outside Ray and with a model of the test's making."""

import asyncio
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import ray
import torch
from ray import cloudpickle

from tests.frameworks.sharded import ShardedRank
from tests.real_engines.ranks import serve


def stand_in_for_flash_attention():
    """SkyRL imports it for the forward pass, and it builds only for a GPU."""
    import transformers.modeling_utils  # noqa: F401  It must not find the stand-in.

    for name in ("flash_attn", "flash_attn.bert_padding"):
        module = sys.modules[name] = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        module.pad_input = module.unpad_input = None


stand_in_for_flash_attention()

from skyrl.backends.skyrl_train.inference_servers import remote_inference_client, utils  # noqa: E402
from skyrl.backends.skyrl_train.workers.fsdp import fsdp_worker  # noqa: E402
from skyrl.train.entrypoints import main_base  # noqa: E402

import kuberefit.frameworks.skyrl  # noqa: E402


def configuration(checkpoint, *settings):
    return [
        f"trainer.policy.model.path={checkpoint}",
        "trainer.placement.colocate_all=false",
        "trainer.logger=console",
        *settings,
    ]


class Trainer(ShardedRank):
    def start(self, checkpoint, url, *settings, **options):
        self.cfg = main_base.SkyRLTrainConfig.from_cli_overrides(
            configuration(checkpoint, *settings)
        )
        kuberefit.frameworks.skyrl.enable(self.cfg, **options)
        self.load(checkpoint, torch.float32)
        # As Ray sends it to the actor's process.
        actor = fsdp_worker.PolicyWorker.__ray_metadata__.modified_class
        self.worker = worker = object.__new__(cloudpickle.loads(cloudpickle.dumps(actor)))
        worker.cfg, worker.model = self.cfg.trainer, SimpleNamespace(model=self.model)
        worker._is_lora = worker._is_multimodal_lm_only = False
        client = remote_inference_client.RemoteInferenceClient(url, [url], 1)
        self.loop = asyncio.new_event_loop()
        engine = self.cfg.generator.inference_engine
        self.loop.run_until_complete(worker.init_weight_sync_state(client, engine))

    def send(self, factor):
        self.scale(factor)
        engine = self.cfg.generator.inference_engine
        self.loop.run_until_complete(self.worker.broadcast_to_inference_engines(None, engine))

    def backend_from_the_command_line(self, checkpoint):
        """That of the vLLM servers which SkyRL's own `main` would start, with no Ray to do it."""
        seen = []

        class Experiment:
            def __init__(self, cfg):
                self.run = lambda: seen.append(utils.build_vllm_cli_args(cfg))

        settings = configuration(
            checkpoint, "trainer.override_entrypoint=kuberefit.frameworks.skyrl"
        )
        with (
            patch.object(sys, "argv", ["main_base", *settings]),
            patch.multiple(main_base, BasePPOExp=Experiment, initialize_ray=lambda cfg: None),
            patch.object(ray.remote_function.RemoteFunction, "_remote", _run_here),
            patch.object(ray, "get", lambda result: result),
        ):
            main_base.main()
        return seen[0].weight_transfer_config


def _run_here(task, args, **_):
    return task._function(*args)


if __name__ == "__main__":
    serve(Trainer)
