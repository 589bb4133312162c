"""Each of PEFT's methods arrives exactly, merged and alone, or is refused with its cause."""

import peft
import pytest
import torch

from kuberefit import UnsupportedReshard
from tests.models import methods
from tests.models.rig import TOKENS, install, published, pushed, step, tuned
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same

PROMPTS = dict.fromkeys(
    ["CARTRIDGE", "CPT", "MULTITASK_PROMPT_TUNING", "PREFIX_TUNING", "PROMPT_TUNING", "P_TUNING"],
    "a learned prompt",
)
NOT_ALONE = PROMPTS | {"SHIRA": "in another form.*merge"}
NOT_MERGED = PROMPTS | dict.fromkeys(["BEFT", "LILY", "POLY", "SHADOW"], "cannot merge.*adapter=")
NOT_MERGED["ADAPTION_PROMPT"] = "depends on the input.*adapter="


def trained(method):
    return step(methods.adapted(method, seed=1))


@torch.no_grad()
def answer(model):
    tasks = {"task_ids": torch.tensor([0])} if "POLY" in model.peft_type else {}
    return model(input_ids=TOKENS, **tasks).logits


@pytest.mark.parametrize("method", sorted(set(methods.NAMES) - NOT_ALONE.keys()))
def test_alone_from_a_trainer_or_from_its_file_it_computes_what_the_trainer_does(method, tmp_path):
    trainer = trained(method)
    trainer.save_pretrained(tmp_path)
    for source in (published(trainer, adapter="default"), pushed(tmp_path)):
        engine = methods.adapted(method, seed=2)
        assert not torch.equal(answer(engine), answer(trainer))
        install(engine, *source)
        assert torch.equal(answer(engine), answer(trainer))


@pytest.mark.parametrize("method", sorted(set(methods.NAMES) - NOT_MERGED.keys()))
def test_merged_it_is_what_merge_and_unload_gives(method):
    trainer, engine = trained(method), tiny("llama", 1)
    install(engine, *published(trainer))
    assert_same(engine.state_dict(), trainer.merge_and_unload().state_dict())


@pytest.mark.parametrize(("method", "cause"), NOT_ALONE.items())
def test_one_that_cannot_go_alone_is_refused_with_the_cause(method, cause, tmp_path):
    trainer = trained(method)
    with pytest.raises(UnsupportedReshard, match=cause):
        published(trainer, adapter="default")
    trainer.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedReshard, match=cause):
        install(methods.adapted(method, seed=2), *pushed(tmp_path))


@pytest.mark.parametrize(("method", "cause"), NOT_MERGED.items())
def test_one_that_cannot_be_merged_is_refused_with_the_cause(method, cause):
    with pytest.raises(UnsupportedReshard, match=cause):
        published(trained(method))


def test_a_mixture_of_adapters_is_not_merged_as_if_all_applied_and_goes_alone(tmp_path):
    def build(seed):
        folders = {name: str(tmp_path / name) for name in "01"}
        config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=16, adapters=folders)
        base = tiny("llama", use_cache=False)
        torch.manual_seed(seed)
        return peft.get_peft_model(base, config).eval()

    for name in "01":
        step(tuned()).save_pretrained(tmp_path / name)
    trainer, engine = step(build(1)), build(2)
    with pytest.raises(UnsupportedReshard, match="depends on the input"):
        published(trainer)
    install(engine, *published(trainer, adapter="default"))
    assert torch.equal(answer(engine), answer(trainer))
