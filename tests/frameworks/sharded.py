"""A model on FSDP2 ranks whose weights are a checkpoint's times a factor."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from tests.frameworks.ranks import Failing


class ShardedRank(Failing):
    def __init__(self, rank, size, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size)
        disable_progress_bar()
        self.rank, self.gathers = rank, 0
        gather = DTensor.full_tensor

        def counted(tensor):
            self.gathers += 1
            return gather(tensor)

        DTensor.full_tensor = counted

    def load(self, checkpoint, dtype):
        self.model = fully_shard(AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype))
        self.factor, self.gathers = 1, 0

    @torch.no_grad()
    def scale(self, factor):
        """A power of two, so that the way back is exact."""
        for parameter in self.model.parameters():
            parameter.mul_(factor / self.factor)
        self.factor = factor

    def gathered(self):
        return self.gathers
