"""An adapter is served only on the base on which it was trained, and never counts twice."""

import copy
from itertools import product

import peft
import pytest
import torch
from torch import nn

from kuberefit import InstallFailed, Publisher, Receiver, UnsupportedReshard
from kuberefit.inference.capture.bases import BaseCheck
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
from tests.store.test_checkpoints import follow, push
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same


def compare(trainer, engine):
    BaseCheck(published(trainer, adapter="default")[0], engine)()


def test_another_checkpoint_is_refused_before_any_write_and_the_error_names_a_way_through(address):
    trainer, engine = step(tuned(0)), tuned(1)
    assert_refused(address, r"another base.*\.weight.*'base\.\*'", trainer, engine, "default")
    refit(address, trainer, engine, "default", ignore="base.*")
    assert_same(*map(peft.get_peft_model_state_dict, (engine, trainer)))


@pytest.mark.parametrize("name", ["layers.1.mlp.down_proj", "layers.0.mlp.up_proj", "norm"])
def test_one_weight_that_differs_by_a_few_percent_is_named(name):
    engine = tiny("llama")
    engine.model.get_submodule(name).weight.data.mul_(1.03)
    with pytest.raises(UnsupportedReshard, match=rf": model\.{name}\.weight differ"):
        compare(tuned(), tuned(engine))


@pytest.mark.parametrize(
    ("trainers", "engines"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16), (torch.half, torch.float32)],
    ids=str,
)
def test_a_cast_of_the_base_is_the_same_base(trainers, engines):
    compare(tuned(tiny("llama").to(trainers)), tuned(tiny("llama").to(engines)))


class FourBits(nn.Linear):
    """Holds two codes in each byte, and a scale for each row."""

    @classmethod
    def everywhere(cls, model):
        for layer in (each for each in model.model.modules() if type(each) is nn.Linear):
            scale = layer.weight.data.abs().amax(1, keepdim=True) / 7
            codes = (layer.weight.data / scale).round().add(8).byte()
            layer.weight = nn.Parameter(codes[:, ::2] << 4 | codes[:, 1::2], requires_grad=False)
            layer.register_buffer("scale", scale)
            layer.__class__ = cls
        return model

    def forward(self, x):
        codes = torch.stack([self.weight >> 4, self.weight & 15], 2).flatten(1)
        return x @ ((codes.float() - 8) * self.scale).T


@pytest.mark.parametrize("quantised", ["trainer", "engine", "trainer and engine"])
def test_a_quantised_base_is_the_same_base_and_another_one_is_still_told_apart(quantised):
    def build(side, other=False):
        model = tiny("llama")
        for layer in model.model.modules() if other else ():
            if type(layer) is nn.Linear:
                layer.weight.data.normal_()
        return tuned(FourBits.everywhere(model) if side in quantised else model)

    compare(build("trainer"), build("engine"))
    with pytest.raises(UnsupportedReshard, match=r"another base.*_proj\.weight"):
        compare(build("trainer"), build("engine", other=True))


