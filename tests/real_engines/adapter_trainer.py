"""One rank of an FSDP2 trainer of LoRA adapters. PEFT also saves each version, for a cold load."""

import shutil

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import kuberefit
from tests.real_engines.ranks import serve


class AdapterTrainer:
    def __init__(self, rank, size, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
        disable_progress_bar()
        self.rank = rank
        self.publishers = {}

    def start(self, base, adapters):
        """`adapters` has LoraConfig's arguments by name. All lie on the one base in that folder."""
        self.stop()
        self.whole, self.model = (_adapted(base, adapters) for _ in range(2))
        fully_shard(self.model)
        self.publishers = {
            name: kuberefit.Publisher(self.model, name=name, adapter=name) for name in adapters
        }

    @torch.no_grad()
    def rebase(self, base):
        """Go on with the same adapters and Publishers, on the base in that folder."""
        weights = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).state_dict()
        for key, shard in self.model.get_base_model().named_parameters():
            if (value := weights.get(key.replace("base_layer.", ""))) is not None:
                _fill(shard, value)

    @torch.no_grad()
    def publish(self, name, version, folder):
        """Returns the folder in which PEFT has saved it."""
        torch.manual_seed(sum(name.encode()) + 1000 * version)
        shards = dict(self.model.named_parameters())
        for key, whole in self.whole.named_parameters():
            if name in key.split("."):
                _fill(shards[key], whole.normal_(std=0.3).data)
        if self.rank == 0:
            self.whole.save_pretrained(folder, selected_adapters=[name], is_main_process=True)
        self.publishers[name].publish(version)
        return folder if name == "default" else f"{folder}/{name}"

    def reopen(self, name):
        self.publishers[name].close()
        self.publishers[name] = kuberefit.Publisher(self.model, name=name, adapter=name)

    def stop(self):
        while self.publishers:
            self.publishers.popitem()[1].close()


def negated(base, part):
    """A copy of a checkpoint's folder, with the other sign in each tensor whose name has `part`."""
    folder = shutil.copytree(base, f"{base}-{part}")
    weights = load_file(f"{base}/model.safetensors")
    other = {name: -value if part in name else value for name, value in weights.items()}
    save_file(other, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def _fill(shard, value):
    shard.copy_(distribute_tensor(value, shard.device_mesh, shard.placements, src_data_rank=None))


def _adapted(base, adapters):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    (first, settings), *others = adapters.items()
    model = get_peft_model(model, LoraConfig(**settings), first)
    for name, settings in others:
        model.add_adapter(name, LoraConfig(**settings))
    return model


if __name__ == "__main__":
    serve(AdapterTrainer)
