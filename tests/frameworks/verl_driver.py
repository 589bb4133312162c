"""verl's own manager, FSDP2 workers and replica on a local Ray."""

import asyncio
import json
import logging
import os
import secrets
from dataclasses import asdict
from importlib import resources
from logging.handlers import BufferingHandler
from pathlib import Path

import ray
import torch
from hydra import compose, initialize_config_dir
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class

import kuberefit
from kuberefit.agent.drivers import Control, Deadline
from kuberefit.trainer.formats import quantized
from tests.frameworks.verl_settings import worker_settings
from tests.real_engines.architectures import CONFIGS, FP8_SIZES
from tests.real_engines.ranks import serve
from tests.real_engines.setups import BLOCK_FP8


def whole(step, sizes):
    """In float32, as verl trains. After the first step, one element in 200 changes in each."""
    config = AutoConfig.for_model("qwen3", **CONFIGS["qwen3"] | sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    torch.manual_seed(min(step, 1))
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    for _ in range(step - 1):
        for parameter in model.parameters():
            parameter[torch.rand(parameter.shape) < 0.005] *= -1
    return model


def save_in_fp8(model, folder):
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    save_file(quantized(tensors, BLOCK_FP8), f"{folder}/model.safetensors")
    model.config.quantization_config = BLOCK_FP8
    model.config.save_pretrained(folder)


@torch.no_grad()
def set_shards(worker, values):
    for name, shard in worker.actor.engine.module.state_dict().items():
        place = shard.device_mesh, shard.placements
        shard.copy_(distribute_tensor(values[name], *place, src_data_rank=None))


def count_gathers(worker):
    """Those since the last call."""
    if not hasattr(worker, "gathers"):
        gather, worker.gathers = DTensor.full_tensor, []
        DTensor.full_tensor = lambda tensor: worker.gathers.append(1) or gather(tensor)
    count = len(worker.gathers)
    worker.gathers.clear()
    return count


def start_anew(worker):
    worker.checkpoint_engine._worker.close()
    worker.checkpoint_engine = CheckpointEngineRegistry.new(
        "kuberefit", is_master=worker.rank == 0, bucket_size=1 << 20
    )


class Driver:
    def __init__(self, *_):
        os.environ["CUDA_VISIBLE_DEVICES"] = "10,11,12,13"  # Ray wants a name for each of its GPUs.
        ray.init(
            num_cpus=32,
            num_gpus=4,
            include_dashboard=False,
            object_store_memory=1 << 28,
            _node_ip_address="127.0.0.1",
        )

    def start_trainer(self, folder, engine, fp8):
        self.engine, self.fp8, self.sizes = engine, fp8, FP8_SIZES if fp8 else {}
        whole(0, self.sizes).save_pretrained(folder)
        words = {str(number): number for number in range(CONFIGS["qwen3"]["vocab_size"])}
        tokenizer = Tokenizer(models.WordLevel(words, "0"))
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="1").save_pretrained(folder)
        settings = worker_settings(folder, engine, fp8)
        with initialize_config_dir(str(resources.files("verl.trainer.config")), version_base=None):
            self.config = config = compose("ppo_trainer", settings).actor_rollout_ref
        self.actors = RayWorkerGroup(
            RayResourcePool([2], max_colocate_count=1),
            RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config=config, role="actor"),
        )
        self.actors.init_model()
        self.on_actors(count_gathers)

    def start_engine(self):
        config = self.config
        self.replica = get_rollout_replica_class(self.engine)(0, config.rollout, config.model)
        asyncio.run(self.replica.init_standalone())
        engine = omega_conf_to_dataclass(config.rollout.checkpoint_engine)
        self.manager = CheckpointEngineManager(engine, self.actors, [self.replica])

    def on_actors(self, function, *arguments):
        return ray.get(
            [each.__ray_call__.remote(function, *arguments) for each in self.actors.workers]
        )

    def sync(self, step, folder, own_order=False):
        """Saves the step's checkpoint in the folder, and returns what came of the sync."""
        model, seen = whole(step, self.sizes), {}
        model.save_pretrained(folder)
        if self.fp8:
            save_in_fp8(model, folder)
        self.on_actors(set_shards, model.state_dict())

        async def abort(*arguments):
            seen["at_the_pause"] = await asyncio.to_thread(self.replicas)
            # On dummy weights, SGLang's plugin refuses requests.
            if step > 1 or self.engine == "vllm":
                seen["last_answer"] = await asyncio.to_thread(self.generate)
            await CheckpointEngineManager.abort_replicas(self.manager, *arguments)

        self.manager.abort_replicas = abort
        logged = BufferingHandler(capacity=100)
        logging.getLogger("kuberefit").handlers = [logged]
        if own_order:
            from kuberefit.frameworks.verl import OWN_SYNC

            OWN_SYNC(self.manager, step)
        else:
            seen["metrics"] = self.manager.update_weights(step)
        self.write_digests(folder)
        paths = [Path(folder, f"digests-{rank}.json") for rank in range(2)]
        return seen | {
            "digests": [json.loads(path.read_text()) for path in paths],
            "logged": [record.getMessage() for record in logged.buffer],
            "gathers": sum(self.on_actors(count_gathers)),
            "replicas": self.replicas(),
            "answer": self.generate(),
        }

    def write_digests(self, folder):
        if self.engine == "vllm":
            call = self.replica.server_handle.collective_rpc.remote("write_digests", args=[folder])
            ray.get(call)
        else:
            server = Control("SGLang", f"http://{self.replica.server_address}", {})
            server.post("/get_weights_by_name", Deadline(60), name=folder)

    def generate(self):
        options = {"max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True}
        call = self.replica.server_handle.generate.remote(
            [*range(3, 50)], options, secrets.token_hex()
        )
        output = ray.get(call)
        return output.log_probs, output.extra_fields["global_steps"]

    def replicas(self):
        notes = ray.get(self.actors.execute_checkpoint_engine(["prepare"] * 2))
        with kuberefit.Client(notes[0]["rendezvous"]) as client:
            return [asdict(replica) for replica in client.status().replicas]

    def share_gpus(self, shared):
        self.replica.rollout_mode = RolloutMode.COLOCATED if shared else RolloutMode.STANDALONE

    def restart_trainer(self):
        self.on_actors(start_anew)

    def run_as_a_program(self, code):
        names = {"__name__": "__main__"}
        exec(code, names)
        return str(names["outcome"])

    def stop(self):
        ray.shutdown()


if __name__ == "__main__":
    serve(Driver)
