"""What runs on each rank: a model, split as a real trainer would split it."""

import functools
import os
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import kuberefit
from kuberefit.trainer import launch
from kuberefit.trainer.sources.source import Source
from kuberefit.v1.rendezvous_pb2 import PublisherState
from tests.trainers.models import tiny
from tests.trainers.whole import numbered

_state = {}


@functools.cache
def mesh(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def network():
    """Sizes that no mesh divides, a tied head, a buffer, and a layer with fewer rows than ranks."""
    model = nn.Sequential(
        nn.Embedding(7, 6), nn.Linear(6, 9), nn.Linear(9, 2), nn.Linear(2, 6), nn.Linear(6, 7)
    )
    model[4].weight = model[0].weight
    model.register_buffer("bias", torch.empty(3))
    for number, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(numbered(*tensor.shape, first=100 * number))
    return model


def _tensor_parallel(model, over):
    return parallelize_module(model, over, {"1": ColwiseParallel(), "2": RowwiseParallel()})


def ddp():
    return nn.parallel.DistributedDataParallel(network())


def fsdp():
    model = network()
    model[1] = fully_shard(checkpoint_wrapper(model[1]), mesh=mesh(dp=4))
    fully_shard(model, mesh=mesh(dp=4))
    # After this, named_parameters() gives gathered tensors that no optimizer step reaches.
    parameters = list(model.parameters())
    with torch.no_grad():
        model(torch.tensor([1]))
    _state["parameters"] = parameters
    return model


def fsdp_on_columns():
    def placement(parameter):
        return Shard(1) if parameter.shape[1:] == (6,) else None

    return fully_shard(network(), mesh=mesh(copy=2, dp=2), shard_placement_fn=placement)


def hsdp():
    return fully_shard(network(), mesh=mesh(copy=2, dp=2))


def tp():
    return _tensor_parallel(network(), mesh(tp=4))


def fsdp_tp():
    grid = mesh(dp=2, tp=2)
    return fully_shard(_tensor_parallel(network(), grid["tp"]), mesh=grid["dp"])


def pipeline():
    stage, model = dist.get_rank() // 2, network()
    for name in ["012", "34"][1 - stage]:
        setattr(model, name, None)
    return fully_shard(model, mesh=mesh(pp=2, dp=2)["dp"])


def _experts(over, gate_up, down):
    model = tiny("qwen3_moe")
    for layer in model.model.layers:
        experts = layer.mlp.experts
        for name, placements in {"gate_up_proj": gate_up, "down_proj": down}.items():
            local = distribute_tensor(
                getattr(experts, name).data, over, placements, src_data_rank=None
            )
            setattr(experts, name, nn.Parameter(local))
    return model


def ep_tp():
    packed = _StridedShard(1, split_factor=2)
    return _experts(mesh(ep=2, tp=2), [Shard(0), packed], [Shard(0), Shard(2)])


def ep_fsdp():
    grid = mesh(dp=2, ep=2)
    return fully_shard(_experts(grid["ep"], [Shard(0)], [Shard(0)]), mesh=grid["dp"])


def packed_fsdp_tp():
    """FSDP chunks what a fused, strided tensor-parallel split has left."""
    grid, model = mesh(dp=2, tp=2), nn.Linear(3, 8, bias=False)
    packed = [_StridedShard(0, split_factor=2)]
    model.weight = nn.Parameter(
        distribute_tensor(numbered(8, 3), grid["tp"], packed, src_data_rank=None)
    )
    return fully_shard(model, mesh=grid["dp"])


def partial():
    return {"w": DTensor.from_local(numbered(2), mesh(dp=4), [Partial()])}


def misdeclared():
    return {"w": DTensor.from_local(numbered(3), mesh(dp=4), [Shard(0)], shape=(8,), stride=(1,))}


def _fsdp1(model, **options):
    inner = {"auto_wrap_policy": lambda module, recurse, **_: recurse or module is model[1]}
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **inner | options)


def fsdp1():
    return _fsdp1(network())


def fsdp1_on_a_mesh():
    return _fsdp1(network(), device_mesh=mesh(dp=4))


def fsdp1_hybrid():
    hybrid = ShardingStrategy.HYBRID_SHARD
    return _fsdp1(network(), device_mesh=mesh(copy=2, dp=2), sharding_strategy=hybrid)


def fsdp1_with_original_parameters():
    return _fsdp1(network(), use_orig_params=True)


def fsdp1_unsharded():
    return _fsdp1(network(), sharding_strategy=ShardingStrategy.NO_SHARD)


def fsdp1_state_dict():
    model = FullyShardedDataParallel(
        network(), device_id=torch.device("cpu"), device_mesh=mesh(dp=4)
    )
    return lambda: get_model_state_dict(model)


def pretrained(folder, ep):
    split = DistributedConfig(tp_size=2, fsdp_size=2, ep_size=ep)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=split)


def read(build, *arguments, **options):
    return sendable(Source(build(*arguments), **options).read())


def read_placed(shape, placements):
    kinds = {
        "copy": lambda dim: Replicate(),
        "chunk": Shard,
        "thirds": lambda dim: _StridedShard(dim, split_factor=3),
    }
    placements = [kinds[kind](dim) for kind, dim in placements]
    tensor = distribute_tensor(numbered(*shape), mesh(dp=2, tp=2), placements, src_data_rank=None)
    return sendable(Source({"w": tensor}).read())


def sendable(held):
    return SimpleNamespace(catalog=held.catalog, pieces=held.pieces)


def connect(build, address, *arguments):
    _state.clear()
    model = _state["model"] = build(*arguments)
    _state["publisher"] = kuberefit.Publisher(model, rendezvous=address)


def step_and_publish(version):
    """Adds one to every weight. Any collective would hang, since the test calls ranks in turn."""
    chunks = _state["model"] if isinstance(_state["model"], list) else [_state["model"]]
    model = nn.ModuleList(chunks)
    with torch.no_grad():
        for tensor in [*_state.get("parameters", model.parameters()), *model.buffers()]:
            (tensor.to_local() if isinstance(tensor, DTensor) else tensor).add_(1)
    _state["publisher"].publish(version)


def close():
    if "publisher" in _state:
        _state.pop("publisher").close()


def joined(attempt, run="", rank=None, world_size=None, fails=False):
    rank, world_size = launch.place(rank, world_size)
    identity = PublisherState(rank=rank, world_size=world_size, run=run)
    restarts = mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=attempt)
    with restarts, suppress(kuberefit.Unreachable), launch.joining(identity):
        if fails:
            raise kuberefit.Unreachable
    return identity.rank, identity.world_size, identity.run, identity.launch
