"""Models that Megatron-Bridge builds, on four gloo ranks. Its own export is the right answer."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kuberefit
from tests.frameworks.ranks import TrainerRanks
from tests.real_engines.architectures import CONFIGS
from tests.real_engines.ranks import ROOT

pytestmark = pytest.mark.timeout(600)

QWEN = "Qwen3MoeForCausalLM"
# For each family, a part of a name that shows that the model has what sets it apart.
FAMILIES = {
    QWEN: "experts",
    "DeepseekV3ForCausalLM": "kv_b_proj",
    "Glm4MoeForCausalLM": "e_score_correction_bias",
    "GptOssForCausalLM": "experts.gate_up_proj_bias",
    "Qwen3NextForCausalLM": "linear_attn.conv1d",
    "NemotronHForCausalLM": "mixer.A_log",
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    python = ROOT / ".tools/megatron/bin/python"
    with TrainerRanks(python, "megatron_trainer", tmp_path_factory.mktemp("ranks"), 4) as ranks:
        yield ranks


@pytest.fixture
def job():
    with kuberefit.Rendezvous() as rendezvous:
        yield rendezvous.address


@pytest.fixture
def ranks(started, job):
    yield started
    started.close()


def refit(ranks, job, **options):
    """Take a step, which must arrive exactly. Return the names, and what each rank has sent."""
    ranks.step()
    sent = ranks.publish(job, **options)
    differing, names = ranks.differences(job)[0]
    assert differing == []
    return names, sent


def refits_with_no_gather(ranks, job, **options):
    for _ in range(2):
        names, sent = refit(ranks, job, **options)
        assert [tuple(each) for each in sent] == [(0, [])] * 4
    return names


@pytest.mark.parametrize("ep", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_arrives_as_bridge_exports_it_with_no_collective(ranks, job, family, ep):
    ranks.build(family, tp=2, pp=2, ep=ep)
    assert any(FAMILIES[family] in name for name in refits_with_no_gather(ranks, job))


def test_the_count_of_collectives_sees_those_of_bridges_own_export(ranks):
    ranks.build(QWEN)
    assert min(ranks.sent_by_export()) > 0


def test_virtual_stages_arrive(ranks, job):
    ranks.build(QWEN, chunks=2)
    refits_with_no_gather(ranks, job)


def test_the_layers_that_predict_more_tokens_arrive(ranks, job):
    ranks.build("DeepseekV3ForCausalLM", ep=2, num_nextn_predict_layers=1)
    assert "model.layers.4.eh_proj.weight" in refits_with_no_gather(ranks, job)


def test_a_tied_embedding_arrives_from_both_ends_of_the_pipeline(ranks, job):
    ranks.build("Qwen3ForCausalLM", tie_word_embeddings=True)
    refits_with_no_gather(ranks, job)


def test_the_mappings_run_only_for_the_first_version(ranks, job):
    ranks.build(QWEN, ep=2)
    ranks.count_exports()
    ranks.step()
    ranks.publish(job)
    assert min(ranks.count_exports()) > 0
    ranks.step()
    ranks.publish(job)
    assert ranks.count_exports() == [0] * 4


def test_a_mapping_that_cannot_be_traced_is_gathered_alone_and_named(ranks, job):
    ranks.build(QWEN, ep=2)
    ranks.normalise("linear_proj")
    (sent, (warning,)), *_ = refit(ranks, job)[1]
    assert warning.startswith("Each decoder.layers.*.self_attention.linear_proj.weight is gathered")
    assert 0 < sent < ranks.sent_by_export()[0] / 10
    assert tuple(refit(ranks, job)[1][0]) == (sent, [])


def test_shards_are_quantised_as_the_whole_tensors_would_be(ranks, job):
    ranks.build(QWEN, ep=2, hidden_size=128, head_dim=32, moe_intermediate_size=128)
    ranks.step()
    ranks.publish(job, quantize=FP8)
    differing, names = ranks.differences(job, quantize=FP8)[0]
    assert differing == []
    assert "model.layers.3.self_attn.o_proj.weight_scale_inv" in names


def test_a_model_from_a_checkpoint_needs_no_argument(ranks, job, tmp_path):
    config = AutoConfig.for_model(
        "qwen3", **CONFIGS["qwen3"] | {"vocab_size": 256, "num_hidden_layers": 2}
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    ranks.build(None, folder=str(tmp_path))
    ranks.count_exports()
    ranks.publish(job, with_bridge=False)
    assert min(ranks.count_exports()) > 0
    refits_with_no_gather(ranks, job)


def test_a_framework_gathers_with_an_old_bridge_or_one_that_exports_fp8(ranks):
    ranks.build(QWEN)
    assert all(ranks.can_trace())
    assert not any(ranks.can_trace("0.5.2") + ranks.can_trace(export_weight_dtype="fp8"))
