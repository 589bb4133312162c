"""Nobody waits for a party that is doing nothing, and a wait misses no replica that is alive."""

import pytest

from kuberefit.net.protocol import LEASE_SECONDS
from tests.rendezvous.scripted import Engine, Job, Store, Trainer


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def late(job):
    """A replica that has yet to install version 2, which another serves."""
    trainer, engines = Trainer(job), [Engine(job, name) for name in ("late", "prompt")]
    trainer.publish(1)
    for engine in engines:
        engine.install()
    trainer.publish(2)
    engines[1].install()
    return engines[0]


def test_a_wait_goes_on_while_a_replicas_agent_reconnects(job, late):
    late.agent.lose_stream()
    assert "replica late, whose agent has lost" in job.wait(2).waiting_for
    assert job.wait(1).reached
    late.agent.join()
    late.install()
    assert job.wait(2).serving == ["late", "prompt"] and job.wait(2).reached


def test_a_wait_drops_that_replica_when_its_lease_has_run_out(job, late):
    late.agent.lose_stream()
    job.pass_time(LEASE_SECONDS)
    assert job.wait(2).reached and job.wait(2).dropped == ["late"]


def test_a_direct_replica_has_a_lease_only_while_it_pulls_or_installs(job):
    trainer, engine = Trainer(job), Engine(job, direct=True)
    trainer.publish(1)
    assert trainer.view.leased == [1]
    engine.stage()
    assert not trainer.view.leased
    decision = engine.ask().decision
    assert trainer.view.leased == [1]
    engine.finish(decision)
    assert not trainer.view.leased


def test_a_store_does_not_yield_to_a_direct_replica_whose_engine_is_idle(job):
    trainer, engine, store = Trainer(job), Engine(job, direct=True), Store(job)
    trainer.publish(1)
    assert store.view.store[""].replicas_first
    engine.stage()
    assert not store.view.store[""].replicas_first


@pytest.mark.parametrize("lends", [True, False])
def test_a_wait_includes_the_store_only_if_the_version_would_go_with_it(job, lends):
    trainer, engine, store = Trainer(job, lends=lends), Engine(job, direct=True), Store(job)
    trainer.publish(1)
    assert store.view.store[""].replicas_first is not lends
    engine.install()
    assert job.wait(1).reached is not lends
    store.list(job.fleet().latest)
    assert job.wait(1).reached


@pytest.mark.parametrize("holder", ["trainer", "store", "nobody"])
def test_a_call_outlasts_a_failed_pull_while_somebody_has_every_tile(job, holder):
    trainer, engine = Trainer(job), Engine(job)
    trainer.publish(1)
    Engine(job, "part of the tiles").install()
    if holder == "store":
        Store(job).list(job.fleet().latest)
    if holder != "trainer":
        trainer.agent.lose_stream()
    engine.state.commit.CopyFrom(engine.view.target)
    engine.state.failure.reason, engine.state.failure.transient = "TransferFailed", True
    assert (engine.ask(1) is None) is (holder != "nobody")


def test_an_adapter_is_not_due_until_its_engine_has_a_base(job):
    host = Engine(job, plugin=True)
    Trainer(job, weight_set="math", adapter=True).publish(1)
    assert host.view.companions == ["math"]
    adapter = Engine(job, agent=host.agent, name="math", plugin=True)
    adapter.stage()
    assert not adapter.view.due and "default set" in adapter.view.waiting_for
    Trainer(job).publish(1)
    host.install()
    assert adapter.view.due
