"""What the example engine should answer: its own loader's result on the full tensors."""

import safetensors.torch

from examples.workloads.engine import Model


def cold_logits(checkpoint: bytes, world_size: int) -> list[float]:
    ranks = [Model(rank, world_size) for rank in range(world_size)]
    for model in ranks:
        model.load_weights(safetensors.torch.load(checkpoint).items())
    return sum(model() for model in ranks).tolist()
