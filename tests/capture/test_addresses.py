"""An install leaves every tensor where a CUDA graph would read it, or it fails."""

import pytest
import torch
from torch import nn

from kuberefit import UnsupportedReshard
from kuberefit.errors import InstallFailed
from kuberefit.inference.capture.addresses import Addresses, addresses_kept
from tests.capture.rig import Staged, model_of, version


def engine():
    model = model_of(p=(4, 2))
    model.p.absmax = torch.zeros(4)
    model.inner = model.again = nn.Module()
    model.inner.derived = torch.zeros(4)
    model.halves, model.pair = [torch.zeros(4)], (None, torch.zeros(4))
    model.named = {"k": torch.zeros(4)}
    return model


def with_a_new_parameter(model, new):
    model.p = nn.Parameter(model.p * 1, False)
    model.p.absmax = new


PLACES = {
    "a module with two names": (
        lambda model: model.inner.derived,
        lambda model, new: setattr(model.inner, "derived", new),
    ),
    "a list": (lambda model: model.halves[0], lambda model, new: setattr(model, "halves", [new])),
    "a tuple": (lambda model: model.pair[1], lambda m, new: setattr(m, "pair", (None, new))),
    "a dict": (lambda model: model.named["k"], lambda model, new: model.named.update(k=new)),
    "a parameter's attribute": (lambda model: model.p.absmax, with_a_new_parameter),
}


@pytest.mark.parametrize(("find", "assign"), PLACES.values(), ids=PLACES)
def test_a_tensor_that_a_loader_assigns_gets_its_values_at_the_old_address(find, assign):
    model = engine()
    graph = find(model).data

    def load(weights):
        model.p.copy_(weights["p"])
        assign(model, weights["p"].sum(1))

    staged = Staged(model, load, version(0, {"p": (4, 2)}))
    for number in (1, 2):
        staged.install(tensors := version(number, {"p": (4, 2)}))
        assert torch.equal(graph, tensors["p"].sum(1))
        assert find(model).data_ptr() == graph.data_ptr()


MOVES = {
    "another shape": (lambda model: setattr(model, "halves", [torch.ones(5)]), r"halves\[0\]"),
    "another dtype": (lambda model: setattr(model.p, "data", model.p.half()), "p"),
    "resized": (lambda model: model.p.untyped_storage().resize_(1 << 20), "p"),
    "deleted": (lambda model: delattr(model, "p"), "p"),
    "untied": (lambda model: setattr(model, "row", torch.ones(2)), "row"),
}


@pytest.mark.parametrize(("move", "name"), MOVES.values(), ids=MOVES)
def test_a_tensor_that_cannot_be_put_back_fails_the_load_by_name(move, name):
    model = engine()
    model.row = model.p.data[0]
    with pytest.raises(InstallFailed, match=rf"put back: {name}[.,]"), addresses_kept(model):
        move(model)


def test_a_failed_load_is_not_what_the_next_is_compared_with():
    model = engine()
    for _ in range(2):
        with pytest.raises(InstallFailed, match="derived"), addresses_kept(model):
            model.inner.derived = torch.ones(5)


def test_an_abandoned_load_leaves_the_old_tensors_in_their_slots():
    model = engine()
    old, addresses = model.p, Addresses(model)
    model.p = nn.Parameter(torch.ones(3))
    addresses.abandon()
    assert model.p is old


def test_a_buffer_that_the_loader_gives_another_shape_is_refused_before_any_write():
    model = model_of(p=(4, 2))
    model.register_buffer("scale", torch.ones(1))

    def load(weights):
        model.p.copy_(weights["p"])
        model.scale = weights["p"].amax(1)

    with pytest.raises(UnsupportedReshard, match=r"replaces scale, which is float32\[1\]"):
        Staged(model, load, version(0, {"p": (4, 2)}))
