"""A warm publish skips the walk over the weights, and must still see every kind of change."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.parametrize import register_parametrization

from kuberefit import UnsupportedReshard
from kuberefit.trainer.sources.source import Source
from tests.trainers.whole import assert_same, numbered, put_together, rows


def network():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))
    model.register_buffer("passing", numbered(2), persistent=False)
    return model


def doubling(module, state, prefix, _):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


def rename(module):
    module._parameters["offset"] = module._parameters.pop("bias")


CHANGES = {
    "a new parameter object": lambda m: setattr(m[0], "weight", nn.Parameter(numbered(3, 3))),
    "new memory": lambda m: setattr(m[0].weight, "data", numbered(3, 3)),
    "other strides": lambda m: setattr(m[0].weight, "data", m[0].weight.data.T),
    "another shape": lambda m: setattr(m[0].weight, "data", m[0].weight.data[:2]),
    "another dtype": lambda m: m.double(),
    "a tie": lambda m: setattr(m[1], "weight", m[0].weight),
    "a parameter in place of None": lambda m: setattr(m[1], "bias", nn.Parameter(numbered(3))),
    "None in place of a parameter": lambda m: setattr(m[0], "bias", None),
    "a renamed parameter": lambda m: rename(m[0]),
    "a first buffer": lambda m: m[0].register_buffer("mask", numbered(2)),
    "a buffer that persists": lambda m: m.register_buffer("passing", m.passing),
    "a buffer that no longer does": lambda m: m[2]._non_persistent_buffers_set.add("running_var"),
    "a replaced module": lambda m: m.add_module("1", nn.Linear(3, 3, bias=False)),
    "a first child": lambda m: m[0].add_module("inner", nn.Linear(2, 2)),
    "a hook": lambda m: m[0].register_state_dict_post_hook(doubling),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_a_module_is_seen_after_warm_reads(change):
    model = network()
    source = Source(model)
    first = source.read()
    assert source.read().place is first.place
    change(model)
    held = source.read()
    assert held.place is not first.place
    assert_same(put_together([held]), model.state_dict())


def test_a_parametrization_that_is_added_later_is_computed():
    model = network()
    source = Source(model)
    source.read()
    register_parametrization(model[0], "weight", nn.Tanh())
    assert torch.equal(put_together([source.read()])["0.weight"], model[0].weight)


def test_memory_that_is_freed_after_a_warm_read_is_refused():
    model = network()
    source = Source(model)
    source.read()
    model[1].weight.untyped_storage().resize_(0)
    with pytest.raises(UnsupportedReshard, match=r"1\.weight has no data"):
        source.read()


def test_a_shard_that_stays_in_its_memory_but_moves_in_its_tensor_is_followed():
    shard = rows(numbered(4, 3), 0, 2)
    weights = {"w": shard}
    source = Source(weights)
    assert source.read().place is source.read().place
    weights["w"] = type(shard)(shard.tensor, (2, 0), (4, 3))
    assert source.read().pieces[0].box.offset == (2, 0)


def test_no_memory_is_held_between_reads():
    model = network()
    source = Source(model)
    source.read(), source.read()
    memory = StorageWeakRef(model[0].weight.untyped_storage())
    model[0].weight = None
    assert memory.expired()
