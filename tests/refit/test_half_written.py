"""A model that holds no whole version does not compute."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

from kuberefit import UnsupportedReshard
from kuberefit.errors import InstallFailed
from tests.refit.rig import WAIT

INPUT = torch.ones(4)


def stack():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


class Loader:
    """Runs out of memory at the second layer while `short`, which a capture does not."""

    def __init__(self, model):
        self.model, self.short = model, False

    def __call__(self, weights):
        for name, weight in weights:
            if name == "1.weight" and type(weight) is torch.Tensor and self.short:
                raise torch.OutOfMemoryError("no room")
            self.model.get_parameter(name).data.copy_(weight * 1)


@pytest.fixture
def failed(job):
    """A trainer, and an engine whose install of its version has failed half-way."""
    trainer, model = stack(), stack()
    receiver = job.receiver(model, load=(load := Loader(model)))
    job.publisher(trainer).publish(1)
    load.short = True
    with pytest.raises(InstallFailed, match="no room"):
        receiver.update(1, WAIT)
    load.short = False
    return trainer, model, receiver


def test_every_way_into_the_model_raises_until_an_install_succeeds(failed):
    trainer, model, receiver = failed
    for call in (model, model.forward, model[0]):
        with pytest.raises(InstallFailed, match="version 1 failed half-way"):
            call(INPUT)
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    receiver.update(1, WAIT)
    assert torch.equal(model(INPUT), trainer(INPUT))
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_model_raises_after_its_receiver_has_closed_until_another_installs(job, failed):
    trainer, model, receiver = failed
    receiver.close()
    with pytest.raises(InstallFailed):
        model(INPUT)
    job.receiver(model).update(1, WAIT)
    assert torch.equal(model(INPUT), trainer(INPUT))


def test_an_install_of_another_weight_set_does_not_make_the_model_whole(job, failed):
    _, model, _ = failed
    job.publisher({"0.bias": torch.ones(4)}, name="bias").publish(1)
    job.receiver(model, name="bias", frozen="*").update(1, WAIT)
    with pytest.raises(InstallFailed):
        model(INPUT)


def test_a_model_that_has_lost_its_weights_raises_and_then_gets_its_own_forward_back(job):
    trainer, model = stack(), stack()
    model.forward = own = lambda x: model[0](x)
    receiver = job.receiver(model)
    receiver.invalidate()
    with pytest.raises(InstallFailed, match="lost its weights"):
        model(INPUT)
    job.publisher(trainer).publish(1)
    receiver.update(1, WAIT)
    assert model.forward is own and torch.equal(model(INPUT), trainer[0](INPUT))


def test_a_forward_that_was_wrapped_while_the_model_had_no_weights_computes_afterwards(job):
    trainer, model = stack(), stack()
    receiver = job.receiver(model)
    receiver.invalidate()
    model.forward = wrapper = partial(model.forward)
    publisher = job.publisher(trainer)
    for version in (1, 2):
        with pytest.raises(InstallFailed, match="lost its weights"):
            model(INPUT)
        publisher.publish(version)
        receiver.update(version, WAIT)
        assert model.forward is wrapper and torch.equal(model(INPUT), trainer(INPUT))
        receiver.invalidate()


def test_a_refusal_leaves_the_model_computing(job):
    model = stack()
    before = model(INPUT)
    job.publisher(nn.Sequential(nn.Linear(3, 3))).publish(1)
    with pytest.raises(UnsupportedReshard):
        job.receiver(model).update(1, WAIT)
    assert torch.equal(model(INPUT), before)


def test_a_rank_that_its_group_has_left_behind_raises(job):
    models = [stack(), stack()]
    models[1][1].bias = models[1][0].bias
    ranks = [
        job.receiver(model, mode="direct", group="g", rank=rank, world_size=2)
        for rank, model in enumerate(models)
    ]
    job.publisher(stack()).publish(1)
    with ThreadPoolExecutor() as pool:
        _, behind = [pool.submit(receiver.update, 1, WAIT) for receiver in ranks]
    assert isinstance(behind.exception(), UnsupportedReshard)
    with pytest.raises(InstallFailed, match="other ranks"):
        models[1](INPUT)
