"""Each kind of loader gives what it would have made from the full tensors."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kuberefit.tiles.boxes import Box
from tests.capture.rig import assert_exact, model_of

pytestmark = pytest.mark.filterwarnings("ignore:The engine's loader makes a lossy cast")

SHAPES = {"w": (8, 6), "other": (4, 3)}
ALL = 8 * 6


def beside_a_copy(write, shape, dtype=torch.float32):
    """A loader that does `write` with one source, and only slices and copies another."""

    def build():
        model = model_of(dtype, p=shape)
        model.plain = model_of(plain=(2, 3)).plain

        def load(weights):
            for name, weight in weights:
                if name == "w":
                    write(model.p, weight)
                else:
                    model.plain.data.copy_(weight[2:])

        return model, load

    return build


def copying(function, dtype=None):
    sample = function(torch.ones(SHAPES["w"]))
    return beside_a_copy(
        lambda p, w: p.data.copy_(function(w)), sample.shape, dtype or sample.dtype
    )


# With the number of elements read.
VIEWS = {
    "whole": (lambda w: w, ALL),
    "narrow": (lambda w: w.narrow(1, 2, 3), 24),
    "narrow from the end": (lambda w: torch.narrow(w, -1, -2, 2), 16),
    "steps": (lambda w: w[1::2, ::3], 8),
    "select": (lambda w: w.select(1, 4), 8),
    "one element": (lambda w: w[-1, 2], 1),
    "ellipsis": (lambda w: w[..., None, 1:], 40),
    "transpose": (lambda w: w.t()[:2], 16),
    "permute": (lambda w: w.view(2, 4, 6).permute(2, 0, 1)[:, 1], 24),
    "split": (lambda w: w.split([3, 5])[1], 30),
    "chunk": (lambda w: w.chunk(2, dim=1)[0], 24),
    "unbind": (lambda w: w.unbind(0)[3], 6),
    "squeeze": (lambda w: w[2:3].squeeze(0).unsqueeze(1), 6),
    "in-place transpose": (lambda w: w[:2].t_(), 12),
    "merged": (lambda w: w.flatten()[4:29], 25),
    "reshaped across rows": (lambda w: w.reshape(3, 16)[:, 5:9], 12),
    "heads": (lambda w: w.view(2, 4, 6)[:, 1:3].reshape(4, 6), 24),
    "rotary": (lambda w: w.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6)[:4], 24),
    "diagonal": (lambda w: w.diagonal(), 6),
    "broadcast": (lambda w: w[0].expand(5, 6), 6),
    "same-size dtype": (lambda w: w[:4].view(torch.int32), 24),
    "smaller dtype": (lambda w: w.view(torch.uint8)[:, 4:12], 16),
    "larger dtype": (lambda w: w.view(torch.int64)[2:, 1:], 24),
    "cast, then slice": (lambda w: w.to(torch.bfloat16)[4:], 24),
    "widened": (lambda w: w.double().float()[4:], 24),
    "contiguous": (lambda w: w.t().contiguous()[1:3].clone(), 16),
    "cat": (lambda w: torch.cat([w[6:], w[:1]]), 18),
    "cat, then slice": (lambda w: torch.cat([w, w], dim=1)[:, 5:7], 16),
    "stack": (lambda w: torch.stack([w[0], w[5]], dim=-1), 12),
    "indexing": (lambda w: w[2:6][torch.tensor([3, 1, 0, 2])], 24),
    "flip": (lambda w: w[2:6].flip(0), 24),
}


@pytest.mark.parametrize(("function", "read"), VIEWS.values(), ids=VIEWS)
def test_a_view_becomes_cached_copies(function, read):
    recipe = assert_exact(copying(function), SHAPES, self_check=True)
    assert not recipe.replayed
    assert recipe.needed_bytes == 4 * (read + 6)


DESTINATIONS = {
    "interleaved": lambda p, w: (p.data[::2].copy_(w[:4]), p.data[1::2].copy_(w[4:])),
    "columns": lambda p, w: (p[:, :2].copy_(w[:, 4:]), p[:, 2:].copy_(w[:, :4])),
    "transposed": lambda p, w: p.view(6, 8).t().copy_(w),
    "setitem": lambda p, w: p.data.__setitem__(slice(None), w),
    "broadcast": lambda p, w: p.copy_(w[3]),
    "padding": lambda p, w: (p[:5].copy_(w[:5]), p[5:].fill_(0)),
    "masked by a fill": lambda p, w: (p.copy_(w), p[:, 1].zero_()),
    "zeroed first": lambda p, w: (p.zero_(), p[:5].copy_(w[:5])),
    "scattered": lambda p, w: p.data.__setitem__(torch.arange(8).flip(0), w),
    "foreach": lambda p, w: torch._foreach_copy_([p[:4], p[4:]], [w[4:], w[:4]]),
}


@pytest.mark.parametrize("write", DESTINATIONS.values(), ids=DESTINATIONS)
def test_any_destination_takes_cached_copies(write):
    assert not assert_exact(beside_a_copy(write, (8, 6)), SHAPES, self_check=True).replayed


def per_tensor(w):
    return (w / (w.abs().amax() / 448)).to(torch.float8_e4m3fn)


def per_block(w):
    blocks = w.view(2, 2, 2, 3)
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-6) / 127
    return (blocks / scales).round().to(torch.int8).view(4, 6)


def through_scratch(w):
    scratch = torch.zeros(6, 6)
    scratch[:4] = w
    return scratch * 2


def like_the_source(w):
    scratch = torch.zeros_like(w)
    scratch[:, :3].copy_(w[:, 3:])
    return scratch + w.new_ones(6) * w


COMPUTED = {
    "arithmetic": lambda w: w * 0.5 + 1,
    "two roundings": lambda w: w.half().float(),
    "pad": lambda w: F.pad(w, (0, 2)),
    "cat with a constant": lambda w: torch.cat([w, torch.zeros(1, 6)]),
    "scratch": through_scratch,
    "scratch like the source": like_the_source,
    "indexing by values": lambda w: w[w[:, 0].argsort()],
    "product": lambda w: w @ w.t(),
    "per tensor": per_tensor,
    "per block": per_block,
    "item": lambda w: w / w.abs().max().item(),
    "integer item": lambda w: w + w.argmax().item(),
    "changes its input": lambda w: w.mul_(2).add_(1),
    "changes a clone": lambda w: (w.clone().zero_() + w).neg_(),
}


@pytest.mark.parametrize("function", COMPUTED.values(), ids=COMPUTED)
def test_a_computed_source_goes_through_the_loader_and_only_its_slice_is_needed(function):
    recipe = assert_exact(copying(lambda w: function(w[2:6])), SHAPES, self_check=True)
    assert recipe.replayed == {"w"}
    assert recipe.needs == {"w": [Box((2, 0), (4, 6))], "other": [Box((2, 0), (2, 3))]}


@pytest.mark.parametrize(
    "pick", [[1, 2, 6], torch.tensor([6, -7, 2]), torch.arange(8) % 5 == 1], ids=str
)
def test_an_index_of_known_values_needs_only_the_rows_that_it_picks(pick):
    recipe = assert_exact(copying(lambda w: w[pick]), SHAPES)
    assert recipe.needed_bytes == 4 * (torch.ones(8, 6)[pick].numel() + 6)


def assign(p, w):
    p.data = w


def assign_derived(p, w):
    p.data.copy_(w)
    p.data = p.data.t().flip(0).t()


WORKED = {
    "overlapping writes": (lambda p, w: (p[:5].copy_(w[3:]), p[3:].copy_(w[:5])), {"w"}),
    "accumulated": (lambda p, w: p.zero_().add_(w), {"w"}),
    "out": (lambda p, w: torch.exp(w, out=p.data), {"w"}),
    "assigned": (assign, {"w"}),
    "exp after the copy": (lambda p, w: p.copy_(w).exp_(), set()),
    "read back": (lambda p, w: (p.copy_(w), p.data.copy_(-torch.exp(p.data))), set()),
    "assigned from itself": (assign_derived, set()),
    "constant tail": (lambda p, w: (p[:7].copy_(w[:7]), p[7].copy_(torch.arange(6))), set()),
}


@pytest.mark.parametrize(("write", "replayed"), WORKED.values(), ids=WORKED)
def test_work_on_the_destination_is_done_in_order(write, replayed):
    assert assert_exact(beside_a_copy(write, (8, 6)), SHAPES, self_check=True).replayed == replayed


def through_numpy(p, w):
    p.detach().numpy()[...] = np.tanh(w[:4].numpy())


def checks_what_it_wrote(p, w):
    p.copy_(w[:4])
    assert torch.equal(p, w[:4])
    if p.sum() > 0:
        p.neg_()


def checks_the_type(p, w):
    assert type(w) is torch.Tensor
    p.copy_(w[4:])


def branches_on_scratch(p, w):
    scratch = torch.zeros(4, 6)
    scratch += w[:4]
    p.copy_(scratch if scratch[0, 0] > 0 else w[4:])


BY_VALUE = {
    "type": checks_the_type,
    "scratch": branches_on_scratch,
    "set_": lambda p, w: p.set_(w[4:].clone()),
    "branch": lambda p, w: p.copy_(w[:4] if w[0, 0] > 0 else w[4:]),
    "branch on an item": lambda p, w: p.copy_(w[:4] if w[0, 0].item() > 0 else w[4:]),
    "offset": lambda p, w: p.copy_(w.narrow(0, int(w[0, 0].abs() * 9) % 5, 4)),
    "index from an item": lambda p, w: p.copy_(w.view(2, 4, 6)[w[0, :2].argmax().item()]),
    "name from an item": lambda p, w: p.copy_(
        {"0": w[:4]}.get(f"{w[0, :2].argmax().item()}", w[4:])
    ),
    "key from an item": lambda p, w: p.copy_({0: w[:4]}.get(w[0, :2].argmax().item(), w[4:])),
    "math": lambda p, w: p.copy_(w[:4] * math.exp(w[0, 0].item())),
    "round": lambda p, w: p.copy_(w[:4] * round(w[0, 0].item(), 1)),
    "tensor of an item": lambda p, w: p.copy_(w[:4] * torch.tensor([w[7, 0].item()])),
    "tolist": lambda p, w: p.copy_(torch.tensor(w.tolist()[2:6])),
    "mask": lambda p, w: p.copy_(w[:4] + w[w > 0].sum()),
    "numpy": lambda p, w: p.copy_(torch.from_numpy(np.asarray(w)[::2] * 2)),
    "numpy into the parameter": through_numpy,
    "address": lambda p, w: p.data_ptr() != w.data_ptr() and p.copy_(w[4:]),
    "reads back": checks_what_it_wrote,
}


@pytest.mark.parametrize("write", BY_VALUE.values(), ids=BY_VALUE)
def test_a_loader_that_needs_values_is_exact(write):
    assert "w" in assert_exact(beside_a_copy(write, (4, 6)), SHAPES).replayed


def test_one_source_may_choose_the_slice_of_another():
    def build():
        model = model_of(p=(4, 6))

        def load(weights):
            model.p.copy_(weights["w"][:4] if weights["other"][0, 0] > 0 else weights["w"][4:])

        return model, load

    assert_exact(build, SHAPES, as_mapping=True)


class Fusing(nn.Module):
    """Waits for both halves, as DeepSeek's loaders do, and derives tensors at the end."""

    def __init__(self):
        super().__init__()
        self.fused, self.norm = model_of(a=(6, 4), b=(4,)).parameters()
        self.pending = {}
        self.keys = None
        self.values = torch.zeros(4, 3)

    def load_weights(self, weights):
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(self.load_one, *pair) for pair in weights if pair[0] == "norm"]
            for name, weight in weights:
                if name != "norm":
                    self.pending[name] = weight
                if len(self.pending) == 2:
                    both = torch.cat([self.pending.pop("q"), self.pending.pop("kv")[:3]])
                    jobs.append(pool.submit(self.load_one, "fused", both))
            for job in jobs:
                job.result()
        keys, values = self.fused.split(3)
        self.keys, self.values = keys.t().contiguous(), values.t() * 2

    def load_one(self, name, weight):
        getattr(self, name).data.copy_(weight)


