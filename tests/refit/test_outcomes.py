"""What a wait says, while it lasts and when it is over."""

import pytest
import torch

from kuberefit import RefitTimeout, client
from kuberefit.net.address import Address
from tests.refit.rig import WAIT, Job, weights


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_outcome_has_the_share_that_changed_and_each_replicas_report(job, dtype):
    trained = {"weight": torch.ones(500, 400, dtype=dtype)}
    publisher = job.publisher(trained)
    models = {name: torch.nn.Linear(400, 500, False, dtype=dtype) for name in ("a", "b")}
    receivers = {name: job.receiver(model, group=name) for name, model in models.items()}
    for version, share in enumerate([1, 0.01, 0]):
        trained["weight"].view(-1)[::100] += bool(share)
        publisher.publish(version)
        reports = {name: each.update(version, WAIT) for name, each in receivers.items()}
        for outcome in (publisher.wait(version, WAIT), job.client.wait(version, WAIT)):
            assert outcome.changed_share == pytest.approx(share)
            assert outcome.publish_seconds > 0
            assert outcome.reports == reports


def test_a_wait_that_lasts_says_for_what_and_at_which_rendezvous(job, monkeypatch, caplog):
    monkeypatch.setattr(client, "CALL_SECONDS", 0.05)
    monkeypatch.setattr(client, "REMINDER_SECONDS", 0.1)
    publisher, address = job.publisher(weights(1)), Address.parse(job.address)
    publisher.publish(1)
    with pytest.raises(RefitTimeout, match=address.target):
        publisher.wait(1, 1)
    assert "Still waiting for 1 replicas" in caplog.text
    assert address.target in caplog.text and address.token not in caplog.text
