"""The default loader, what makes a recipe stale, and what a capture costs in imports and memory."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from kuberefit import IncompleteRefit, UnsupportedReshard
from kuberefit.errors import InstallFailed
from kuberefit.inference.capture import capture
from kuberefit.inference.capture.recipe import Blocks
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, TensorSpec
from tests.capture.rig import (
    Staged,
    assert_exact,
    bind,
    bits,
    catalog_of,
    model_of,
    poison,
    state_of,
    version,
)

SHAPES = {"p": (4, 2), "q": (2,)}


def test_the_default_is_the_models_own_load_weights():
    model = model_of(p=(2, 2))
    model.load_weights = lambda weights: model.p.copy_(weights["p"][2:])
    assert capture(model, None, catalog_of(version(0, SHAPES))).needs == {
        "p": [Box((2, 0), (2, 2))]
    }


class Renaming(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").t()
        super()._load_from_state_dict(state, prefix, *rest)


def test_the_default_honours_a_modules_own_way_of_loading():
    def build():
        model = poison(nn.Sequential(Renaming(2, 3, bias=False), nn.BatchNorm1d(3)))
        return model, model.load_state_dict

    shapes = {"0.kernel": (2, 3), "1.num_batches_tracked": ((), torch.int64)}
    shapes |= {f"1.{name}": (3,) for name in ("weight", "bias", "running_mean", "running_var")}
    (model, _), (expected, load) = build(), build()
    tensors = version(1, shapes)
    Staged(model, None, tensors).install(tensors)
    load(tensors)
    assert state_of(model) == state_of(expected)


def test_a_compiled_engine_takes_plain_names():
    model = nn.ModuleDict({"_orig_mod": model_of(**SHAPES)})
    tensors = version(1, SHAPES)
    Staged(model, None, tensors).install(tensors)
    assert bits(model["_orig_mod"].p) == bits(tensors["p"])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("shapes", "error", "match"),
    [
        ({"p": (4, 2)}, IncompleteRefit, r"\bq\b"),
        ({"p": (1, 2), "q": (2,)}, UnsupportedReshard, r"(?s)\bp\b.*\[1, 2\].*\[4, 2\]"),
    ],
)
def test_a_missing_tensor_or_a_wrong_shape_is_named(shapes, error, match, strict):
    model = model_of(**SHAPES)
    with pytest.raises(error, match=match):
        Staged(model, model.load_state_dict if strict else None, version(0, shapes))


def test_a_name_that_the_loader_asks_for_in_vain_is_named():
    model = model_of(**SHAPES)
    with pytest.raises(IncompleteRefit, match="asks for q,"):
        Staged(model, lambda weights: weights["q"], version(0, {"p": (4, 2)}))


def test_a_loader_may_know_a_tied_tensor_by_one_name():
    model = model_of(p=(4, 2))

    def load(weights):
        for name, weight in weights:
            dict(model.named_parameters())[name].copy_(weight)

    assert Staged(model, load, version(0, {"p": (4, 2)}), {"head": "p"}).recipe.needed_bytes == 32


@pytest.mark.parametrize(
    "write",
    [
        lambda p, w: p.add_(w),
        lambda p, w: p.copy_(p * 0.5 + w),
        lambda p, w: (p[:3].copy_(w[:3]), p.mul_(2)),
        lambda p, w: (p[:3].copy_(w[:3]), p.copy_(p.exp())),
        lambda p, w: p[::2].copy_(w[::2]),
        lambda p, w: p.index_copy_(0, torch.tensor([0, 1, 3]), w[:3]),
        lambda p, w: p.clone().copy_(w),
    ],
)
def test_a_parameter_that_would_keep_any_old_value_is_refused(write):
    model = model_of(p=(4, 2))
    with pytest.raises(IncompleteRefit, match="stale: p"):
        Staged(model, lambda weights: write(model.p, weights["p"]), version(0, SHAPES))


@pytest.mark.parametrize("change", [torch.Tensor.t, torch.Tensor.double])
def test_an_assignment_that_cannot_be_a_copy_is_refused(change):
    model = model_of(p=(4, 2))

    def load(weights):
        model.p.data = change(weights["p"])

    with pytest.raises(UnsupportedReshard, match=r"replaces p, which is float32\[4, 2\]"):
        Staged(model, load, version(0, SHAPES))


def test_parameters_may_be_views_of_one_buffer():
    def build():
        flat, model = torch.zeros(6, 3), nn.Module()
        model.p, model.q = nn.Parameter(flat[:4, 1:], False), nn.Parameter(flat[:2, 0], False)
        return model, model.load_state_dict

    assert not assert_exact(build, SHAPES, as_mapping=True).replayed
    with pytest.raises(IncompleteRefit, match="stale: q"):
        Staged(build()[0], None, version(0, {"p": (4, 2)}))


def test_a_pipeline_stage_needs_nothing_of_other_layers():
    recipe = Staged(model_of(q=(2,)), None, version(0, SHAPES | {"none": (0, 2)})).recipe
    assert (list(recipe.needs), recipe.unused) == (["q"], ("p",))


def test_blocks_that_leave_a_gap_are_refused():
    recipe = capture(model_of(p=(4, 2)), None, catalog_of(version(0, SHAPES)))
    with pytest.raises(IncompleteRefit, match=r"p\[3:4, 0:2\]"):
        bind(recipe, {"p": [(Box((0, 0), (3, 2)), torch.zeros(3, 2))]})


def test_a_recipe_from_a_twin_replays_into_the_model():
    def loader(model):
        return lambda weights: model.p.copy_(weights["p"][2:] * 2)

    twin, model, tensors = model_of(p=(2, 2)).to("meta"), model_of(p=(2, 2)), version(1, SHAPES)
    recipe = capture(twin, loader(twin), catalog_of(tensors))
    recipe.replay(Blocks({"p": [(Box((2, 0), (2, 2)), tensors["p"][2:])]}).fetch, loader(model))
    assert bits(model.p) == bits(tensors["p"][2:] * 2)


def sliced():
    model = model_of(p=(2, 2))
    model.start, model.steps, model.table = 0, 0, np.zeros(1, int)
    shift = [0]

    def load(weights):
        model.p.copy_(weights["p"].narrow(0, model.start + shift[0] + int(model.table[0]), 2))

    return model, shift, Staged(model, load, version(0, SHAPES))


CHANGES = {
    "new data": lambda model, _: setattr(model.p, "data", torch.zeros(2, 2)),
    "new parameter": lambda model, _: setattr(model, "p", nn.Parameter(torch.zeros(2, 2))),
    "new memory": lambda model, _: model.p.untyped_storage().resize_(1 << 20),
    "new dtype": lambda model, _: model.half(),
    "added parameter": lambda model, _: setattr(model, "q", nn.Parameter(torch.zeros(2))),
    "attribute": lambda model, _: setattr(model, "start", 1),
    "array": lambda model, _: model.table.fill(1),
    "closure": lambda _, shift: shift.__setitem__(0, 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_matters_makes_the_recipe_stale(change):
    model, shift, staged = sliced()
    assert not staged.recipe.stale()
    change(model, shift)
    assert staged.recipe.stale()


def test_what_the_forward_pass_changes_is_soon_let_be():
    model, loads = model_of(p=(4, 2)), []

    def load(weights):
        loads.append(model.p.copy_(weights["p"]).shape)

    recipe = Staged(model, load, version(0, SHAPES)).recipe
    for step in range(20):
        model.steps, model.last = step, torch.ones(step)
        assert not recipe.stale()
    assert len(loads) <= 4


def test_a_cache_that_the_loader_drops_is_dropped_at_every_refit():
    model = model_of(p=(4, 2))
    model.cache = None

    def load(weights):
        model.p.copy_(weights["p"])
        model.cache = None

    staged = Staged(model, load, version(0, SHAPES))
    for number in range(6):
        assert not staged.recipe.stale()
        staged.install(version(number, SHAPES))
        assert model.cache is None
        model.cache = model.p * 2


class Noting(nn.Linear):
    @functools.cached_property
    def rows(self):
        return len(self.weight)


@pytest.mark.parametrize(("bookkeeping", "noted"), [((), {"weight": 4}), (("loaded",), {})])
def test_an_install_runs_the_loader_only_for_state_that_matters(bookkeeping, noted):
    model, tensors = Noting(2, 4, bias=False), version(1, {"weight": (4, 2)})
    model.loaded = {}

    def load(weights):
        model.weight.copy_(weights["weight"])
        model.loaded["weight"] = model.rows

    staged = Staged(model, load, tensors, bookkeeping=bookkeeping)
    staged.install(tensors)
    model.loaded.clear()
    staged.install(tensors)
    assert bits(model.weight) == bits(tensors["weight"])
    assert model.loaded == noted


def test_a_loader_that_strays_from_its_capture_fails_the_install():
    model, starts = model_of(p=(2, 2), q=(2,)), iter([0, 2])

    def load(weights):
        model.q.copy_(weights["q"] * 2)
        model.p.copy_(weights["p"].narrow(0, next(starts), 2))

    staged = Staged(model, load, version(0, SHAPES))
    with pytest.raises(InstallFailed, match="did not do what it did"):
        staged.install(version(1, SHAPES))
    assert staged.recipe.stale()


def test_a_model_on_the_meta_device_is_captured_at_any_size():
    rows = 10**10
    model = nn.Module()
    model.p = nn.Parameter(torch.empty(2, rows, 8, device="meta"))

    def load(weights):
        for half, rest in zip(model.p, weights["p"].view(rows, 2, 64).unbind(1), strict=True):
            half.copy_(rest[:, 8:16] * 2)

    recipe = capture(model, load, Catalog({"p": TensorSpec("float32", (rows * 2, 64))}))
    assert recipe.needed_bytes == rows * 2 * 8 * 4


def test_a_plain_loader_imports_no_compiler():
    program = """
