"""All that is trained with an adapter arrives, and each setting that computes is compared."""

import json
from dataclasses import replace

import peft
import pytest
import torch
from torch import nn

from kuberefit import Publisher, Receiver, UnsupportedReshard
from tests.capture.rig import catalog_of
from tests.models.architectures import small
from tests.models.rig import (
    TIMEOUT,
    assert_refused,
    install,
    logits,
    published,
    pushed,
    refit,
    step,
    tuned,
)
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same


def test_a_weight_that_is_unfrozen_later_arrives_also_after_it_is_frozen_again(address):
    trainer, engine = tuned(), tuned()
    model = trainer.base_model.model.model
    beside = model.norm.weight, model.layers[0].mlp.down_proj.base_layer.weight
    with (
        Publisher(trainer, adapter="default", rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        for version, trained in enumerate([False, True, False], 1):
            step(trainer)
            for weight in beside:
                weight.requires_grad_(trained)
            step(trainer)
            publisher.publish(version)
            receiver.update(version, TIMEOUT)
            assert_same(engine.state_dict(), trainer.state_dict())


def test_the_statistics_of_a_frozen_batch_norm_arrive(address):
    def build():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))

    trainer, engine = step(build()), build()
    trainer(torch.randn(3, 4))
    assert "base_model.model.1.running_var" in published(trainer, adapter="default")[0].buffers
    refit(address, trainer, engine, "default")
    assert_same(engine.state_dict(), trainer.state_dict())


def test_the_rows_of_new_tokens_arrive_as_they_do_in_pefts_file(address, tmp_path):
    def build(seed):
        base = type(saved).from_pretrained(tmp_path)
        torch.manual_seed(seed)
        base.resize_token_embeddings(40, mean_resizing=False)
        return tuned(base)

    (saved := tiny("llama")).save_pretrained(tmp_path)
    trainer, engine = step(build(1)), build(2)
    refit(address, trainer, engine, "default")
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_weight_beside_one_of_an_engines_several_adapters_is_refused(address):
    def two(**settings):
        model = tuned(**settings)
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"]))
        return model

    trainer = tuned()
    trainer.base_model.model.model.norm.requires_grad_()
    assert_refused(address, r"norm\.weight.*modules_to_save", trainer, two(), "default")
    trainer, engine = (make(modules_to_save=["model.norm"]) for make in (tuned, two))
    refit(address, step(trainer), engine, "default")
    assert torch.equal(logits(engine), logits(trainer))


def test_an_adapters_own_copy_of_a_head_is_not_written_into_a_tied_one(address):
    trainer = tuned(tiny("llama", tie_word_embeddings=True), modules_to_save=["lm_head"])
    engine = tuned(tiny("llama", tie_word_embeddings=True))
    assert_refused(address, "no place for .*lm_head", step(trainer), engine, "default")


def test_a_head_that_is_trained_around_the_peft_model_is_refused():
    model = nn.ModuleDict({"policy": tuned(), "value": nn.Linear(16, 1)})
    with pytest.raises(UnsupportedReshard, match=r"value\.weight.*the PEFT model itself"):
        published(model, adapter="default")
    assert published(model.policy, adapter="default")[1]


@pytest.mark.parametrize("tied", [False, True])
def test_a_file_that_has_the_embeddings_is_loaded_as_peft_loads_it(tmp_path, tied):
    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens", "lm_head"])
        return peft.get_peft_model(tiny("llama", tie_word_embeddings=tied), config)

    trainer, engine = step(build()), build()
    trainer.get_input_embeddings().base_layer.weight.data.normal_()
    trainer.save_pretrained(tmp_path)
    install(engine, *pushed(tmp_path))
    assert_same(engine.state_dict(), trainer.state_dict())


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (peft.VeraConfig, {"projection_prng_key": 3}),
        (peft.FourierFTConfig, {"random_loc_seed": 3}),
        (peft.HRAConfig, {"apply_GS": True}),
        (peft.LoraConfig, {"alpha_pattern": {"q_proj": 3}}),
    ],
)
def test_a_setting_that_changes_the_result_is_refused_by_name(kind, setting):
    def build(**changes):
        sizes = {"n_frequency": 8} if kind is peft.FourierFTConfig else {"r": 2}
        config = kind(target_modules=["q_proj"], **sizes, **changes)
        return peft.get_peft_model(tiny("llama"), config)

    with pytest.raises(UnsupportedReshard, match=f"'adapter_config.{min(setting)}'"):
        install(build(), *published(build(**setting), adapter="default"))


def test_a_setting_of_a_newer_peft_is_refused_until_the_user_allows_it(address):
    trainer, engine = step(tuned()), tuned()
    catalog, tensors = published(trainer, adapter="default")
    newer = json.loads(catalog.adapter) | {"use_novelty": True}
    assert_refused(address, "'adapter_config.use_novelty'", tensors, engine, newer)
    refit(address, tensors, engine, newer, ignore="adapter_config.use_novelty")
    assert torch.equal(logits(engine), logits(trainer))


def test_settings_that_only_concern_training_or_that_an_older_peft_lacks_need_no_argument():
    trainer, engine = step(tuned(lora_dropout=0.5, init_lora_weights="gaussian")), tuned()
    catalog, tensors = published(trainer, adapter="default")
    older = {key: value for key, value in json.loads(catalog.adapter).items() if "alpha" not in key}
    install(engine, replace(catalog, adapter=json.dumps(older)), tensors)
    assert torch.equal(logits(engine), logits(trainer))


def test_a_file_with_the_names_of_transformers_4_is_loaded_as_peft_loads_it(tmp_path):
    def build():
        return tuned(small("LlavaForConditionalGeneration")(0), target_modules=["up_proj"])

    trainer, engine = step(build()), build()
    trainer.save_pretrained(tmp_path)
    catalog, tensors = pushed(tmp_path)
    old = {n.replace("model.language_model", "language_model.model"): t for n, t in tensors.items()}
    assert old.keys().isdisjoint(tensors)
    install(engine, replace(catalog_of(old), adapter=catalog.adapter), old)
    assert_same(engine.state_dict(), trainer.state_dict())
