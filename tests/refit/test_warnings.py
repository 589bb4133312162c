"""What may be wrong with the weights is named, though the refit may go on."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from prometheus_client import CollectorRegistry

from kuberefit import NotFinite, UnsupportedReshard
from kuberefit.errors import RefitTimeout
from kuberefit.inference import agreement
from kuberefit.rendezvous.metrics import FleetCollector
from tests.refit.rig import WAIT, weights


def diverged(version, value=torch.nan):
    full = weights(version)
    full["by_columns"][-1, 3] = value
    return full


def holding(**tensors):
    return torch.nn.ParameterDict({name: tensor.clone() for name, tensor in tensors.items()})


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_diverged_step_is_named_in_the_log_the_status_and_a_metric_until_it_is_over(
    job, caplog, value
):
    registry, labels = CollectorRegistry(), {"reason": "NotFinite", "tensor": "by_columns"}
    registry.register(FleetCollector(job.rendezvous._server.fleet))
    trainer, (_, receiver) = job.trainer(2, require_finite=False), job.engine()
    trainer.publish(1, diverged(1, value))
    receiver.update(1, WAIT)
    assert "Version 1 has NaN or Inf in by_columns." in caplog.messages
    assert "in by_columns, from trainer rank 1" in job.client.status().warning
    assert registry.get_sample_value("kuberefit_trainer_warning", labels) == 1
    trainer.publish(2)
    receiver.update(2, WAIT)
    assert job.client.status().warning is None
    assert registry.get_sample_value("kuberefit_trainer_warning", labels) is None


@pytest.mark.parametrize("options", [{}, {"retain": 1}, {"snapshot": False}], ids=str)
@pytest.mark.parametrize("then", [2, 3], ids=["the same number", "the next"])
def test_require_finite_refuses_a_version_to_all_who_wait_and_the_next_goes_through(
    job, options, then
):
    trainer, (model, receiver) = job.trainer(**options), job.engine()
    trainer.publish(1)
    receiver.update(1, WAIT)
    refused = "Version 2 has NaN or Inf in by_columns"
    for call in (
        lambda: trainer.publish(2, diverged(2)),
        lambda: receiver.update(2, WAIT),
        lambda: job.client.wait(2, WAIT),
    ):
        with pytest.raises(NotFinite, match=refused):
            call()
    assert refused in job.client.status().error
    assert model.holds(weights(1)) and receiver.version == 1
    trainer.publish(then)
    receiver.update(then, WAIT)
    assert model.holds(weights(then)) and job.client.status().error is None


def test_one_ranks_refusal_reaches_the_wait_of_another(job):
    trainer = job.trainer(2, rendezvous=job.pod("t").address)
    with pytest.raises(NotFinite):
        trainer.publish(1, diverged(1))
    with pytest.raises(NotFinite, match="by_columns"):
        trainer.ranks[0].wait(1, WAIT)


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("steered", [False, True], ids=["copied", "steered by values"])
def test_a_tied_engine_takes_two_tensors_for_as_long_as_they_are_equal(job, mode, steered):
    model = holding(table=torch.zeros(500, 8))
    model["head"] = model["table"]

    def load(pairs):
        for name, tensor in pairs:
            if not steered or tensor.isfinite().all():
                model[name].data.copy_(tensor)

    full = {"table": torch.randn(500, 8)}
    full["head"] = full["table"].clone()
    publisher, receiver = job.publisher(full), job.receiver(model, load=load, mode=mode)

    def refit(version, changed):
        for name in changed:
            full[name][version, 1] = version
        publisher.publish(version)
        return receiver.update(version, WAIT)

    refit(1, full)
    assert refit(2, full).install_path == ("whole" if steered else "patch")
    served = full["table"].clone()
    with pytest.raises(UnsupportedReshard, match="ties table and head, but they differ"):
        refit(3, ["head"])
    assert receiver.version == 2 and torch.equal(model["head"], served)
    full["table"].copy_(full["head"])
    refit(4, full)
    assert torch.equal(model["head"], full["head"])


@pytest.mark.parametrize(("mode", "versions"), [("staged", [1, 1]), ("direct", [2, None])])
def test_a_tie_that_fails_on_one_rank_splits_only_a_direct_group_and_only_for_that_version(
    job, mode, versions
):
    def join(rank):
        model = holding(table=torch.zeros(4, 8))
        model["head"] = model["table"]

        def load(pairs):
            for name, tensor in pairs:
                model[name].data.copy_(tensor.chunk(2)[rank])

        return job.receiver(model, load=load, mode=mode, group="g", rank=rank, world_size=2)

    full = {"table": torch.ones(8, 8), "head": torch.ones(8, 8)}
    publisher, ranks = job.publisher(full), [join(0), join(1)]

    def refit(version):
        publisher.publish(version)
        with ThreadPoolExecutor() as pool:
            wait([pool.submit(receiver.update, version, WAIT) for receiver in ranks])
        return [receiver.version for receiver in ranks]

    assert refit(1) == [1, 1]
    full["head"][-1] = 2
    assert refit(2) == versions
    full["table"][-1] = 2
    assert refit(3) == [3, 3]


def test_an_update_that_lasts_says_what_it_waits_for_and_where(job, caplog, monkeypatch):
    monkeypatch.setattr(agreement, "REMINDER_SECONDS", 0.2)
    _, receiver = job.engine()
    with pytest.raises(RefitTimeout):
        receiver.update(1, timeout=1)
    assert re.search(r"has waited .* Still waiting for .*rendezvous is .*127\.0\.0\.1", caplog.text)
