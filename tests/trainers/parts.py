"""The real DeepSpeed, where it leaves each rank plain parameters that hold only a part."""

from types import SimpleNamespace

import torch

from kuberefit.trainer.sources.source import Source
from tests.trainers import zero3
from tests.trainers.models import tiny


def whole(kind):
    model = tiny(kind, vocab_size=38)
    if kind == "phi3":  # DeepSpeed cannot follow this plan, and has its own for fused layers.
        model.config.base_model_tp_plan = model._tp_plan = None
    return model


def read_autotp(kind, stage, as_method=False):
    deepspeed, model = zero3.imported(), whole(kind)
    parallel = {"zero_optimization": {"stage": stage}, "tensor_parallel": {"autotp_size": 2}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=zero3.CONFIG | parallel)[
        0
    ]
    try:
        held = Source(model.state_dict if as_method else engine).read()
        return SimpleNamespace(catalog=held.catalog, pieces=held.pieces)
    finally:
        engine.destroy()


def read_experts():
    deepspeed = zero3.imported()
    Source(deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=4, ep_size=2)).read()
