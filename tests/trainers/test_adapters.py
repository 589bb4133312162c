"""What the trainer's forward pass uses arrives, or is refused by name."""

import peft
import pytest
import torch
from torch import nn

from kuberefit import Publisher, Receiver, UnsupportedReshard
from kuberefit.trainer.sources.source import Source
from tests.trainers import adapters, layouts
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same, put_together

TIMEOUT = 120


def published(model, **options):
    return put_together([Source(model, **options).read()])


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", adapters.METHODS)
def test_a_peft_model_is_published_merged_and_does_not_change(method, dtype):
    model = adapters.trained(method, dtype)
    before, source = copy_of(model), Source(model)
    for _ in range(2):
        assert_same(put_together([source.read()]), adapters.merged(model))
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize(
    ("build", "method"),
    [
        *((adapters.under_fsdp2, name) for name in ("lora", "dora", "lora on the table", "oft")),
        (adapters.under_fsdp1, "lora"),
    ],
)
def test_sharded_ranks_merge_their_own_parts(ranks, build, method):
    helds, unchanged = zip(*ranks.call(adapters.read_and_compare, build, method), strict=True)
    assert_same(put_together(helds), adapters.merged(adapters.trained(method)))
    assert all(unchanged)


def test_a_merge_that_needs_other_ranks_parts_of_the_base_is_refused(ranks):
    with pytest.raises(UnsupportedReshard, match=r"adapter of .*_proj needs parts of its weight"):
        ranks.call(adapters.read_and_compare, adapters.under_fsdp1, "dora")


def test_an_adapter_that_the_user_has_merged_or_disabled_is_not_added():
    model = adapters.trained("rslora with a bias")
    source, expected = Source(model), adapters.merged(model)
    with model.disable_adapter():
        assert_same(put_together([source.read()]), tiny("qwen2").state_dict())
    model.merge_adapter()
    assert_same(put_together([source.read()]), expected)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_is_refused_by_name(kind):
    model = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UnsupportedReshard, match=r"prompt_encoder\.default\.embedding\.weight"):
        published(model)


def test_convert_is_given_the_merged_weights_unless_it_adds_the_adapters_itself():
    model = adapters.trained("dora")
    query = "model.layers.0.self_attn.q_proj"
    renamed = published(model, convert=lambda tensors: {"q": tensors[f"{query}.weight"]})
    assert_same(renamed, {"q": adapters.merged(model)[f"{query}.weight"]})

    layer = peft.get_peft_model(
        nn.Sequential(nn.Linear(4, 4)),
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0"], init_lora_weights=False),
    )

    def by_hand(w):
        change = w["0.lora_B.default.weight"] @ w["0.lora_A.default.weight"]
        return {"0.weight": w["0.base_layer.weight"] + change, "0.bias": w["0.base_layer.bias"]}

    assert_same(published(layer, convert=by_hand), adapters.merged(layer))


def test_convert_cannot_drop_an_adapter_of_a_state_dict_silently():
    def convert(tensors):
        return {n.replace("base_layer.", ""): t for n, t in tensors.items() if "lora" not in n}

    with pytest.raises(UnsupportedReshard, match=r"leaves out .*lora_A"):
        published(adapters.trained("lora").state_dict, convert=convert)


@pytest.mark.parametrize("kind", adapters.PARAMETRIZATIONS)
def test_a_parametrized_weight_reaches_a_plain_engine_and_one_of_its_own_kind(address, kind):
    trainer, alike = adapters.parametrized(kind), adapters.parametrized(kind, seed=1).eval()
    plain = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 2))
    with (
        Publisher(trainer, rendezvous=address) as publisher,
        Receiver(plain, load=plain.load_state_dict, rendezvous=address) as first,
        Receiver(alike, load=alike.load_state_dict, rendezvous=address) as second,
    ):
        for version in (1, 2):
            for parameter in trainer.train().parameters():
                parameter.data.normal_()
            before = copy_of(trainer)
            publisher.publish(version)
            assert_same(trainer.state_dict(), before)
            assert trainer[0].parametrizations.weight.training
            first.update(version, TIMEOUT), second.update(version, TIMEOUT)
            assert torch.equal(plain[0].weight, trainer.eval()[0].weight)
            assert_same(alike.state_dict(), before)


def test_a_sharded_parametrization_is_computed_if_that_takes_no_gather(ranks):
    def names(kind):
        return put_together(ranks.call(layouts.read, adapters.parametrized_under_fsdp2, kind))

    expected = adapters.parametrized("elementwise")[0].weight
    assert torch.equal(names("elementwise")["0.weight"], expected)
    assert "0.weight" not in names("spectral_norm")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "compute", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm, nn.utils.spectral_norm]
)
def test_an_adapter_on_a_computed_weight_is_refused(compute):
    config = peft.LoraConfig(r=2, target_modules="0", init_lora_weights=False)
    with pytest.raises(UnsupportedReshard, match="0 computes its weight"):
        published(peft.get_peft_model(nn.Sequential(compute(nn.Linear(8, 8))), config))