def test_state_between_tensors_threads_and_derived_tensors():
    def build():
        model = Fusing()
        return model, model.load_weights

    recipe = assert_exact(build, {"q": (3, 4), "norm": (4,), "kv": (6, 4)}, self_check=True)
    assert not recipe.replayed
    assert recipe.needs["kv"] == [Box((0, 0), (3, 4))]


def test_sources_that_are_joined_go_through_the_loader_together():
    def build():
        model = model_of(p=(12, 3), q=(4, 3))

        def load(weights):
            model.p.copy_(torch.cat([weights["w"][:, :3], weights["other"]]))
            model.q.copy_(weights["other"] + 1)

        return model, load

    assert assert_exact(build, SHAPES, as_mapping=True).replayed == {"w", "other"}


def test_a_source_that_the_model_keeps_is_real_and_its_own():
    def build():
        model = model_of(p=(4, 3))

        def load(weights):
            model.kept = weights["w"][:2]
            model.p.copy_(weights["other"])

        return model, load

    recipe = assert_exact(build, SHAPES, as_mapping=True)
    assert recipe.needs["w"] == [Box((0, 0), (2, 6))]


def by_names(model, weights):
    for name in weights:
        getattr(model, name).copy_(weights[name])


def by_known_names(model, weights):
    parameters = dict(model.named_parameters())
    for name in weights:
        if name in parameters:
            parameters[name].copy_(weights[name])


