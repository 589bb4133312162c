"""Nothing stale is published where weights or `convert` depend on more than their tensors."""

from collections.abc import Mapping
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from kuberefit import UnsupportedReshard
from kuberefit.trainer.sources.source import Source
from tests.trainers.whole import assert_same, numbered, put_together

CONVERTS = {
    "item": lambda w, outside: {"a": w["a"] * outside.tensor.item()},
    "tolist": lambda w, outside: {"a": w["a"] + outside.tensor.tolist()},
    "a bound": lambda w, outside: {"a": w["a"][outside.tensor : outside.tensor + 2]},
    "a number": lambda w, outside: {"a": w["a"] / outside.number},
    "a choice": lambda w, outside: {"a": w["a" if outside.number == 1 else "b"]},
    "one more step": lambda w, outside: {"a": w["a"] if outside.number == 1 else -w["a"]},
    "one step less": lambda w, outside: {"a": -w["a"] if outside.number == 1 else w["a"]},
    "a name": lambda w, outside: {str(outside.number): w["a"]},
}


@pytest.mark.parametrize("convert", CONVERTS.values(), ids=CONVERTS)
def test_convert_follows_whatever_it_reads_beside_its_argument(convert):
    full = {"a": numbered(6, 2), "b": -numbered(6, 2)}
    outside = SimpleNamespace(tensor=torch.tensor(1), number=1)
    source = Source(full, convert=lambda w: convert(w, outside))
    for _ in range(2):
        assert_same(put_together([source.read()]), convert(full, outside))
    outside.tensor += 2
    outside.number = 4
    assert_same(put_together([source.read()]), convert(full, outside))


class Lazy(Mapping):
    """Makes each tensor in one buffer."""

    buffer = torch.zeros(3)

    def __getitem__(self, name):
        return self.buffer.fill_(int(name))

    def __iter__(self):
        return iter("12")

    def __len__(self):
        return 2


@pytest.mark.parametrize("weights", [Lazy(), Lazy, Lazy().items], ids=["it", "made", "its items"])
def test_a_mapping_may_make_its_tensors_in_one_buffer(weights):
    expected = {"1": torch.ones(3), "2": torch.full((3,), 2.0)}
    assert_same(put_together([Source(weights).read()]), expected)


class Stateful(nn.Linear):
    def get_extra_state(self):
        return self.state


def stateful(state, kind=Stateful):
    model = nn.Sequential(kind(2, 2))
    model[0].state = state
    return model


def test_extra_state_with_weights_is_refused_unless_a_function_leaves_it_out():
    model = stateful({"scale": torch.ones(2)})
    with pytest.raises(UnsupportedReshard, match=r"0\._extra_state has floating tensors"):
        Source(model).read()
    source = Source(lambda: {n: t for n, t in model.state_dict().items() if "_extra" not in n})
    assert source.read().catalog.names == ["0.weight", "0.bias"]


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_extra_state_that_training_changes_is_refused(kind):
    model = stateful({"temperature": kind(1)})
    source = Source(model)
    assert source.read().catalog is source.read().catalog
    model[0].state["temperature"] += 1
    with pytest.raises(UnsupportedReshard, match=r"0\._extra_state has changed"):
        source.read()


def test_transformer_engines_history_of_scales_is_left_out():
    kind = type("Linear", (Stateful,), {"__module__": "transformer_engine.pytorch.module"})
    model = stateful({"amax_history": torch.ones(2)}, kind)
    assert Source(model).read().catalog.names == ["0.weight", "0.bias"]
