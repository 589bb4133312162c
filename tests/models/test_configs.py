"""An engine whose config computes otherwise refuses, and one that only spells it otherwise not."""

import json

import pytest
import torch
import transformers
from torch import nn

from kuberefit import Publisher, Receiver, UnsupportedReshard
from kuberefit.inference.capture.configs import check_config
from kuberefit.tiles.catalog import Catalog
from kuberefit.trainer.sources.pretrained import saved_config, settings
from tests.models.rig import TIMEOUT, assert_refused, logits, refit
from tests.trainers.models import SIZES, config, tiny
from tests.trainers.whole import assert_same

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
SLIDING = {"use_sliding_window": True, "max_window_layers": 1}


def check(trainer, engine, **options):
    fields = trainer if isinstance(trainer, dict) else json.loads(trainer.to_json_string())
    check_config(Catalog({}, config=json.dumps(fields)), engine, **options)


def test_another_rope_is_refused_before_any_write_and_the_error_names_a_way_through(address):
    trainer, engine = tiny("llama"), tiny("llama", 1, rope_theta=1e6)
    complaint = r"rope_theta=10000.0.*1000000.0.*'config.rope_parameters.rope_theta' in ignore="
    assert_refused(address, complaint, trainer, engine)
    refit(address, trainer, engine, ignore="config.rope_parameters.rope_theta")
    assert_same(engine.state_dict(), trainer.state_dict())