def changing_the_mapping(model, weights):
    weights["w"].mul_(2)
    weights["renamed"] = weights.pop("other")
    model.load_state_dict({"w": weights["w"], "other": weights["renamed"]})


MAPPINGS = {
    "strict": lambda model, weights: model.load_state_dict(weights),
    "strict, of a dict": lambda model, weights: model.load_state_dict(dict(weights)),
    "assigning": lambda model, weights: model.load_state_dict(weights, assign=True),
    "one changed": lambda m, w: m.load_state_dict({**w, "other": w["other"] * 2}),
    "get": lambda model, weights: [p.copy_(weights.get(n)) for n, p in model.named_parameters()],
    "names": by_names,
    "known names": by_known_names,
    "changed in place": changing_the_mapping,
}


@pytest.mark.parametrize("load", MAPPINGS.values(), ids=MAPPINGS)
def test_a_loader_may_ask_for_tensors_by_name(load):
    def build():
        model = model_of(**SHAPES)
        return model, lambda weights: load(model, weights)

    assert_exact(build, SHAPES, as_mapping=True, self_check=True)


@pytest.mark.parametrize("function", [VIEWS["heads"][0], per_block], ids=["copied", "computed"])
def test_inference_mode_may_hold_anywhere(function):
    sliced = copying(lambda w: function(w if function is not per_block else w[:4]))

    def build():
        with torch.inference_mode():
            model, load = sliced()
        return model, torch.inference_mode()(load)

    assert_exact(build, SHAPES)
    with torch.inference_mode():
        assert_exact(sliced, SHAPES)
