"""A step that looks like a rearrangement on most values is exact on the others too."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.engines import repacks
from tests.engines.repacks import F32, StandIn
from tests.engines.test_warm import Job
from tests.engines.test_warm import start as start


def largest_of_all(layer):
    layer.largest = torch.maximum(layer.gain.max(), layer.other.abs().max())


def least_of_all(layer):
    layer.least = torch.minimum(layer.gain.min(), layer.other.abs().min())


def keep_the_gain_positive(layer):
    layer.gain.clamp_(min=torch.finfo(F32).tiny)


def floor_far_below(layer):
    repacks.put(layer, gain=layer.gain.clamp(min=1e-20).flip(0))


def floor_near_the_edge(layer):
    repacks.put(layer, gain=layer.gain.clamp(min=1e-18).flip(0))


def fold_equal_gains(layer):
    if (layer.gain == layer.gain[0]).all():
        layer.weight.mul_(2)


def drop_the_sign_of_zeros(layer):
    layer.weight.masked_fill_(layer.weight.view(torch.int16) == -(2**15), 0)


@pytest.mark.parametrize(
    ("step", "gains", "name", "value"),
    [
        (largest_of_all, 256, "other", 1e6),
        (least_of_all, 256, "other", 1e-9),
        (keep_the_gain_positive, 4, "gain", 0),
        (floor_far_below, 4, "gain", 1e-25),
        (floor_near_the_edge, 4, "gain", 9e-19),
        (fold_equal_gains, 16, "gain", 3),
        (drop_the_sign_of_zeros, 1, "weight", -0.0),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_value_that_random_probes_would_miss_is_exact(
    start, monkeypatch, step, gains, name, value
):
    small = {"gain": ((gains,), F32), "other": ((1,), F32)}
    monkeypatch.setitem(repacks.FORMS, step, repacks.EXPERTS | small)
    job = start(step)
    job.weights[f"layers.0.{name}"].fill_(value)
    job.refit("weight")
    assert job.engine.reloads == 1 and job.engine.stepped == [step]


def share_the_largest(layer):
    layer.largest = layer.gain.max()
    dist.all_reduce(layer.largest, dist.ReduceOp.MAX)


def test_a_step_with_a_collective_runs_on_every_rank_at_each_install(start, monkeypatch, request):
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    request.addfinalizer(dist.destroy_process_group)
    monkeypatch.setitem(repacks.FORMS, share_the_largest, repacks.EXPERTS | {"gain": ((2,), F32)})
    job = start(share_the_largest)
    assert "whole model, because the post-load step of layers.0 calls" in job.refit().rewrite_reason
    assert job.engine.reloads == 3
    # A rank that captures again by itself must run the step as often as the others do.
    job.engine.placement = lambda: "moved"
    assert "calls" in job.refit().rewrite_reason
    assert job.engine.reloads == 4 and not job.engine.stepped


class Masking(StandIn):
    def build(self, steps):
        return MaskingModel(steps)


class MaskingModel(repacks.Model):
    def load_weights(self, weights):
        super().load_weights(weights)
        self.layers[0].weight[0].zero_()


def test_a_fill_over_a_copy_is_done_again_though_the_first_version_agreed(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "train", lambda job, *_: job.weights["layers.0.weight"][0].zero_())
        job = start(repacks.nothing, repacks.nothing, engine=Masking)
    assert job.refit().patched_bytes == job.weights["layers.1.weight"].nbytes


def roll_the_experts(layer):
    layer.weight.copy_(layer.weight.roll(layer.shift, 0))


class Shifted(StandIn):
    """Its layers are of one kind, and differ in a number that their step reads."""

    def build(self, steps):
        model = super().build(steps)
        for number, layer in enumerate(model.layers):
            layer.shift = number
        return model


@pytest.mark.parametrize("factor", [0, 1], ids=["zeros", "copies of one expert"])
def test_a_first_version_that_any_map_would_fit_verifies_none(start, monkeypatch, factor):
    def repeat(job, *_):
        weight = job.weights["layers.1.weight"]
        weight.copy_(weight[0] * factor)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "train", repeat)
        job = start(roll_the_experts, roll_the_experts, engine=Shifted)
    assert job.refit().patched_bytes and not job.engine.unmapped
