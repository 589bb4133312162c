"""Refits through the public classes: a real rendezvous, and a trainer of two row shards."""

from contextlib import ExitStack
from functools import partial

import torch

from kuberefit import Publisher, Receiver, Rendezvous, Shard

SECONDS = 120


class Job(ExitStack):
    def __init__(self, ranks=2):
        super().__init__()
        self.address = self.enter_context(Rendezvous()).address
        self.version = 0
        self._tensors = {}
        self._publishers = [
            self.publisher(partial(self._shards, rank), rank, ranks) for rank in range(ranks)
        ]

    def publisher(self, weights, rank, world_size, **options):
        options |= {"rendezvous": self.address, "transport": "memory", "run": "run"}
        return self.enter_context(Publisher(weights, rank=rank, world_size=world_size, **options))

    def _shards(self, rank):
        shards = {}
        for name, tensor in self._tensors.items():
            if not tensor.ndim:
                shards[name] = tensor
                continue
            edge = (len(tensor) + 1) // 2 - len(tensor) // 6  # off the middle, to cut any blocks
            start, stop = (edge, len(tensor)) if rank else (0, edge)
            corner = (start, *[0] * (tensor.ndim - 1))
            shards[name] = Shard(tensor[start:stop], corner, tensor.shape)
        return shards

    def publish(self, tensors):
        self.version += 1
        self._tensors = tensors
        for publisher in self._publishers:
            publisher.publish(self.version)

    def receiver(self, model, load=None, **options):
        options |= {"rendezvous": self.address, "transport": "memory"}
        return self.enter_context(Receiver(model, load=load, **options))

    def update(self, receiver):
        return receiver.update(self.version, SECONDS)

    def refit(self, receiver, tensors):
        self.publish(tensors)
        return self.update(receiver)


def same(first, second):
    return first.dtype == second.dtype and torch.equal(
        first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8)
    )
