"""Each format's rule against its reference. tests/real_engines has those that are an engine's."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kuberefit import NotFinite
from kuberefit.trainer.formats import quantized
from tests.trainers.formats import (
    EXPERTS,
    FORMATS,
    LINEAR,
    RULES,
    Rank,
    assert_same_bits,
    int4,
    joined,
    saved,
    values,
    weights_for,
)

MODULE = LINEAR.removesuffix("weight")
GATE = LINEAR.replace("up_proj", "gate_proj")


def by_library(weight, config, preset, global_scale=None, **changes):
    """Quantise and pack a weight with compressed-tensors."""
    arguments = preset_name_to_scheme(preset, ["Linear"]).weights.model_copy(update=changes)
    groups = weight.unflatten(1, (-1, arguments.group_size))
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale)
    state = {"weight": weight, "weight_scale": scales}
    if global_scale is not None:
        state["weight_global_scale"] = global_scale
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    made = BaseCompressor.get_value_from_registry(config["format"]).compress(state, scheme)
    return {MODULE + name: tensor for name, tensor in made.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group", [32, 128])
def test_int4_is_that_of_compressed_tensors(dtype, group):
    weight = values(70, 4096).to(dtype)
    expected = by_library(weight, int4(group), "W4A16", group_size=group)
    assert_same_bits(quantized({LINEAR: weight}, int4(group)), expected)


def test_mxfp4_is_that_of_compressed_tensors():
    weight, config = values(70, 4096), FORMATS["compressed mxfp4"]
    assert_same_bits(quantized({LINEAR: weight}, config), by_library(weight, config, "MXFP4A16"))


def test_nvfp4_is_that_of_compressed_tensors_under_the_checkpoints_global_scale(tmp_path):
    weight, config = values(70, 4096), FORMATS["compressed nvfp4"]
    global_scale = (6 * 448 / weight.abs().max().float()).reshape(1)
    base = saved(tmp_path, by_library(weight.float(), config, "NVFP4A16", global_scale), config)
    grown = weight * 1.1
    expected = by_library(grown.float(), config, "NVFP4A16", global_scale)
    assert_same_bits(quantized({LINEAR: grown}, base), expected)


def test_modelopt_spells_the_same_nvfp4_with_the_reciprocal_global_scale():
    ours, theirs = (
        quantized({LINEAR: values(9, 64)}, FORMATS[f]) for f in ("nvfp4", "compressed nvfp4")
    )
    reciprocal = 1 / theirs[f"{LINEAR}_global_scale"][0]
    renamed = {LINEAR: theirs[f"{LINEAR}_packed"], f"{LINEAR}_scale_2": reciprocal}
    assert_same_bits(ours, renamed | {f"{LINEAR}_scale": theirs[f"{LINEAR}_scale"]})


@pytest.mark.parametrize("name", ["nvfp4", "compressed nvfp4"])
def test_a_weight_that_outgrows_its_global_scale_is_not_clipped_and_takes_its_partner(
    tmp_path, name
):
    other = LINEAR.replace("layers.0", "layers.1")
    weights = {each: values(8, 64).clamp(-0.1, 0.1) for each in (LINEAR, GATE, other)}
    before = quantized(weights, FORMATS[name])
    after = quantized(
        weights | {LINEAR: weights[LINEAR] * 8}, saved(tmp_path, before, FORMATS[name])
    )
    codes, ending, ratio = (
        ("", "_scale_2", 8) if name == "nvfp4" else ("_packed", "_global_scale", 1 / 8)
    )
    ratios = [float(after[each + ending] / before[each + ending]) for each in weights]
    assert ratios == [ratio, ratio, 1]
    assert all(after[each + codes].equal(before[each + codes]) for each in weights)
    assert after[f"{LINEAR}_scale"].float().equal(before[f"{LINEAR}_scale"].float())
    assert after[f"{GATE}_scale"].float().equal(before[f"{GATE}_scale"].float() / 8)


def test_released_mxfp4_weights_get_their_values_back():
    random = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (2, 40, 8, 16), dtype=torch.uint8, generator=random)
    for group in range(8):  # So that each of the eight magnitudes is the largest of some groups.
        low, high = (blocks[:, :, group] >> shift & 15 for shift in (0, 4))
        low, high = (each & 8 | (each & 7).clamp(max=group) for each in (low, high))
        blocks[:, :, group] = low | high << 4
    scales = torch.randint(100, 140, (2, 40, 8), dtype=torch.uint8, generator=random)
    released = convert_moe_packed_tensors(blocks, scales)
    made = quantized({EXPERTS: released}, FORMATS["gpt-oss"])
    again = convert_moe_packed_tensors(made[f"{EXPERTS}_blocks"], made[f"{EXPERTS}_scales"])
    assert_same_bits({"": again}, {"": released})


@pytest.mark.parametrize(
    ("largest", "scale", "code"),
    [(448, 1, 448), (464, 1, 448), (466, 2, 240), (234, 1, 240), (232, 0.5, 448), (0, 2**-22, 0)],
)
def test_block_fp8_halves_a_scale_whose_largest_code_would_be_224(largest, scale, code):
    made = quantized({LINEAR: torch.tensor([[-largest, 0]]).bfloat16()}, FORMATS["fp8"])
    assert (made[f"{LINEAR}_scale_inv"].item(), made[LINEAR][0, 0].item()) == (scale, -code)


@pytest.mark.parametrize("name", RULES)
def test_weights_are_first_cast_to_the_dtype_that_would_be_sent(name):
    masters = {
        n: w.float() * (1 + values(*w.shape) / 4).float() / 3 for n, w in weights_for(name).items()
    }
    expected = quantized({n: w.bfloat16() for n, w in masters.items()}, FORMATS[name])
    rank = Rank(masters, FORMATS[name], ("", 0, 1), dtype=torch.bfloat16)
    assert_same_bits(joined([rank.publish(1)]), expected)


@pytest.mark.parametrize("name", RULES)
def test_zeros_get_positive_scales_and_pass(name):
    made = quantized({n: w * 0 for n, w in weights_for(name).items()}, FORMATS[name])
    scales = [t.float() for n, t in made.items() if "_scale" in n and t.is_floating_point()]
    assert all(((each > 0) & each.isfinite()).all() for each in scales)
    assert len(made) > 2


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3.4e38])
@pytest.mark.parametrize("name", RULES)
def test_no_format_hides_a_nan_an_inf_or_a_cast_that_overflows(name, bad):
    weights = {n: w.float() for n, w in weights_for(name).items()}
    weight = next(iter(weights))
    weights[weight].view(-1)[77] = bad
    options = {"place": ("", 0, 1), "dtype": torch.bfloat16}
    with pytest.raises(NotFinite, match=weight):
        Rank(weights, FORMATS[name], **options).publish(1)

    sent = joined([Rank(weights, FORMATS[name], require_finite=False, **options).publish(1)])
    scales = next(tensor for n, tensor in sent.items() if "_scale" in n and tensor.ndim)
    scales = scales if scales.is_floating_point() else scales.view(torch.float8_e8m0fnu)
    assert scales.float().isnan().sum() == 1
