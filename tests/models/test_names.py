"""A model takes what `from_pretrained` would load into it, however each side was built."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from kuberefit import RefitError
from tests.models.rig import install, logits, published, pushed, refit, step, tuned
from tests.store.test_checkpoints import follow, push
from tests.trainers.models import checkpoint, tiny
from tests.trainers.whole import assert_same

GPT2 = "openai-community/gpt2"


def test_the_real_gpt2_is_pushed_into_the_model_that_was_loaded_from_it(job):
    folder = Path(snapshot_download(GPT2, allow_patterns=["config.json", "model.safetensors"]))
    cold, engine = (transformers.GPT2LMHeadModel.from_pretrained(folder) for _ in range(2))
    for parameter in engine.parameters():
        parameter.data = torch.ones_like(parameter)
    follow(job, engine)
    push(job, folder)
    expected = cold.state_dict()
    assert [n for n, tensor in engine.state_dict().items() if not tensor.equal(expected[n])] == []


def test_a_bare_models_checkpoint_and_one_with_a_head_each_load_into_the_other_class(tmp_path):
    whole, engine = (tiny("mixtral", seed, tie_word_embeddings=True) for seed in (0, 1))
    whole.model.save_pretrained(tmp_path / "bare")
    whole.save_pretrained(tmp_path / "whole")
    install(engine, *pushed(tmp_path / "bare"))
    assert_same(engine.state_dict(), whole.state_dict())
    install(bare := tiny("mixtral", 2).model, *pushed(tmp_path / "whole"))
    assert_same(bare.state_dict(), whole.model.state_dict())


def test_the_names_of_the_first_berts_are_taken(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    saved, engine = (step(transformers.BertModel(config)) for _ in range(2))
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in checkpoint(saved, tmp_path).items()
    }
    save_file(old, tmp_path / "model.safetensors")
    install(engine, *pushed(tmp_path))
    assert_same(engine.state_dict(), saved.state_dict())


def test_an_engine_that_was_loaded_from_fused_experts_takes_them_one_by_one(address, tmp_path):
    tiny("mixtral", 1).save_pretrained(tmp_path, save_original_format=False)
    trainer, engine = tiny("mixtral"), transformers.MixtralForCausalLM.from_pretrained(tmp_path)
    refit(address, trainer, engine)
    assert_same(engine.state_dict(), trainer.state_dict())


def test_experts_are_copied_with_no_loader_and_some_of_them_may_be_frozen():
    trainer, engine = tiny("mixtral"), tiny("mixtral", 1)
    catalog, tensors = published(trainer)
    assert not install(tiny("mixtral", 1), catalog, tensors).replayed
    before = engine.model.layers[0].mlp.experts.down_proj[0].clone()
    most = {name: tensor for name, tensor in tensors.items() if "experts.0." not in name}
    install(engine, *published(most), frozen=["*experts*"])
    own, theirs = (model.model.layers[0].mlp.experts.down_proj for model in (engine, trainer))
    assert torch.equal(own[0], before) and torch.equal(own[1:], theirs[1:])


def test_experts_of_another_size_are_refused_with_both_shapes():
    _, tensors = published(tiny("mixtral", intermediate_size=8))
    with pytest.raises(RefitError, match=r"experts\.0\.w2.*\[4, 16, 8\].*\[4, 16, 24\]"):
        install(tiny("mixtral"), *published(tensors))


def test_a_tied_checkpoint_fills_the_head_of_an_engine_that_has_lost_the_tie(tmp_path):
    saved, engine = tiny("llama", tie_word_embeddings=True), tiny("llama", 1)
    saved.save_pretrained(tmp_path)
    install(engine, *pushed(tmp_path))
    assert torch.equal(logits(engine), logits(saved))


@pytest.mark.parametrize(
    "wrap", [lambda model: model, torch.compile, lambda model: model.get_base_model()]
)
def test_a_peft_engine_takes_its_base_under_the_checkpoints_names(wrap):
    def with_lora(seed):
        return tuned(tiny("mixtral", seed), target_modules=["q_proj"])

    engine = with_lora(1)
    install(wrap(engine), *published(tiny("mixtral")), frozen=["*lora_*"])
    assert torch.equal(logits(engine), logits(with_lora(0)))
