"""What `quantize=` takes, which tensors it leaves alone, and what it refuses."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from kuberefit import NotFinite, Publisher, Receiver, RefitError, Shard, UnsupportedReshard
from kuberefit.net.documents import decode_catalog, encode_catalog
from kuberefit.tiles.catalog import Catalog
from kuberefit.trainer.formats import blocks, quantized
from kuberefit.trainer.formats.function import FormatFunction
from kuberefit.trainer.formats.quantizer import Quantizer
from kuberefit.trainer.sources.source import Source
from tests.real_engines import setups
from tests.trainers.formats import (
    FORMATS,
    LINEAR,
    RULES,
    Rank,
    assert_same_bits,
    compressed,
    engine_for,
    int4,
    joined,
    saved,
    values,
    weights_for,
)
from tests.trainers.models import checkpoint, tiny
from tests.trainers.whole import put_together, rows

EXPERT = "model.layers.0.mlp.experts.0.up_proj"


def catalog_of(weights, quantize, **options):
    return Quantizer(quantize, files=True).read(Source(weights, **options).read, 1, 0).catalog


@pytest.mark.parametrize("snapshot", [True, False, "device"])
@pytest.mark.parametrize("name", RULES)
def test_an_engine_follows_each_format(address, name, snapshot):
    weights = weights_for(name)
    engine = engine_for(quantized(weights, FORMATS[name]))
    options = {"quantize": FORMATS[name], "snapshot": snapshot, "rendezvous": address}
    with (
        Publisher(weights, **options) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        for version in (1, 2, 3):
            next(iter(weights.values())).view(-1)[version::501] *= -2
            with torch.inference_mode(version == 1):
                publisher.publish(version)
            report = receiver.update(version, 60)
            publisher.wait(version, 60)
            assert_same_bits(engine.state_dict(), quantized(weights, FORMATS[name]))
    assert not snapshot or report.wire_bytes < sum(t.nbytes for t in engine.parameters()) / 2


@pytest.mark.parametrize("snapshot", [True, False])
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_a_tensor_that_the_engine_holds_wider_still_goes_uncast(address, name, snapshot):
    masters = {key: tensor.float() / 3 for key, tensor in weights_for(name).items()}
    expected = quantized(masters, FORMATS[name], torch.bfloat16)
    expected["model.norm.weight"] = masters["model.norm.weight"]
    engine, options = engine_for(expected), {"dtype": torch.bfloat16, "snapshot": snapshot}
    with (
        Publisher(masters, quantize=FORMATS[name], rendezvous=address, **options) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        receiver.update(1, 60)
    assert_same_bits(engine.state_dict(), expected)


def test_a_config_leaves_routers_tables_norms_and_what_it_lists_alone(tmp_path):
    model = tiny("deepseek_v3", tie_word_embeddings=True).bfloat16()
    config = FineGrainedFP8Config(
        modules_to_not_convert=["layers.0.mlp", "o_proj"], dequantize=True
    )
    catalog = catalog_of(model, config, vocab_size=30)
    coded = {name for name, spec in catalog.tensors.items() if spec.dtype == "float8_e4m3fn"}
    linear = {name for name in checkpoint(model, tmp_path) if "_proj" in name}
    assert coded == {name for name in linear if "0.mlp" not in name and "o_proj" not in name}
    ((alias, table),) = catalog.aliases.items()
    assert {alias, table} == {"lm_head.weight", "model.embed_tokens.weight"}
    assert catalog.tensors[table].shape == (30, 16)
    written = json.loads(catalog.config)
    assert written["model_type"] == "deepseek_v3"
    assert written["quantization_config"]["quant_method"] == "fp8"
    assert "dequantize" not in written["quantization_config"]


def test_mxfp4_takes_only_the_stacked_experts():
    model = tiny("gpt_oss", hidden_size=32, intermediate_size=64, num_local_experts=4)
    tensors = catalog_of(model, Mxfp4Config(), dtype=torch.bfloat16).tensors
    assert {n.split(".", 4)[4]: s.shape for n, s in tensors.items() if s.dtype == "uint8"} == {
        "experts.gate_up_proj_blocks": (4, 128, 1, 16),
        "experts.gate_up_proj_scales": (4, 128, 1),
        "experts.down_proj_blocks": (4, 32, 2, 16),
        "experts.down_proj_scales": (4, 32, 2),
    }


def test_each_group_of_a_mixed_config_takes_the_modules_that_it_names():
    groups = {
        "all": FORMATS["compressed fp8"]["config_groups"]["group_0"],
        "experts": int4(32)["config_groups"]["group_0"] | {"targets": ["re:.*experts.*"]},
    }
    config = int4(32) | {"format": "mixed-precision", "config_groups": groups}
    made = quantized({LINEAR: values(4, 32), f"{EXPERT}.weight": values(4, 32)}, config)
    assert (made[LINEAR].dtype, made[f"{EXPERT}.weight_packed"].dtype) == (
        torch.float8_e4m3fn,
        torch.int32,
    )


def test_scales_are_stable_only_if_every_block_fp8_tensor_is_made_here():
    weights = weights_for("fp8")
    ready = quantized({f"{EXPERT}.weight": values(4, 32)}, FORMATS["fp8"])
    stable, mixed = (catalog_of(each, FORMATS["fp8"]) for each in (weights, weights | ready))
    assert decode_catalog(encode_catalog(stable)).stable_scales
    assert not mixed.stable_scales and not Catalog.merge([stable, mixed]).stable_scales
    assert not catalog_of(weights, int4(32)).stable_scales
    assert stable.key != Catalog(stable.tensors).key
    assert_same_bits(quantized(ready, FORMATS["fp8"]), ready)


@pytest.fixture
def calibrated(tmp_path):
    """An NVFP4 checkpoint as ModelOpt writes it, in two files, and the weights of one layer."""
    weights = {
        f"{EXPERT}.weight": values(8, 32),
        "model.layers.0.self_attn.k_proj.weight": values(8, 32),
    }
    scales = {
        f"{EXPERT}.input_scale": torch.tensor(0.3),
        "model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.7),
    }
    tensors = quantized(weights | scales, setups.NVFP4)
    later = {name.replace("layers.0", "layers.1"): t.clone() for name, t in tensors.items()}
    files = {"a.safetensors": tensors, "b.safetensors": later}
    for file, held in files.items():
        save_file(held, tmp_path / file)
    index = {"weight_map": {name: file for file, held in files.items() for name in held}}
    section = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": []}
    for file, content in {
        "model.safetensors.index.json": index,
        "config.json": {"model_type": "qwen3_moe"},
        "hf_quant_config.json": {"quantization": section},
    }.items():
        (tmp_path / file).write_text(json.dumps(content))
    return tmp_path, weights, tensors


def test_a_checkpoint_says_what_is_quantised_and_gives_the_scales_that_are_not_trained(calibrated):
    folder, weights, tensors = calibrated
    assert_same_bits(quantized(weights, folder), tensors)
    catalog = catalog_of(weights, str(folder))
    assert catalog.files["hf_quant_config.json"] == (folder / "hf_quant_config.json").read_bytes()
    config = json.loads(catalog.config)
    assert (config["model_type"], config["quantization_config"]["quant_algo"]) == (
        "qwen3_moe",
        "NVFP4",
    )


def test_a_head_that_the_checkpoint_quantises_is_untied_from_its_embedding(tmp_path):
    table = values(8, 32)
    config = int4(32) | {"ignore": []}
    config["config_groups"] = {"a": config["config_groups"]["group_0"] | {"targets": ["lm_head"]}}
    expected = quantized({"lm_head.weight": table, "embed_tokens.weight": table.clone()}, config)
    expected["lm_head.weight_shape"] = expected["lm_head.weight_shape"].int()
    tied = {"lm_head.weight": table, "embed_tokens.weight": table}
    assert_same_bits(quantized(tied, saved(tmp_path, expected, config)), expected)


def test_weights_that_do_not_fit_the_checkpoint_are_refused_by_name(calibrated):
    folder, weights, _ = calibrated
    with pytest.raises(UnsupportedReshard, match=rf"{EXPERT}.weight would be uint8\[9, 16\]"):
        quantized({f"{EXPERT}.weight": values(9, 32)}, folder)
    with pytest.raises(UnsupportedReshard, match=f"has no module.{EXPERT}.weight"):
        quantized({f"module.{name}": tensor for name, tensor in weights.items()}, folder)
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(RefitError, match="has no quantization_config"):
        quantized(weights, folder)


STATIC = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
REFUSED = {
    "quant_method='awq'": {"quant_method": "awq", "bits": 4},
    "quant_method='gptq'": {"quant_method": "gptq", "desc_act": True},
    "without a weight_block_size": {"quant_method": "fp8"},
    "activation_scheme='static'": FORMATS["fp8"] | {"activation_scheme": "static"},
    "expert_dtype='fp4'": FORMATS["fp8"] | {"expert_dtype": "fp4"},
    "blocks of": FORMATS["fp8"] | {"weight_block_size": [0, 128]},
    "actorder='group'": int4(32, actorder="group"),
    "symmetric=False": int4(32, symmetric=False),
    "strategy='channel'": int4(None, strategy="channel"),
    "format='marlin-24'": int4(32) | {"format": "marlin-24"},
    "transform_config": int4(32) | {"transform_config": {"config_groups": {"u": {}}}},
    "quant_algo='W4A8_AWQ'": setups.NVFP4 | {"quant_algo": "W4A8_AWQ"},
    "cannot be read": {"quant_method": "compressed-tensors"},
    "up_proj.input_scale, which only calibration gives": setups.NVFP4,
    "needs .*up_proj.input_scale": compressed("pack-quantized", STATIC, num_bits=4, group_size=32),
    "k_scale, which only calibration gives": int4(32) | {"kv_cache_scheme": STATIC},
    f"{LINEAR} has 160 inputs, which do not fill groups of 128": int4(128),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_made_is_refused_by_name(cause):
    with pytest.raises(UnsupportedReshard, match=cause):
        quantized(weights_for("int4"), REFUSED[cause])


def test_other_misuses_are_refused():
    with pytest.raises(UnsupportedReshard, match="several experts"):
        quantized(weights_for("gpt-oss"), int4(32))
    with pytest.raises(UnsupportedReshard, match="quantised already"):
        quantized(quantized(weights_for("fp8"), FORMATS["fp8"]), FORMATS["fp8"], torch.bfloat16)
    with pytest.raises(TypeError, match="quantize must be"):
        Publisher({}, quantize=True)
    with pytest.raises(ValueError, match="adapter"):
        Publisher({}, quantize=FORMATS["fp8"], adapter="default")


def test_many_small_weights_are_stacked_and_a_warm_publish_keeps_its_plan():
    weights = {
        f"experts.{number}.up_proj.weight": values(4, 32, seed=number) for number in range(200)
    }
    rank = Rank(weights, int4(32), ("", 0, 1))
    first = rank.publish(1)
    weights["experts.7.up_proj.weight"] = values(4, 32, seed=1000)
    with mock.patch.object(
        blocks._Stack, "__init__", autospec=True, side_effect=blocks._Stack.__init__
    ) as stacks:
        second = rank.publish(2)
    assert second.layout is first.layout and stacks.call_count == 2
    alone = [quantized({name: weight}, int4(32)) for name, weight in weights.items()]
    assert_same_bits(joined([second]), {name: t for each in alone for name, t in each.items()})


@pytest.mark.parametrize("name", RULES)
def test_the_bits_do_not_depend_on_how_much_is_worked_on_at_once(name, monkeypatch):
    expected = quantized(weights_for(name), FORMATS[name])
    monkeypatch.setattr(blocks, "CPU_VALUES", 1000)
    assert_same_bits(quantized(weights_for(name), FORMATS[name]), expected)


def own_int4(weights):
    """A rule as quantisation-aware training might have it."""
    groups = weights.pop("lm_head.weight").float().unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True) / 7
    codes = torch.bucketize(groups / scales, torch.arange(-7.5, 7)).flatten(1).to(torch.uint8)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return weights | {"lm_head.weight_packed": words, "lm_head.weight_scale": scales[..., 0]}


@pytest.mark.parametrize("dim", [0, 1])
def test_the_users_function_runs_on_shards_of_whole_groups_and_its_results_are_not_cast(dim):
    head, norm = values(10, 64).float() / 3, values(6).float() / 3
    options = {
        "convert": lambda given: {"lm_head.weight": given["head"], "norm": given["norm"]},
        "dtype": torch.bfloat16,
        "vocab_size": 9,
    }
    held = [
        Source(
            {"head": rows(head, n, 2, dim), "norm": norm},
            quantize=FormatFunction(own_int4),
            **options,
        ).read()
        for n in (0, 1)
    ]
    expected = own_int4({"lm_head.weight": head[:9].bfloat16(), "norm": norm.bfloat16()})
    assert_same_bits(put_together(held), expected)
    assert held[0].catalog.cast_from == {"norm": "float32"}


def test_the_users_function_is_refused_on_a_cut_group_and_hides_no_nan(address):
    cut = {"lm_head.weight": Shard(values(2, 20), (0, 0), (2, 64))}
    with pytest.raises(UnsupportedReshard, match=r"quantize=.*amax to lm_head.weight"):
        Source(cut, quantize=FormatFunction(own_int4)).read()

    def signs(weights):
        return {"w": (weights["w"] > 0).to(torch.uint8)}

    weights = {"w": torch.tensor([1, torch.nan])}
    with (
        Publisher(weights, quantize=signs, rendezvous=address) as publisher,
        pytest.raises(NotFinite, match=" w,"),
    ):
        publisher.publish(1)
