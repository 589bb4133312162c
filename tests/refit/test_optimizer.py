"""With `optimizer=`, the pass runs beside the trainer, and publishes the weights of the call."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from kuberefit import NotFinite, RefitError, Shard
from kuberefit.trainer import guard
from kuberefit.trainer.publish_pass import PublishedTiles
from tests.refit.rig import WAIT, Gate, eventually

TOKENS = torch.tensor([1, 2, 3, 5])


def network():
    """Its forward pass changes both buffers and a parameter."""
    return nn.Sequential(nn.Embedding(8, 4, max_norm=0.5), nn.Linear(4, 4), nn.BatchNorm1d(4))


class Training:
    def __init__(self, job, monkeypatch, weights=lambda model: model, **options):
        self.job, self.monkeypatch = job, monkeypatch
        self.model, self.engine = network(), network()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        options = {"optimizer": self.optimizer} | options
        self.publisher = job.publisher(weights(self.model), **options)
        self.receiver = job.receiver(self.engine)
        self.version = 0

    def backward(self):
        self.model(TOKENS).pow(3).sum().backward()

    def publish(self):
        self.version += 1
        self.published = copy.deepcopy(self.model.state_dict())
        self.publisher.publish(self.version)

    def publish_and_hold_the_pass(self):
        gate, run = Gate(self.job), PublishedTiles.publish
        self.monkeypatch.setattr(PublishedTiles, "publish", lambda *a: (gate(), run(*a))[1])
        self.publish()
        assert gate.reached.wait(WAIT)
        return gate

    def assert_arrives(self):
        self.receiver.update(self.version, WAIT)
        torch.testing.assert_close(self.engine.state_dict(), self.published, rtol=0, atol=0)
        self.publisher.wait(self.version, WAIT)


@pytest.fixture
def training(job, monkeypatch):
    return Training(job, monkeypatch)


def assert_waits_for(gate, write):
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            with pytest.raises(TimeoutError):
                writing.result(0.2)
        finally:
            gate.opened.set()
        writing.result(WAIT)


def as_shards(model):
    return {n: Shard(t, (0,) * t.ndim, t.shape) for n, t in model.state_dict().items()}


@pytest.mark.parametrize("weights", [lambda m: m, lambda m: m.state_dict], ids=["module", "method"])
def test_forward_and_backward_run_beside_the_pass_and_the_step_waits(job, monkeypatch, weights):
    training = Training(job, monkeypatch, weights)
    for _ in range(4):
        gate = training.publish_and_hold_the_pass()
        training.backward()
        assert_waits_for(gate, training.optimizer.step)
        training.assert_arrives()


def test_in_a_mapping_all_but_the_optimizers_parameters_are_taken_at_the_call(job, monkeypatch):
    training = Training(job, monkeypatch, as_shards)
    training.model[0].max_norm = None
    for _ in range(3):
        gate = training.publish_and_hold_the_pass()
        training.backward()
        assert_waits_for(gate, training.optimizer.step)
        training.assert_arrives()


def test_a_buffer_that_is_replaced_or_strided_arrives_too(training):
    for buffer in (torch.rand(4, 2)[:, 0], torch.rand(1).expand(4), torch.rand(4), torch.rand(4)):
        training.model[2].running_mean = buffer
        gate = training.publish_and_hold_the_pass()
        buffer.untyped_storage().fill_(0)
        gate.opened.set()
        training.assert_arrives()


def test_another_optimizer_does_not_wait(training):
    gate = training.publish_and_hold_the_pass()
    torch.optim.SGD(network().parameters()).step()
    gate.opened.set()
    training.assert_arrives()


def test_a_load_waits(training):
    gate = training.publish_and_hold_the_pass()
    assert_waits_for(gate, lambda: training.model.load_state_dict(network().state_dict()))
    training.assert_arrives()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("method", ["untyped_storage", "storage"])
def test_an_offload_that_frees_a_storage_waits(training, method):
    gate, view = training.publish_and_hold_the_pass(), training.model[1].weight.data[1:]
    assert_waits_for(gate, lambda: getattr(view, method)().resize_(0))
    assert view.untyped_storage().nbytes() == 0
    training.assert_arrives()


def test_an_offload_to_other_memory_goes_ahead_and_the_old_is_freed_after_the_pass(training):
    gate = training.publish_and_hold_the_pass()
    old = weakref.ref(training.model[1].weight.untyped_storage())
    training.model.half()
    assert old() is not None
    gc.disable()
    try:
        gate.opened.set()
        training.assert_arrives()
        assert old() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("call", ["wait", "publish", "close"])
def test_another_write_refuses_the_version_and_the_next_call_says_so_once(training, call):
    training.publish()
    training.assert_arrives()
    gate = training.publish_and_hold_the_pass()
    training.model.state_dict()["1.bias"].add_(1)
    gate.opened.set()
    with pytest.raises(RefitError, match="Version 2 was not published: something other"):
        {
            "wait": lambda: training.publisher.wait(2, WAIT),
            "publish": training.publish,
            "close": training.publisher.close,
        }[call]()
    if call == "publish":
        training.assert_arrives()
    else:
        assert training.job.client.status().version == 1
    training.publisher.close()


def test_a_write_that_is_still_under_way_when_the_pass_ends_refuses_it_too(job, monkeypatch):
    weight = nn.Parameter(torch.full((1 << 21,), 2.5))
    publisher = job.publisher({"weight": weight}, optimizer=torch.optim.SGD([weight]))
    publisher.publish(1)
    run = PublishedTiles.publish

    def after_the_first_element(*arguments):
        publisher._rank._guard._began -= WAIT  # It waits for a write as long as the pass has taken.
        eventually(lambda: weight.data[0] != 2.5)
        return run(*arguments)

    eventually(lambda: job.client.status().version == 1)
    monkeypatch.setattr(PublishedTiles, "publish", after_the_first_element)
    publisher.publish(2)
    weight.detach().polygamma_(3)
    with pytest.raises(RefitError, match="something other than the optimizer"):
        publisher.wait(2, 1)


def test_a_diverged_step_is_raised_by_the_next_call_and_whoever_waits_hears_of_it(training):
    training.model[1].weight.data[0] = torch.nan
    training.publish()
    with pytest.raises(NotFinite, match=r"1\.weight"):
        training.job.client.wait(1, WAIT)
    training.optimizer.step()
    training.model[1].weight.data[0] = 0
    with pytest.raises(NotFinite, match="Version 1"):
        training.publish()
    training.assert_arrives()


def test_weights_that_cannot_be_read_are_refused_by_the_call_itself(training):
    training.model[1].to("meta")
    with pytest.raises(RefitError, match="has no data"):
        training.publisher.publish(1)
    training.optimizer.step()


def test_with_too_much_to_copy_the_call_runs_the_pass(training, monkeypatch, caplog):
    for limit in (1 << 20, 8, 8, 1 << 20):
        monkeypatch.setattr(guard, "MAX_COPIED_BYTES", limit)
        training.publish()
        training.backward()
        training.assert_arrives()
    assert caplog.text.count("waits for its pass in spite of optimizer=") == 1


def test_the_model_can_be_copied_meanwhile_and_close_takes_the_hooks_away(training):
    gate = training.publish_and_hold_the_pass()
    pickle.loads(pickle.dumps(copy.deepcopy(training.model)))
    assert_waits_for(gate, training.publisher.close)
    assert not training.model._load_state_dict_pre_hooks
    assert not training.optimizer._optimizer_step_pre_hooks


class Wrapper:
    """Like Megatron's optimizers, it may write the parameters with no step of the inner one."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.data.zero_()


def test_two_publishers_share_an_optimizer_that_is_not_torchs(job, monkeypatch):
    training = Training(job, monkeypatch, optimizer=None)
    wrapper = Wrapper(training.optimizer)
    training.publisher.close()
    other = job.publisher(network(), name="other", optimizer=wrapper)
    training.publisher = job.publisher(training.model, optimizer=[wrapper])
    other.close()
    assert_waits_for(training.publish_and_hold_the_pass(), wrapper.step)
    training.assert_arrives()


@pytest.mark.parametrize("given", [True, torch.optim.SGD, [], nn.Linear(1, 1)])
def test_what_is_no_optimizer_is_refused(job, given):
    with pytest.raises(TypeError, match="optimizer"):
        job.publisher(network(), optimizer=given)


def test_lent_weights_are_refused(job, monkeypatch):
    with pytest.raises(ValueError, match="snapshot=False"):
        Training(job, monkeypatch, snapshot=False)
