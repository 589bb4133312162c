"""Padding that an engine declares is kept, and nothing real may hide behind it."""

import pytest
import torch

from kuberefit.engines.padding import Size, slice_length, unpadded_experts
from kuberefit.errors import IncompleteRefit
from kuberefit.inference.capture import capture
from tests.capture.rig import assert_exact, catalog_of, model_of, version

EXPERTS, HIDDEN, INNER = 3, Size(10, 12), Size(5, 8)
SHAPES = {
    f"{expert}.{name}": shape
    for expert in range(EXPERTS)
    for name, shape in {"gate": (5, 10), "up": (5, 10), "down": (10, 5), "bias": (10,)}.items()
}


def unpadded(module):
    return unpadded_experts(module, HIDDEN, INNER)


def experts(interleaved=False, transposed=False):
    model = model_of(
        w13_weight=(EXPERTS, 12, 16) if transposed else (EXPERTS, 16, 12),
        w2_weight=(EXPERTS, 8, 12) if transposed else (EXPERTS, 12, 8),
        w2_bias=(EXPERTS, 12),
    )
    model.w13_weight.is_transposed = model.w2_weight.is_transposed = transposed

    def load(weights):
        w13, w2 = (w.mT if transposed else w for w in (model.w13_weight, model.w2_weight))
        gate, up = (w13[:, 0::2], w13[:, 1::2]) if interleaved else w13.chunk(2, dim=1)
        places = {"gate": gate, "up": up, "down": w2, "bias": model.w2_bias}
        for name, weight in weights:
            expert, kind = name.split(".")
            places[kind][(int(expert), *map(slice, weight.shape))].copy_(weight)

    return model, load


@pytest.mark.parametrize("layout", [{}, {"interleaved": True}, {"transposed": True}], ids=str)
def test_declared_padding_inside_experts_is_kept(layout):
    recipe = assert_exact(lambda: experts(**layout), SHAPES, unpadded=unpadded)
    assert not recipe.replayed


def test_padding_inside_experts_must_be_declared():
    with pytest.raises(IncompleteRefit, match="w13_weight"):
        capture(*experts(), catalog_of(version(0, SHAPES)))


@pytest.mark.parametrize(
    ("changes", "stale"),
    [
        ({"2.gate": None, "2.up": None}, "w13_weight"),
        ({"1.up": None}, "w13_weight"),
        ({f"{n}.up": None for n in range(EXPERTS)}, "w13_weight"),
        ({"0.down": (10, 4)}, "w2_weight"),
        ({f"{n}.down": (9, 6) for n in range(EXPERTS)}, "w2_weight"),
        ({f"{n}.bias": (9,) for n in range(EXPERTS)}, "w2_bias"),
    ],
    ids=["an expert", "one half", "every half", "one is small", "all are small", "small biases"],
)
def test_a_real_element_that_is_left_out_is_refused(changes, stale):
    shapes = {name: shape for name, shape in (SHAPES | changes).items() if shape}
    with pytest.raises(IncompleteRefit, match=f"1 parameter would stay stale: {stale}"):
        capture(*experts(), catalog_of(version(0, shapes)), unpadded=unpadded)


def test_a_declaration_that_does_not_fit_its_parameter_is_named():
    with pytest.raises(ValueError, match=r"w2_bias is \[3, 12\]"):
        capture(*experts(), catalog_of({}), unpadded=lambda module: {"w2_bias": (3, 13)})


def test_packed_weights_and_scales_follow_a_short_last_slice():
    assert [slice_length(2880, rank, 4, block=32) for rank in range(4)] == [736, 736, 736, 672]
    shapes = {"w13_weight": (2, 1536, 64), "w2_weight_scale": (2, 128, 24), "w13_bias": (2, 1536)}
    layer = model_of(torch.uint8, w13_input_scale=(2, 2), **shapes)
    assert unpadded_experts(layer, Size(96, 128), Size(672, 768)) == {
        "w13_weight": (2, 1344, 48),
        "w2_weight_scale": (2, 96, 21),
        "w13_bias": (2, 1344),
    }
