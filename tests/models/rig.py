"""Refits from a trainer or a folder: through a job, or with no network where a test has many."""

from contextlib import closing
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file

from kuberefit import Publisher, Receiver, RefitError
from kuberefit.inference.capture import capture
from kuberefit.inference.capture.adapters import adapter_loader
from kuberefit.inference.capture.bases import BaseCheck
from kuberefit.inference.capture.configs import check_config
from kuberefit.store.base_samples import base_of
from kuberefit.tiles.boxes import Box
from kuberefit.trainer.sources.source import Source
from tests.capture.rig import bind, catalog_of
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same, put_together

TIMEOUT = 120
TOKENS = torch.tensor([[3, 9, 4, 2, 30]])
TARGETS = ["q_proj", "down_proj"]


def tuned(base=0, **settings):
    base = tiny("llama", base) if isinstance(base, int) else base
    return peft.get_peft_model(base, peft.LoraConfig(r=2, **{"target_modules": TARGETS} | settings))


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)
    return model.eval()(input_ids=TOKENS).logits


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) / 8)
    return model


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def refit(address, trainer, engine, adapter=None, **options):
    with (
        Publisher(trainer, adapter=adapter, rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address, **options) as receiver,
    ):
        publisher.publish(1)
        receiver.update(1, TIMEOUT)


def assert_refused(address, complaint, trainer, engine, adapter=None, **options):
    before = copy_of(engine)
    with pytest.raises(RefitError, match=complaint):
        refit(address, trainer, engine, adapter, **options)
    assert_same(engine.state_dict(), before)


def published(model, **options):
    with closing(Source(model, **options)) as source:
        held = source.read()
    return held.catalog, put_together([held])


def pushed(folder):
    """The catalog and the tensors that `kuberefit push` sends for a model or an adapter."""
    if (config := folder / "adapter_config.json").exists():
        tensors = load_file(folder / "adapter_model.safetensors")
        base = base_of(config.read_text(), tensors)
        return replace(catalog_of(tensors), adapter=config.read_text(), base=base), tensors
    tensors = load_file(folder / "model.safetensors")
    return replace(catalog_of(tensors), config=(folder / "config.json").read_text()), tensors


def install(engine, catalog, tensors, frozen=()):
    """Take a Receiver's steps. Returns the recipe."""
    check_config(catalog, engine)
    load, base = adapter_loader(engine, "default", catalog) if catalog.adapter else (None, ())
    recipe = capture(engine, load, catalog, frozen=(*frozen, *base))
    BaseCheck(catalog, engine)()
    blocks = {
        name: [(box, tensors[name][box.within(Box.whole(tensors[name].shape))]) for box in boxes]
        for name, boxes in recipe.needs.items()
    }
    bind(recipe, {name: [(b, t.contiguous()) for b, t in own] for name, own in blocks.items()})()
    return recipe
