"""When a pod or a machine takes traffic, and what one rank too many costs the others."""

import itertools
from dataclasses import replace

import pytest

from kuberefit import InvalidMessage
from kuberefit.agent.machines import replica
from kuberefit.agent.trigger import Trigger
from kuberefit.errors import TransferFailed
from kuberefit.net import protocol
from kuberefit.net.staging import Staging
from kuberefit.rendezvous.identity import Identity
from kuberefit.rendezvous.server import RendezvousServer
from tests.engines.test_companions import LORA, Server, Trainer
from tests.refit import hooks
from tests.refit.rig import WAIT, eventually, weights


def serving(job, pod, **options):
    trainer, (_, receiver) = job.trainer(), job.engine(rendezvous=pod.address, **options)
    trainer.publish(1)
    receiver.update(1, WAIT)
    eventually(lambda: pod.ready)
    return trainer, receiver


def test_an_engine_in_a_trainers_pod_is_gated_too(job):
    pod = job.pod("t")
    trainer = job.trainer(rendezvous=pod.address)
    assert not pod.agent.why_not_ready("trainer")
    _, receiver = job.engine(rendezvous=pod.address)
    assert "holds no version" in pod.agent.why_not_ready("trainer")
    trainer.publish(1)
    receiver.update(1, WAIT)
    eventually(lambda: not pod.agent.why_not_ready("trainer"))


@pytest.mark.parametrize("on_purpose", [True, False])
def test_an_engine_that_has_gone_takes_its_machine_out_unless_it_was_closed_beside_another(
    job, monkeypatch, on_purpose
):
    pod = job.pod("machine")
    _, rollout = serving(job, pod, group="rollout")
    _, evaluation = job.engine(rendezvous=pod.address, group="eval")
    evaluation.update(1, WAIT)
    if not on_purpose:
        hooks.silence(evaluation, monkeypatch)
    evaluation.close()
    eventually(lambda: len(job.client.status().replicas) == 1)
    assert pod.ready == on_purpose
    rollout.close()
    eventually(lambda: len(job.client.status().replicas) == 0)
    assert not pod.ready


def test_a_new_pod_that_cannot_pull_an_adapter_is_not_ready_until_it_can(job, monkeypatch):
    job.set_policy(engine="vllm")
    base, math, fetch = Trainer(job), Trainer(job, "math", LORA), Staging.fetch
    math.publish()
    job.client.wait(1, WAIT, state="committed", name="math")

    def cut_off(staging, attempt, *rest):
        if attempt.commit.adapter:
            raise TransferFailed("Its holder is silent.")
        return fetch(staging, attempt, *rest)

    monkeypatch.setattr(Staging, "fetch", cut_off)
    server = Server(job, monkeypatch, "new", checkpoint=False)
    base.refit()
    eventually(lambda: server.pod.failures("TransferFailed") and job.replica("new/toy").ready)
    eventually(lambda: "weight set math" in server.pod.agent.why_not_ready("inference"))
    monkeypatch.setattr(Staging, "fetch", fetch)
    eventually(lambda: server.pod.ready)
    assert server.serves("math", math)


@pytest.mark.parametrize("checkpoint", [True, False])
def test_initial_weights_are_served_only_if_they_are_not_dummies(job, monkeypatch, checkpoint):
    job.set_policy(engine="vllm", serve_initial_weights=True)
    agent = Server(job, monkeypatch, "e", checkpoint).pod.agent
    reason = agent.why_not_ready("inference")
    assert not reason if checkpoint else "without --load-format dummy" in reason


def test_a_replica_that_is_cut_off_leaves_service_when_the_job_moves_on(job, monkeypatch):
    monkeypatch.setattr(replica, "CUT_OFF_SECONDS", 0.1)
    monkeypatch.setattr(Trigger, "_repeat", lambda *_: None)
    pod = job.pod("e", trigger=1)
    serving(job, pod)
    agent, writes = pod.agent, itertools.count(1)
    trigger = Trigger(("rl", "a"), None, agent.set_triggers, on_outage=agent.set_rendezvous_down)

    def is_ready_with(target, published):
        conditions = [{"type": "Published", "status": published}]
        status = {"targetRevision": target, "conditions": conditions}
        trigger._see({"metadata": {"resourceVersion": next(writes)}, "status": status})
        return pod.ready

    assert is_ready_with(1, "True")
    job.rendezvous.close()
    eventually(lambda: not is_ready_with(2, "True"))
    assert "cut off" in agent.why_not_ready("inference")
    # With the rendezvous down for everybody, the whole fleet would leave.
    eventually(lambda: is_ready_with(2, "Unknown"))
    eventually(lambda: not is_ready_with(2, "True"))
    assert is_ready_with(1, "True")


def test_a_replica_stays_in_service_while_new_credentials_may_be_on_their_way(job, monkeypatch):
    monkeypatch.setattr(replica, "CUT_OFF_SECONDS", 0)
    old, new = (RendezvousServer("127.0.0.1", 0, Identity.generate()) for _ in range(2))
    job.callback(new.close)
    job.address = old.address.reveal()
    pod = job.pod("e", trigger=1)
    serving(job, pod)
    old.close()
    pod.agent.set_address(replace(old.address, port=new.address.port))
    eventually(lambda: "rotated" in getattr(pod.agent._pod.inputs.offline, "message", ""))
    pod.set_trigger(2)
    pod.agent.state()  # By its answer, the trigger has been taken in.
    assert pod.ready
    monkeypatch.setattr(replica, "ROTATION_SECONDS", 0)
    pod.set_trigger(3)
    eventually(lambda: "cut off" in pod.agent.why_not_ready("inference"))


def test_a_rank_past_an_agents_limit_is_refused_alone(job, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_RANKS_PER_AGENT", 3)
    where = {"rendezvous": job.pod("t").address}
    trainer, (model, receiver) = job.trainer(**where), job.engine()

    def come_and_go(name, publishes):
        with job.publisher(weights(0), name=name, **where) as publisher:
            if publishes:
                publisher.publish(1)
        eventually(lambda: not job.client.status().weight_sets[name].trainers[0].attached)

    for name, publishes in {"a": True, "idle": False, "b": True}.items():
        come_and_go(name, publishes)
    with pytest.raises(InvalidMessage, match="over 3 ranks"):
        come_and_go("c", True)
    trainer.publish(1)
    receiver.update(1, WAIT)
    assert model.holds(weights(1))
