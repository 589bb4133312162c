"""What one party asks of a running job does not end it for the others."""

import pytest

from kuberefit import RefitError, RefitTimeout
from kuberefit.rendezvous.directory import directory
from tests.refit.rig import WAIT, eventually, weights


def test_a_second_trainer_is_refused_and_both_ways_out_work(job):
    policy, (model, receiver) = job.trainer(), job.engine()
    policy.publish(1)
    with pytest.raises(RefitError, match=r"has a live trainer.*name=.*replace=True"):
        job.trainer(seed=1)
    assert job.client.status().warning.startswith("NewcomerRefused")
    job.trainer(seed=1, name="teacher").publish(1)
    policy.publish(2)
    receiver.update(2, WAIT)
    assert model.holds(weights(2))
    job.trainer(seed=1, run="successor", replace=True).publish(1)
    receiver.update(1, WAIT, run="successor")
    assert model.holds(weights(1, run=1))


def test_a_trainer_restarts_with_no_argument_while_its_old_sidecar_has_its_snapshots(job):
    old, (model, receiver) = job.trainer(2, rendezvous=job.pod("old").address), job.engine()
    old.publish(5)
    receiver.update(5, WAIT)
    old.close()
    job.trainer(2, seed=1, rendezvous=job.pod("new").address).publish(3)
    receiver.update(3, WAIT)
    assert model.holds(weights(3, run=1))


def test_neither_questions_nor_a_set_too_many_stop_a_pod(job, monkeypatch):
    monkeypatch.setattr(directory, "MAX_WEIGHT_SETS", 2)
    pod = job.pod("t")
    trainer, (model, receiver) = job.trainer(rendezvous=pod.address), job.engine()
    with pytest.raises(RefitTimeout):
        job.client.wait(1, 0, name="only asked about")
    last = job.trainer(name="last", rendezvous=pod.address)
    with pytest.raises(RefitError, match="no room for one more"):
        job.trainer(name="one more", rendezvous=pod.address)
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert model.holds(weights(1))
    last.close()


def test_no_wait_lasts_for_an_engine_that_has_closed(job):
    trainer, (_, staying), (_, leaving) = job.trainer(), job.engine(), job.engine(group="leaving")
    trainer.publish(1)
    staying.update(1, WAIT)
    leaving.close()
    eventually(lambda: len(job.client.status().replicas) == 1)
    assert trainer.wait(1, 0).dropped == ("leaving",)
