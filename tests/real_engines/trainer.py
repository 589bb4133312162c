"""One rank of an FSDP2 trainer. Each version is also saved whole, for a cold load to compare."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import kuberefit
from tests.real_engines.architectures import CONFIGS
from tests.real_engines.ranks import serve

BLOCK = 128


class Trainer:
    def __init__(self, rank, size, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
        disable_progress_bar()
        self.rank = rank
        self.publisher = None

    def start(self, architecture, *, form="", omit="", **changes):
        """With a `form`, quantises and publishes uneven shards that cut through the blocks."""
        self.stop()
        self.config = AutoConfig.for_model(architecture, **CONFIGS[architecture] | changes)
        self.quantise, self.quantisation = FORMS.get(form, (None, None))
        self.omit = omit
        self.shards = {}
        self.sparse = set()
        self.model = fully_shard(self._whole(0))
        self.publisher = kuberefit.Publisher((lambda: self.shards) if form else self.model)

    def save(self, version, folder, sparse=False):
        """A sparse version differs from the one before it in one element of 200."""
        if sparse:
            self.sparse.add(version)
        if self.rank == 0:
            whole = self._whole(version)
            whole.save_pretrained(folder)
            if self.quantise:
                save_file(dict(self.quantise(whole)), f"{folder}/model.safetensors")
                config = whole.config.to_diff_dict() | {"quantization_config": self.quantisation}
                Path(folder, "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def publish(self, version):
        whole = self._whole(version)
        if self.quantise:
            self.shards = {
                name: self._rows(tensor)
                for name, tensor in self.quantise(whole)
                if not (self.omit and name.endswith(self.omit))
            }
        values = whole.state_dict()
        for name, tensor in self.model.state_dict().items():
            value = values[name]
            if isinstance(tensor, DTensor):
                mesh, placements = tensor.device_mesh, tensor.placements
                value = distribute_tensor(value, mesh, placements, src_data_rank=None)
            tensor.copy_(value)
        self.publisher.publish(version)

    def wait(self, version, timeout=120):
        self.publisher.wait(version, timeout)

    def stop(self):
        if self.publisher is not None:
            self.publisher.close()
        self.publisher = None

    @torch.no_grad()
    def _whole(self, version):
        if version in self.sparse:
            model = self._whole(version - 1)
        else:
            model = AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16)
        torch.manual_seed(version)
        for tensor in model.state_dict().values():
            if version in self.sparse:
                tensor[torch.rand(tensor.shape) < 0.005] *= -1
            else:
                tensor.normal_(std=0.3)
        return model

    def _rows(self, tensor):
        cut = len(tensor) // 3
        start, stop = (0, cut) if self.rank == 0 else (cut, len(tensor))
        offset = (start,) + (0,) * (tensor.dim() - 1)
        return kuberefit.Shard(tensor[start:stop], offset, tuple(tensor.shape))


def _fp8(model):
    for name, tensor in model.state_dict().items():
        if name.endswith("_proj.weight"):
            blocks = tensor.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            yield name, (blocks / scale).to(torch.float8_e4m3fn).reshape(tensor.shape)
            yield f"{name}_scale_inv", scale[:, 0, :, 0].contiguous()
        else:
            yield name, tensor


def _mxfp4(model):
    """The experts' codes are random, which is as good to a loader."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensor.shape
            groups = (experts, outputs, inputs // 32)
            yield f"{name}_blocks", torch.randint(256, (*groups, 16), dtype=torch.uint8)
            yield f"{name}_scales", torch.randint(120, 130, groups, dtype=torch.uint8)
        else:
            yield name, tensor


FORMS = {
    "fp8": (
        _fp8,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2},
    ),
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4"}),
}

if __name__ == "__main__":
    serve(Trainer)
