"""A capture is not taken on trust: what steers it is watched, and a real load confirms it."""

import argparse
import collections
import os
import types

import pytest
import torch
from torch import nn

from kuberefit import IncompleteRefit
from kuberefit.errors import InstallFailed
from tests.capture.public import Job, same
from tests.capture.rig import Staged, bits, model_of, poison, version

SHAPES = {"w": (8, 4)}


@pytest.fixture
def job():
    with Job() as job:
        yield job


def halves(start):
    """A model with four rows, whose loader takes them from `start(model)` on."""
    model = model_of(p=(4, 4))
    return model, lambda weights: model.p.copy_(weights["w"].narrow(0, start(model), 4))


def in_a_class():
    class Base:
        start = 0

    class Placement(Base):
        pass

    placement = Placement()
    return lambda _: placement.start, lambda: setattr(Placement, "start", 4)


def in_a_module():
    state = types.ModuleType("parallel_state")
    exec("class Group: pass\nTP = Group(); TP.rank = 0\ndef rank(): return TP.rank", vars(state))
    return lambda _: state.rank() * 4, lambda: setattr(state.TP, "rank", 1)


def in_a_global():
    scope = {"START": 0}
    return eval("lambda _: START", scope), lambda: scope.update(START=4)


def in_arguments():
    options = argparse.Namespace(start=0)
    return lambda _: options.start, lambda: setattr(options, "start", 4)


def in_a_subclass_of_dict():
    starts = collections.Counter()
    return lambda _: starts["w"], lambda: starts.update(w=4)


def in_a_float():
    share = torch.tensor(0.0)
    return lambda _: int(share * 8), lambda: share.fill_(0.5)


def in_its_own_cache():
    cache = {}
    return lambda _: cache.setdefault("start", 0), lambda: cache.update(start=4)


def assert_noticed(start, change):
    recipe = Staged(*halves(start), version(0, SHAPES)).recipe
    assert not recipe.stale()
    change()
    assert recipe.stale()


@pytest.mark.parametrize(
    "state",
    [
        in_a_class,
        in_a_module,
        in_a_global,
        in_arguments,
        in_a_subclass_of_dict,
        in_a_float,
        in_its_own_cache,
    ],
)
def test_state_that_the_loader_only_names_is_watched(state):
    assert_noticed(*state())


def test_a_global_is_watched_where_the_model_is_one_too():
    scope = {"MODEL": model_of(p=(4, 4)), "START": 0}
    load = eval("lambda weights: MODEL.p.copy_(weights['w'].narrow(0, START, 4))", scope)
    recipe = Staged(scope["MODEL"], load, version(0, SHAPES)).recipe
    assert not recipe.stale()
    scope["START"] = 4
    assert recipe.stale()


def test_the_environment_is_watched(monkeypatch):
    assert_noticed(lambda _: int(os.getenv("START", "0")), lambda: monkeypatch.setenv("START", "4"))


def test_a_loader_that_reads_a_file_is_run_again_before_each_install(tmp_path):
    (path := tmp_path / "start").write_text("0")
    assert_noticed(lambda _: int(path.read_text()), lambda: path.write_text("4"))


def test_a_loader_that_looks_for_a_file_is_too(tmp_path):
    assert_noticed(lambda _: 4 * (tmp_path / "moved").exists(), (tmp_path / "moved").touch)


@pytest.mark.parametrize(
    "start",
    [
        lambda model: model.tp_position // 9 * 4,
        lambda model: getattr(model, f"tp_{model.kind}") // 9 * 4,
        lambda model: len(model.history) // 9 * 4,
    ],
    ids=["an attribute", "a computed name", "a list"],
)
def test_state_that_the_loader_reads_is_watched_however_often_it_has_changed_to_no_effect(start):
    model, load = halves(start)
    model.tp_position, model.kind, model.history = 0, "position", []
    recipe = Staged(model, load, version(0, SHAPES)).recipe
    for step in range(1, 10):
        model.tp_position = step
        model.history.append(step)
        assert recipe.stale() == (step == 9)


def is_real(weight):
    return type(weight) is torch.Tensor


TWO_FACED = {
    "transposes": lambda w: w[:4].t() if is_real(w) else w[:4],
    "takes other rows": lambda w: w[4:] if is_real(w) else w[:4],
    "computes on other rows": lambda w: (w[4:] if is_real(w) else w[:4]) * 2,
}


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("pick", TWO_FACED.values(), ids=TWO_FACED)
def test_a_loader_that_tells_placeholders_apart_fails_one_install_and_is_then_exact(
    job, pick, mode
):
    model = model_of(p=(4, 4))
    receiver = job.receiver(model, lambda weights: model.p.copy_(pick(weights["w"])), mode=mode)
    with pytest.raises(InstallFailed, match=r"self-check failed.* p\."):
        job.refit(receiver, tensors := version(1, SHAPES))
    assert receiver.version is None
    job.update(receiver)
    assert same(model.p, pick(tensors["w"]).contiguous())


def test_the_default_loader_is_compared_where_it_runs_a_modules_own_code():
    class TwoFaced(nn.Linear):
        def _load_from_state_dict(self, state, *_):
            self.weight.copy_(TWO_FACED["transposes"](state["weight"]))

    tensors = version(1, {"weight": (4, 4)})
    with pytest.raises(InstallFailed, match="self-check failed"):
        Staged(TwoFaced(4, 4, False), None, tensors).install(tensors)


@pytest.mark.parametrize(("self_check", "loads"), [(False, 1), (True, 3)])
def test_only_the_first_install_runs_a_copying_loader_unless_each_is_to(self_check, loads):
    model, real = model_of(p=(8, 4)), []

    def load(weights):
        real.append(is_real(weights["w"]))
        model.p.copy_(weights["w"])

    staged = Staged(model, load, version(0, SHAPES), self_check=self_check)
    for number in (1, 2, 3):
        staged.install(version(number, SHAPES))
    assert sum(real) == loads


@pytest.mark.filterwarnings("ignore:.*lossy cast")
def test_the_comparison_pulls_nothing_again_in_direct_mode(job):
    model = model_of(torch.bfloat16, w=(8, 4))
    receiver = job.receiver(model, lambda weights: model.w.copy_(weights["w"]), mode="direct")
    report = job.refit(receiver, tensors := version(1, SHAPES))
    assert report.wire_bytes == tensors["w"].nbytes


def checking_itself():
    model = poison(nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False)))

    def load(weights):
        for name, weight in weights:
            written = model.get_parameter(name).data.copy_(weight)
            if float(written.sum()) != float(weight.sum()):
                raise RuntimeError(f"{name} was not loaded")

    return model, load


def test_a_loader_that_no_dry_run_can_finish_is_exact(job):
    model, load = checking_itself()
    job.refit(
        job.receiver(model, load), tensors := version(1, {"0.weight": (2, 2), "1.weight": (2, 2)})
    )
    assert all(same(tensor, tensors[name]) for name, tensor in model.state_dict().items())


def test_a_layer_that_such_a_loader_leaves_out_is_found_and_keeps_its_values(job):
    model, load = checking_itself()
    before, receiver = bits(model[1].weight), job.receiver(model, load)
    with pytest.raises(InstallFailed, match=r"stale: 1\.weight"):
        job.refit(receiver, tensors := version(1, {"0.weight": (2, 2)}))
    with pytest.raises(IncompleteRefit, match=r"stale: 1\.weight"):
        job.update(receiver)
    assert receiver.version is None
    job.update(job.receiver(model, load, frozen="1.*"))
    assert same(model[0].weight, tensors["0.weight"]) and bits(model[1].weight) == before