def test_a_config_that_the_trainer_changes_is_read_again(address):
    trainer, engine = tiny("gemma2"), tiny("gemma2", 1)
    with (
        Publisher(trainer, rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        receiver.update(1, TIMEOUT)
        trainer.config.final_logit_softcapping = 0.5
        publisher.publish(2)
        with pytest.raises(UnsupportedReshard, match=r"final_logit_softcapping=0\.5"):
            receiver.update(2, TIMEOUT)
        engine.config.final_logit_softcapping = 0.5
        publisher.publish(3)
        receiver.update(3, TIMEOUT)
    assert torch.equal(logits(engine), logits(trainer))


def test_only_a_field_that_may_compute_counts_as_a_change_however_deep_it_lies():
    model = tiny("llama")
    inner = model.config.text_config = config("llama")
    before = settings(model)
    model.config.use_cache, inner.attention_dropout = False, 0.3
    assert settings(model) == before
    inner.rope_parameters["rope_theta"] = 5.0
    assert settings(model) != before


def test_a_users_own_object_in_the_config_does_not_turn_the_comparison_off(address):
    trainer = tiny("llama")
    trainer.config.callback = object()
    assert_refused(address, "rms_norm_eps", trainer, tiny("llama", rms_norm_eps=1e-3))


@pytest.mark.parametrize(
    ("kind", "trainers", "engines", "field"),
    [
        ("llama", {}, {"num_hidden_layers": 1}, "num_hidden_layers"),
        ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {}, {"is_causal": False}, "is_causal"),
        ("llama", {"rope_parameters": YARN}, {}, "rope_type"),
        ("llama", {"rope_parameters": YARN}, {"rope_parameters": YARN | {"beta_fast": 8}}, "beta"),
        (
            "llama",
            {"rope_parameters": DYNAMIC},
            {"rope_parameters": DYNAMIC, "max_position_embeddings": 8},
            "max_position_embeddings",
        ),
        ("qwen2", SLIDING | {"sliding_window": 2}, SLIDING | {"sliding_window": 3}, "window"),
        ("qwen2", SLIDING, {}, "layer_types"),
        ("mistral", {"sliding_window": 2}, {"sliding_window": None}, "sliding_window"),
        ("gemma2", {}, {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("qwen3_moe", {}, {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("qwen3_moe", {}, {"norm_topk_prob": True}, "norm_topk_prob"),
    ],
)
def test_a_field_that_computes_is_named(kind, trainers, engines, field):
    with pytest.raises(UnsupportedReshard, match=field):
        check(config(kind, **json.loads(json.dumps(trainers))), config(kind, **engines))


def test_another_architecture_with_the_same_tensors_is_refused():
    with pytest.raises(UnsupportedReshard, match=r"model_type='gemma'.*'config\.\*'"):
        check(config("gemma"), config("llama"))
    check(config("gemma"), config("llama"), ignore=["config.*"])


def test_a_glob_for_tensors_lets_no_field_through():
    with pytest.raises(UnsupportedReshard, match="hidden_act"):
        check(config("llama"), config("llama", hidden_act="gelu"), ignore=["*act*"])


def test_what_changes_no_result_needs_no_argument(address):
    training = {"attention_dropout": 0.1, "use_cache": False, "initializer_range": 1.0}
    training |= {"output_router_logits": True, "router_aux_loss_coef": 0.5, "eos_token_id": 7}
    training |= {"max_position_embeddings": 64, "a_frameworks_note": 3}
    trainer, engine = tiny("mixtral", **training), tiny("mixtral", 1)
    refit(address, trainer, engine)
    assert torch.equal(logits(engine), logits(trainer))


def test_a_config_of_transformers_4_is_read_as_the_engines_release_reads_it():
    old = SIZES | {"model_type": "qwen2", "torch_dtype": "bfloat16", "rope_theta": 1000000}
    old |= {"sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 21}
    old["rope_scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
    check(old, config("qwen2", rope_parameters=YARN | {"rope_theta": 1e6}))
    with pytest.raises(UnsupportedReshard, match="rope_theta"):
        check(old, config("qwen2", rope_parameters=dict(YARN)))


def test_an_engine_whose_class_has_the_spelling_of_transformers_4_takes_that_of_5():
    class Old(transformers.PreTrainedConfig):
        model_type = "llama"

        def __init__(self, rope_theta=1e4, **fields):
            super().__init__()
            vars(self).update(rope_theta=rope_theta, **fields)

    check(config("llama", rope_theta=5e5), Old(5e5))
    with pytest.raises(UnsupportedReshard, match="rope_theta"):
        check(config("llama", rope_theta=5e5), Old())


def test_what_engines_write_into_their_configs_is_no_difference():
    trainer, engine = (config("deepseek_v3", rope_parameters=dict(YARN)) for _ in range(2))
    engine.rope_parameters["rope_type"] = "deepseek_yarn"
    engine.update({"context_len": 8, "quantization_config": {"bits": 4}})
    engine.update({"swa_num_key_value_heads": 4, "num_key_value_heads": 1})
    check(trainer, engine)
    engine.update({"model_type": "deepseek_mtp", "num_hidden_layers": 1})
    check(trainer, engine, draft=True)
    with pytest.raises(UnsupportedReshard, match="num_hidden_layers"):
        check(trainer, engine)


def test_an_engines_own_class_is_held_to_what_the_trainer_has_written_and_not_to_its_defaults():
    class Flat(transformers.PreTrainedConfig):
        model_type = "gemma3"
        query_pre_attn_scalar: int = 1
        derived: int = 0

    trainer = transformers.Gemma3Config(text_config={"query_pre_attn_scalar": 3})
    check(trainer, Flat(query_pre_attn_scalar=3, derived=1))
    with pytest.raises(UnsupportedReshard, match="query_pre_attn_scalar"):
        check(trainer, Flat())


def test_the_text_model_of_a_vision_model_is_compared_on_either_side():
    def vision(**changes):
        return transformers.Gemma3Config(text_config=SIZES | changes)

    check(vision().text_config, vision())
    check(vision(), vision().text_config)
    other = vision(query_pre_attn_scalar=3)
    for pair in ((vision(), other), (vision().text_config, other), (vision(), other.text_config)):
        with pytest.raises(UnsupportedReshard, match="query_pre_attn_scalar"):
            check(*pair)


def test_the_config_is_found_within_a_users_own_wrapper():
    catalog = Catalog({}, config=saved_config(tiny("llama")))
    with pytest.raises(UnsupportedReshard, match="hidden_act"):
        check_config(catalog, nn.Sequential(tiny("llama", hidden_act="gelu")))
