"""The real DeepSpeed, whose ZeRO-3 trains on a CPU."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import kuberefit
from tests.trainers import adapters
from tests.trainers.models import tiny

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        # So that some small parameters stay gathered between steps, as they do by default.
        "stage3_param_persistence_threshold": 20,
        "reduce_bucket_size": 1000,
    },
}

_state = {}


def imported():
    sys.path.append(str(Path(sys.prefix, "deepspeed")))
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    import deepspeed

    # It would compile a collective for shared memory, and gloo does as well.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return deepspeed


def build(method):
    deepspeed = imported()
    model = adapters.trained(method) if method else tiny("qwen2", tie_word_embeddings=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.1)
    _state["engine"] = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    return _state["engine"]


def connect(address, method, adapter=None):
    _state["publisher"] = kuberefit.Publisher(build(method), adapter=adapter, rendezvous=address)


def step():
    engine, tokens = _state["engine"], torch.tensor([[3, 9, 4, 17 + dist.get_rank()]])
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def publish(version):
    _state["publisher"].publish(version)


def gathered():
    """As DeepSpeed itself would put the model together."""
    import deepspeed

    module = _state["engine"].module
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def close():
    if "publisher" in _state:
        _state.pop("publisher").close()
    _state.pop("engine").destroy()
