"""`Publisher(adapter=)` sends what PEFT would save, and a PEFT model takes it."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from kuberefit import IncompleteRefit, Publisher, Receiver, UnsupportedReshard
from kuberefit.tiles.catalog import Catalog
from kuberefit.trainer.sources.source import Source
from tests.trainers import adapters
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same, put_together

TIMEOUT = 120
TOKENS = torch.tensor([[3, 9, 4, 2, 30]])


def saved(model, folder):
    model.save_pretrained(folder, save_embedding_layers=False)
    return load_file(folder / "adapter_model.safetensors")


def lora(**changes):
    return peft.LoraConfig(**{"r": 3, "target_modules": adapters.ROWS} | changes)


def with_adapters(**configs):
    (name, first), *others = configs.items()
    model = peft.get_peft_model(tiny("qwen2"), first, name)
    for name, config in others:
        model.add_adapter(name, config)
    return model.eval()


@torch.no_grad()
def train(model, adapter):
    for name, parameter in model.named_parameters():
        if adapter in name.split("."):
            parameter.normal_()


def logits(model, adapter="default"):
    model.set_adapter(adapter)
    return model.eval()(TOKENS).logits


@pytest.mark.parametrize("method", adapters.METHODS)
def test_it_is_what_peft_saves_and_a_peft_model_then_computes_the_same(address, tmp_path, method):
    trainer = adapters.trained(method)
    held = Source(trainer, adapter="default").read()
    assert_same(put_together([held]), saved(trainer, tmp_path))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert json.loads(held.catalog.adapter)["peft_type"] == config["peft_type"]
    engine = peft.get_peft_model(tiny("qwen2"), adapters.METHODS[method]())
    with (
        Publisher(trainer, adapter="default", rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        assert not torch.equal(logits(engine), logits(trainer))
        receiver.update(1, TIMEOUT)
    assert torch.equal(logits(engine), logits(trainer))


@pytest.mark.parametrize("build", [adapters.under_fsdp2, adapters.under_fsdp1])
@pytest.mark.parametrize("method", ["lora", "dora"])
def test_sharded_ranks_send_their_own_parts(ranks, tmp_path, build, method):
    helds = ranks.call(adapters.read_alone, build, method)
    expected = saved(adapters.trained(method), tmp_path)
    assert_same(put_together(helds), expected)
    sent = sum(piece.tensor.numel() for held in helds for piece in held.pieces)
    assert sent == sum(tensor.numel() for tensor in expected.values())


@pytest.mark.parametrize("build", [adapters.under_fsdp2, adapters.under_fsdp1])
def test_sharded_ranks_send_what_is_trained_beside_it_and_sample_the_rest(ranks, build):
    helds = ranks.call(adapters.read_alone, build, "lora", adapters.beside)
    whole = Source(adapters.beside("lora"), adapter="default").read()
    assert "base_model.model.model.norm.weight" in whole.catalog.tensors
    assert_same(put_together(helds), put_together([whole]))
    assert Catalog.merge(held.catalog for held in helds).base == whole.catalog.base != {}


def test_sharded_ranks_notice_when_one_weight_of_their_base_changes(ranks):
    assert ranks.call(adapters.notices_a_new_norm) == [True] * 4


def test_each_rank_of_a_sharded_engine_compares_its_own_part_of_the_base(ranks):
    catalog = Source(adapters.trained("lora"), adapter="default").read().catalog
    assert ranks.call(adapters.compare_sharded_base, catalog, 0) == [True] * 4
    assert ranks.call(adapters.compare_sharded_base, catalog, 1) == [False] * 4


def test_wrappers_and_transformers_own_adapters_give_the_same_names():
    expected = Source(with_adapters(default=lora()), adapter="default").read().catalog.tensors
    wrapped, native = with_adapters(default=lora()), tiny("qwen2")
    apply_activation_checkpointing(wrapped, check_fn=lambda m: "Layer" in type(m).__name__)
    native.add_adapter(lora())
    for model in (torch.compile(wrapped), native):
        assert Source(model, adapter="default").read().catalog.tensors == expected


def test_several_adapters_train_side_by_side_on_one_base(address):
    configs = {"math": lora(), "code": lora(r=2, modules_to_save=["lm_head"])}
    trainer, engine = with_adapters(**configs), with_adapters(**configs)
    with (
        Publisher(trainer, name="math", adapter="math", rendezvous=address) as math,
        Publisher(trainer, name="code", adapter="code", rendezvous=address) as code,
        Receiver(engine, name="math", rendezvous=address) as takes_math,
        Receiver(engine, name="code", rendezvous=address) as takes_code,
    ):
        for version in (1, 2):
            train(trainer, "math"), train(trainer, "code")
            math.publish(version), code.publish(10 * version)
            before = logits(engine, "code")
            takes_math.update(version, TIMEOUT)
            assert torch.equal(logits(engine, "code"), before)
            takes_code.update(10 * version, TIMEOUT)
            for name in configs:
                assert torch.equal(logits(engine, name), logits(trainer, name))


def test_an_adapters_files_go_to_the_only_adapter_of_a_model(address, tmp_path):
    trainer, engine = with_adapters(default=lora()), with_adapters(default=lora())
    train(trainer, "default")
    tensors = saved(trainer, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    with (
        Publisher(tensors, name="math", adapter=config, rendezvous=address) as publisher,
        Receiver(engine, name="math", rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        receiver.update(1, TIMEOUT)
    assert torch.equal(logits(engine), logits(trainer))


def merged_in_place():
    model = with_adapters(default=lora())
    model.merge_adapter()
    return model


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: tiny("qwen2"), "this model has none"),
        (lambda: with_adapters(default=lora(lora_alpha=99)), "lora_alpha=8"),
        (lambda: with_adapters(default=lora(use_rslora=True)), "use_rslora"),
        (lambda: with_adapters(default=lora(target_modules=["q_proj"])), "no place for"),
        (lambda: with_adapters(default=lora(target_modules="all-linear")), "stay stale"),
        (lambda: with_adapters(default=lora(trainable_token_indices=[1])), "token_indices"),
        (lambda: with_adapters(a=lora(), b=lora()), "none with the name"),
        (merged_in_place, "unmerge_adapter"),
    ],
)
def test_a_model_that_would_compute_something_else_refuses_it(address, build, complaint):
    with (
        Publisher(with_adapters(x=lora()), adapter="x", rendezvous=address) as publisher,
        Receiver(build(), rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        with pytest.raises((UnsupportedReshard, IncompleteRefit), match=complaint):
            receiver.update(1, TIMEOUT)


@pytest.mark.parametrize(
    ("weights", "adapter", "complaint"),
    [
        (lambda: with_adapters(default=lora()), "math", "no adapter 'math', only default"),
        (lambda: with_adapters(default=lora()), True, "must be a name"),
        (lambda: tiny("qwen2"), "default", "PEFT model"),
        (dict, "default", "its configuration"),
        (dict, 3, "its configuration"),
    ],
)
def test_a_wrong_adapter_is_named_at_once(address, weights, adapter, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Publisher(weights(), adapter=adapter, rendezvous=address)


def test_a_method_that_is_saved_in_another_form_is_refused():
    model = peft.get_peft_model(tiny("qwen2"), peft.ShiraConfig(r=1, target_modules=["q_proj"]))
    with pytest.raises(UnsupportedReshard, match="SHIRA"):
        Source(model, adapter="default").read()