def test_a_quantised_base_is_compared_while_the_model_does_not_compute(address):
    trainer, engine = step(tuned()), tuned(FourBits.everywhere(tiny("llama")))
    with (
        Publisher(trainer, adapter="default", rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        receiver.invalidate()
        publisher.publish(1)
        receiver.update(1, TIMEOUT)
    assert_same(*map(peft.get_peft_model_state_dict, (engine, trainer)))


def test_a_head_that_each_side_has_started_at_random_and_the_adapter_replaces_is_no_base(address):
    trainer, engine = (tuned(modules_to_save=["lm_head"]) for _ in range(2))
    engine.base_model.model.lm_head.original_module.weight.data.normal_()
    refit(address, step(trainer), engine, "default")
    assert torch.equal(logits(engine), logits(trainer))


def load_one_weight(model, address):
    with torch.no_grad():
        model.base_model.model.model.norm.weight.neg_()


def load_all_unseen_by_torch(model, address):
    for own, other in zip(model.parameters(), tuned(1).parameters(), strict=True):
        own.data.copy_(other)


def refit_one_weight(model, address):
    base = tiny("llama")
    base.model.norm.weight.data.neg_()
    with (
        Publisher(base, name="base", rendezvous=address) as publisher,
        Receiver(model, name="base", frozen="*lora_*", rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        receiver.update(1, TIMEOUT)


@pytest.mark.parametrize(
    ("side", "change"),
    [
        *product(["trainer", "engine"], [load_one_weight, load_all_unseen_by_torch]),
        ("engine", refit_one_weight),
    ],
)
def test_a_base_that_changes_between_two_versions_is_noticed(address, side, change):
    models = {"trainer": tuned(), "engine": tuned()}
    with (
        Publisher(models["trainer"], adapter="default", rendezvous=address) as publisher,
        Receiver(models["engine"], rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        receiver.update(1, TIMEOUT)
        change(models[side], address)
        publisher.publish(2)
        with pytest.raises(UnsupportedReshard, match="another base"):
            receiver.update(2, TIMEOUT)
        assert receiver.version == (None if change is refit_one_weight else 1)


def test_a_model_whose_base_is_replaced_under_its_adapter_raises_until_the_adapter_follows(address):
    trainer, engine = step(tuned()), tuned()
    with (
        Publisher(trainer, rendezvous=address) as base,
        Publisher(trainer, name="math", adapter="default", rendezvous=address) as adapter,
        Receiver(engine, frozen="*lora_*", rendezvous=address) as takes_base,
        Receiver(engine, name="math", rendezvous=address) as takes_adapter,
    ):

        def refit_base(version):
            with trainer.disable_adapter():
                base.publish(version)
            takes_base.update(version, TIMEOUT)

        adapter.publish(1)
        takes_adapter.update(1, TIMEOUT)
        refit_base(1)
        assert takes_adapter.version == 1 and torch.equal(logits(engine), logits(trainer))

        load_one_weight(trainer, address)
        refit_base(2)
        assert (takes_base.version, takes_adapter.version) == (2, None)
        with pytest.raises(InstallFailed, match="trained on another base"):
            logits(engine)
        adapter.publish(2)
        takes_adapter.update(2, TIMEOUT)
        assert torch.equal(logits(engine), logits(trainer))

        load_one_weight(trainer, address)
        refit_base(3)
        takes_adapter.close()
        with engine.disable_adapter(), trainer.disable_adapter():
            assert torch.equal(logits(engine), logits(trainer))


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changes_the_base_needs_an_engine_that_started_so(address, tmp_path, start):
    trainer = step(tuned(init_lora_weights=start))
    assert_refused(address, "another base", trainer, tuned(), "default")
    trainer.save_pretrained(tmp_path)
    with pytest.raises(UnsupportedReshard, match=f"init_lora_weights='{start}'"):
        install(tuned(), *pushed(tmp_path))
    install(engine := tuned(init_lora_weights=start), *pushed(tmp_path))
    assert torch.equal(logits(engine), logits(trainer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_pushed_adapter_is_held_to_the_base_that_its_file_names(job, tmp_path, dtype):
    (base := tiny("llama").to(dtype)).save_pretrained(tmp_path / "base")
    trainer, engine = step(tuned(type(base).from_pretrained(tmp_path / "base"))), tuned(base)
    trainer.save_pretrained(tmp_path / "adapter")
    follow(job, engine, name="math")
    push(job, tmp_path / "adapter", name="math")
    assert torch.equal(logits(engine), logits(trainer))
    other = job.receiver(tuned(1), name="math", transport="auto")
    with pytest.raises(UnsupportedReshard, match="another base"):
        other.update(1, TIMEOUT)


def test_an_adapters_bare_tensors_are_held_to_the_base_that_its_config_names(address, tmp_path):
    (base := tiny("llama")).save_pretrained(tmp_path)
    trainer, engine = step(tuned(type(base).from_pretrained(tmp_path))), tuned(base)
    tensors, config = peft.get_peft_model_state_dict(trainer), trainer.peft_config["default"]
    assert_refused(address, "another base", tensors, tuned(1), config)
    refit(address, tensors, engine, config)
    assert torch.equal(logits(engine), logits(trainer))


def test_an_engine_on_dummy_weights_takes_the_adapter_once_it_has_the_base(address):
    trainer, engine = step(tuned(init_lora_weights="pissa")), tuned(1)
    with (
        Publisher(trainer, rendezvous=address) as base,
        Publisher(trainer, name="math", adapter="default", rendezvous=address) as adapter,
        Receiver(engine, frozen="*lora_*", rendezvous=address) as takes_base,
        Receiver(engine, name="math", rendezvous=address) as takes_adapter,
    ):
        with pytest.raises(UnsupportedReshard, match=r"count twice.*disable_adapter"):
            base.publish(1)
        with trainer.disable_adapter():
            base.publish(1)
        adapter.publish(1)
        with pytest.raises(UnsupportedReshard, match="another base"):
            takes_adapter.update(1, TIMEOUT)
        takes_base.update(1, TIMEOUT)
        takes_adapter.update(1, TIMEOUT)
    assert_same(engine.state_dict(), trainer.state_dict())


def test_an_adapter_goes_out_merged_while_it_is_zero_or_once_it_no_longer_goes_out_alone(address):
    trainer = tuned()
    with Publisher(trainer, name="math", adapter="default", rendezvous=address):
        assert_same(published(trainer)[1], tiny("llama").state_dict())
        step(trainer).merge_adapter()
        with pytest.raises(UnsupportedReshard, match="count twice"):
            published(trainer.get_base_model())
    assert_same(published(trainer)[1], copy.deepcopy(trainer).unload().state_dict())


def test_a_base_with_the_adapter_merged_in_is_another_base():
    trainer = step(tuned())
    with pytest.raises(UnsupportedReshard, match="another base"):
        compare(trainer, tuned(copy.deepcopy(trainer).merge_and_unload()))


def test_a_trainer_whose_adapter_is_merged_for_the_moment_still_has_its_base():
    trainer = step(tuned())
    trainer.merge_adapter()
    compare(trainer, tuned())


def test_a_new_base_does_not_overwrite_an_adapter_that_the_engine_has_merged(address):
    engine = step(tuned())
    engine.merge_adapter()
    assert_refused(address, "unmerge_adapter", tiny("llama"), engine, frozen="*lora_*")
