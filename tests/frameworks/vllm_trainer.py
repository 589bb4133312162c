"""One rank of a trainer that uses vLLM's own factory, client and sources."""

from functools import cached_property

import torch
from vllm.distributed.weight_transfer import (
    HTTPVLLMWeightSyncClient,
    ModuleSource,
    ParamMeta,
    WeightSource,
    WeightTransferTrainerFactory,
)

from kuberefit.frameworks.vllm import InitInfo
from tests.frameworks.sharded import ShardedRank
from tests.real_engines.ranks import serve

HAS_LOCAL = hasattr(WeightSource, "iter_local")


class Custom(ModuleSource):
    """Its module cannot be taken for it. It yields shards if this vLLM's sources can."""


class Gathered(ModuleSource):
    if HAS_LOCAL:
        iter_local = WeightSource.iter_local


class Stages(Gathered):
    """As two pipeline stages, of which rank 1 holds the second layer and rank 0 the rest."""

    def __init__(self, module, rank):
        super().__init__(module)
        self.rank = rank

    def held_names(self):
        return [name for name, _ in self._module.named_parameters() if _stage(name) == self.rank]

    def __iter__(self):
        for name, parameter in self._module.named_parameters():
            whole = parameter.full_tensor()
            yield name, whole if _stage(name) == self.rank else None

    if HAS_LOCAL:

        @cached_property
        def metadata(self):
            return [
                ParamMeta(name, tensor.dtype, tensor.shape, owners=(_stage(name),))
                for name, tensor in self._module.named_parameters()
            ]

        def iter_full(self):
            return ((name, tensor) for name, tensor in self if tensor is not None)


def _stage(name):
    return int(".layers.1." in name)


class Trainer(ShardedRank):
    engine = None

    def start(self, checkpoint, url, source="module", omit=None, **options):
        self.stop()
        self.load(checkpoint, torch.bfloat16)
        if omit:
            options["convert"] = lambda named: {n: t for n, t in named.items() if n != omit}
        sources = {
            "module": ModuleSource,
            "custom": Custom,
            "gathered": Gathered,
            "stages": lambda model: Stages(model, self.rank),
        }
        self.engine = WeightTransferTrainerFactory.trainer_init(
            InitInfo(options, rank=self.rank),
            client=HTTPVLLMWeightSyncClient(url),
            source=sources[source](self.model),
        )

    def send(self, factor):
        self.scale(factor)
        self.engine.send_weights()

    def stop(self):
        if self.engine:
            self.engine.shutdown()

    def has_local(self):
        return HAS_LOCAL


if __name__ == "__main__":
    serve(Trainer)
