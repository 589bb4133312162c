"""What runs on each rank to train beside a pass, which is held back until the step waits for it."""

import threading
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from kuberefit import Publisher
from kuberefit.trainer import guard
from tests.trainers import layouts, megatron, zero3
from tests.trainers.models import tiny
from tests.trainers.test_format_trainers import widened

MEGATRON = {"num_hidden_layers": 4, "vocab_size": 40}

_state = {}


def _loss(model):
    tokens = torch.tensor([[3, 9, 4, 17 + dist.get_rank()]])
    return model(input_ids=tokens, labels=tokens).loss


def _with_adamw(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

    def train():
        _loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, train


def fsdp2():
    with widened():
        model = tiny("qwen2")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=layouts.mesh(dp=4))
    return _with_adamw(model)


def fsdp1(original):
    options = {"device_id": torch.device("cpu"), "use_orig_params": original}
    return _with_adamw(FullyShardedDataParallel(tiny("qwen2"), **options))


def deepspeed(stage):
    model = tiny("qwen2")
    config = zero3.CONFIG | {"zero_optimization": zero3.CONFIG["zero_optimization"].copy()}
    config["zero_optimization"]["stage"] = stage
    inner = torch.optim.AdamW(model.parameters(), lr=0.1)
    engine = zero3.imported().initialize(model=model, optimizer=inner, config=config)[0]
    _state["stack"].callback(engine.destroy)

    def train():
        engine.backward(_loss(engine))
        engine.step()

    return engine, engine, train


def megatron_in_bfloat16():
    """A forward pass needs CUDA, so the gradients are made up. The optimizers are Megatron's."""
    from megatron.core import optimizer as optimizers

    model = megatron.in_bfloat16(tiny("qwen2", **MEGATRON).state_dict())
    config = optimizers.OptimizerConfig(bf16=True, clip_grad=0)
    parameters, tensor = list(model.parameters()), torch.tensor
    with (
        mock.patch.object(torch.Tensor, "type", lambda _: "torch.cuda.BFloat16Tensor"),
        mock.patch("torch.tensor", lambda data, **_: tensor(data)),
    ):
        halves = [
            optimizers.Float16OptimizerWithFloat16Params(
                torch.optim.SGD(own, 0.1), config, None, None
            )
            for own in (parameters[::2], parameters[1::2])
        ]
    optimizer = optimizers.ChainedOptimizer(halves)

    def train():
        for parameter in parameters:
            parameter.main_grad = torch.ones_like(parameter)
        with mock.patch.object(optimizer, "get_grad_norm", lambda: 0.0):
            optimizer.step()

    return model, optimizer, train


def connect(address, options, build, *arguments):
    _state["stack"] = stack = ExitStack()
    model, optimizer, _state["train"] = build(*arguments)
    _state["go"] = go = threading.Event()
    wait, beside = guard.WeightGuard._wait, guard.WeightGuard.beside
    stack.enter_context(
        mock.patch.multiple(
            guard.WeightGuard,
            _wait=lambda *given: (go.set(), wait(*given))[1],
            beside=lambda own: (go.wait(), beside(own))[1],
        )
    )
    # Any parameter that is not recognised would have the pass run within the call.
    stack.enter_context(mock.patch.object(guard, "MAX_COPIED_BYTES", 0))
    options |= {"rendezvous": address}
    _state["plain"] = stack.enter_context(Publisher(model, name="plain", **options))
    _state["beside"] = stack.enter_context(Publisher(model, optimizer=optimizer, **options))
    stack.callback(go.set)


def publish_and_train(version):
    """Returns whether the pass was still to come when the training began."""
    _state["plain"].publish(version)
    _state["go"].clear()
    _state["beside"].publish(version)
    held_back = bool(guard._passes)
    _state["train"]()
    _state["go"].set()
    return held_back


def close():
    _state.pop("stack").close()