import sys, torch
from kuberefit.inference.capture.recipe import Blocks
from tests.capture.rig import bind
from tests.capture.rig import *
model = model_of(p=(3, 4))
def load(weights):
    model.p.data[:2].copy_(weights["p"].t().chunk(2, 1)[0].view(2, 4))
    model.p[2:].zero_()
Staged(model, load, version(0, {"p": (8, 2)}))
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=200)


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_parameter_takes_only_its_own_shard(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    model, tensors = nn.Module(), version(1, {"p": (5, 2)})
    part = distribute_tensor(torch.zeros(5, 2), mesh, [Shard(0)], src_data_rank=None)
    model.p = nn.Parameter(part)
    recipe = capture(model, None, catalog_of(tensors))
    assert not model.p.to_local().any()
    assert recipe.needs == {"p": [Box((3, 0), (2, 2))]}
    bind(recipe, {"p": [(Box.whole((5, 2)), tensors["p"])]})()
    assert bits(model.p.to_local()) == bits(tensors["p"][3:])
    assert not recipe.stale()
    with pytest.raises(IncompleteRefit, match="stale: p"):
        capture(model, None, Catalog({}))


@pytest.mark.parametrize("change", ["memory", "attribute"])
def test_spot_checks_each_take_a_part_of_a_large_model_and_find_a_change_between_them(change):
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(1000))
    model[-1].doubled = False

    def load(weights):
        for layer, (_, weight) in zip(model, weights, strict=True):
            layer.weight.data.copy_(weight * 2 if getattr(layer, "doubled", False) else weight)

    recipe = capture(model, load, catalog_of(model.state_dict()))
    assert not any(recipe.spot_check_stale() for _ in range(20))
    if change == "memory":
        model[-1].weight.data = torch.zeros(1, 1)
    else:
        model[-1].doubled = True
    found = [recipe.spot_check_stale() for _ in range(20)]
    assert not found[0] and found[-1]


