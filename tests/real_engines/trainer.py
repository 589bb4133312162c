"""One rank of an FSDP2 trainer. Each version is also saved whole, for a cold load to compare."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import kuberefit
from tests.real_engines.checkpoints import Checkpoints
from tests.real_engines.ranks import serve
from tests.real_engines.setups import BLOCK_FP8, MXFP4, SETUPS, Setup


class Trainer:
    def __init__(self, rank, size, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
        disable_progress_bar()
        self.rank, self.folder = rank, Path(store.removeprefix("file://")).parent
        self.publisher = None

    def start(self, architecture, *, form="", omit="", **changes):
        """With the form "fp8", it quantises by itself, and its shards cut through the blocks."""
        self.omit = omit
        quantization = {"": {}, "fp8": BLOCK_FP8, "mxfp4": MXFP4}[form]
        self._start(Setup("", architecture, changes, {}, quantization, own_scales=form == "fp8"))

    def start_setup(self, name, quantization=None, **changes):
        """Publishes one of the set-ups at its small size, as its users would."""
        self.omit = ""
        setup = SETUPS[name]
        quantization = quantization or setup.quantization
        self._start(replace(setup, small=setup.small | changes, quantization=quantization))

    def publish_like(self, folder):
        """From now on, takes the format from that checkpoint."""
        self.stop()
        self.publisher = kuberefit.Publisher(self.model, quantize=folder)

    def _start(self, setup):
        self.stop()
        self.config = AutoConfig.for_model(setup.architecture, **setup.config("small"))
        self.shards, self.sparse = {}, {}
        self.checkpoints = Checkpoints(setup, self._whole(0), tempfile.mkdtemp(dir=self.folder))
        self.model = fully_shard(self._whole(0))
        weights = (lambda: self.shards) if setup.own_scales else self.model
        self.publisher = kuberefit.Publisher(weights, quantize=self.checkpoints.quantize)

    def save(self, version, folder, sparse=False):
        """A sparse version differs from the one before it in one element of 200.

        Those change their sign. With "scales" they also grow, so that most scales change.
        """
        if sparse:
            self.sparse[version] = -3 if sparse == "scales" else -1
        if self.rank == 0:
            self.checkpoints.save(self._whole(version), folder)

    @torch.no_grad()
    def publish(self, version):
        whole = self._whole(version)
        if self.checkpoints.setup.own_scales:
            self.shards = {
                name: self._rows(tensor)
                for name, tensor in self.checkpoints.tensors(whole).items()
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
                tensor[torch.rand(tensor.shape) < 0.005] *= self.sparse[version]
            else:
                tensor.normal_(std=0.3)
        return model

    def _rows(self, tensor):
        cut = len(tensor) // 3
        start, stop = (0, cut) if self.rank == 0 else (cut, len(tensor))
        offset = (start,) + (0,) * (tensor.dim() - 1)
        return kuberefit.Shard(tensor[start:stop], offset, tuple(tensor.shape))


if __name__ == "__main__":
    serve(Trainer)
