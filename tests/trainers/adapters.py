"""Models whose forward pass uses other weights than those they hold, alone and sharded."""

import copy

import peft
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.utils import parametrizations, parametrize

from kuberefit import UnsupportedReshard
from kuberefit.inference.capture.bases import BaseCheck
from kuberefit.trainer.sources.source import Source
from tests.trainers import layouts
from tests.trainers.models import tiny

ROWS = ["q_proj", "down_proj"]
METHODS = {
    "lora": lambda: peft.LoraConfig(r=3, target_modules=ROWS, modules_to_save=["lm_head"]),
    "rslora with a bias": lambda: peft.LoraConfig(
        r=3, target_modules=["q_proj"], use_rslora=True, lora_bias=True
    ),
    "lora on the table": lambda: peft.LoraConfig(r=3, target_modules=["embed_tokens"]),
    "dora": lambda: peft.LoraConfig(r=3, target_modules=ROWS, use_dora=True),
    "trainable tokens": lambda: peft.LoraConfig(
        r=3, target_modules=ROWS, trainable_token_indices=[2, 30]
    ),
    "loha": lambda: peft.LoHaConfig(r=3, target_modules=ROWS),
    "lokr": lambda: peft.LoKrConfig(r=2, target_modules=ROWS),
    "ia3": lambda: peft.IA3Config(target_modules=ROWS, feedforward_modules=["down_proj"]),
    "vera": lambda: peft.VeraConfig(r=3, target_modules=["q_proj"]),
    "oft": lambda: peft.OFTConfig(r=0, oft_block_size=4, target_modules=["q_proj"]),
}


@torch.no_grad()
def trained(method, dtype=torch.float32):
    model = peft.get_peft_model(tiny("qwen2").to(dtype), METHODS[method]())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) / 4)
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def under_fsdp2(method, make=trained):
    model = make(method)
    for layer in model.base_model.model.model.layers:
        fully_shard(layer, mesh=layouts.mesh(dp=4))
    return fully_shard(model, mesh=layouts.mesh(dp=4))


def under_fsdp1(method, make=trained):
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    return FullyShardedDataParallel(make(method), **options)


def read_and_compare(build, method):
    """What a rank publishes, and whether its own tensors are as they were."""

    def local_tensors():
        return [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]

    model = build(method)
    before = local_tensors()
    held = layouts.sendable(Source(model).read())
    return held, all(map(torch.equal, before, local_tensors()))


def read_alone(build, method, make=trained):
    return layouts.sendable(Source(build(method, make), adapter="default").read())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, weight):
        return weight.relu() * self.scale


PARAMETRIZATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "elementwise": lambda layer: parametrize.register_parametrization(layer, "weight", Masked()),
}


def parametrized(kind, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(PARAMETRIZATIONS[kind](nn.Linear(5, 6)), nn.Linear(6, 2))


def parametrized_under_fsdp2(kind):
    return fully_shard(parametrized(kind), mesh=layouts.mesh(dp=4))


def beside(method):
    """Its final norm is trained too."""
    model = trained(method)
    model.base_model.model.model.norm.requires_grad_()
    return model


def compare_sharded_base(catalog, seed):
    """Whether this rank of an engine under FSDP2 finds its shards to be the adapter's base."""
    engine = fully_shard(tiny("qwen2", seed), mesh=layouts.mesh(dp=4))
    try:
        BaseCheck(catalog, engine)()
    except UnsupportedReshard:
        return False
    return True


def experts_under_fsdp2():
    return fully_shard(tiny("mixtral"), mesh=layouts.mesh(dp=4))


@torch.no_grad()
def notices_a_new_norm():
    """Whether this rank under FSDP2 samples a frozen weight anew once it has been written."""
    source = Source(model := under_fsdp2("lora"), adapter="default")
    before = source.read().catalog.base
    model.base_model.model.model.layers[1].input_layernorm.weight.neg_()
    return source.read().catalog.base != before