def test_spot_checks_find_a_change_in_a_table_that_is_larger_than_a_part():
    model = nn.Linear(1, 1, bias=False)
    model.rows = dict.fromkeys(range(10_000), 0)

    def load(weights):
        model.weight.data.copy_(weights["weight"][model.rows[9_999]])

    recipe = capture(model, load, catalog_of({"weight": torch.zeros(2, 1, 1)}))
    assert not any(recipe.spot_check_stale() for _ in range(20))
    model.rows[9_999] = 1
    assert any(recipe.spot_check_stale() for _ in range(20))


@pytest.mark.parametrize("steered", [False, True], ids=["copied", "steered by values"])
@pytest.mark.parametrize("look", ["stale", "spot_check_stale"])
def test_a_replaced_submodule_makes_the_recipe_stale(steered, look):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2)))

    def load(weights):
        for name, weight in weights:
            if not steered or weight.isfinite().all():
                model.get_parameter(name).data.copy_(weight)

    stale = getattr(capture(model, load, catalog_of(model.state_dict())), look)
    assert not stale()
    model[0][0] = nn.Linear(2, 2)
    assert stale()


def test_an_engine_with_layers_for_several_tokens_is_not_excused_from_loading_them():
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "mtp": nn.Linear(2, 2)})
    catalog = catalog_of(model.state_dict() | {"mtp.bias": torch.zeros(3)})
    with pytest.raises(UnsupportedReshard, match=r"mtp\.bias"):
        capture(model, None, catalog, frozen=["mtp.*"])
