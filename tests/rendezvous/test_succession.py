"""A weight set stays with its live trainer, and commits are ordered with no clock."""

from itertools import permutations

import pytest

from kuberefit.net.protocol import LEASE_SECONDS
from kuberefit.rendezvous.directory.directory import SETTLE_SECONDS
from kuberefit.v1.fleet_pb2 import Policy
from kuberefit.v1.rendezvous_pb2 import PublisherState
from tests.rendezvous.scripted import Agent, Engine, Job, Store, Trainer, stored

# As release 0.2.0 made them, on clocks that were far behind and far ahead.
OLD_IDS = ["00000000001-00000000", "fffffffffff-ffffffff"]
ORDERS = list(permutations(range(3)))


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def live(job):
    trainer = Trainer(job, run="live")
    trainer.publish(1)
    return trainer


@pytest.mark.parametrize("name", ["other", "live"])
def test_a_newcomer_commits_nothing_while_it_waits_and_is_then_refused_for_good(job, live, name):
    newcomer = Trainer(job, run=name)
    newcomer.publish(9)
    assert newcomer.view.contested and job.wait(1, "committed").reached
    job.pass_time(3)
    assert "has a live trainer, the run live" in newcomer.view.dismissal.message
    assert job.fleet().warning.reason == "NewcomerRefused"
    live.publish(2)
    live.exit()
    newcomer.publish(10)
    assert job.order == [("live", 1, 1), ("live", 2, 2)]
    assert not job.fleet().warning.reason


def test_a_restart_waits_out_a_lost_node_whose_trainer_is_told_if_it_comes_back(job, live):
    live.agent.silent = True
    restarted = Trainer(job, run="restarted")
    restarted.publish(1)
    job.pass_time(LEASE_SECONDS - 1)
    assert restarted.view.contested
    job.pass_time(1)
    live.agent.silent, live.agent.session = False, None
    live.publish(2)
    live.agent.join()
    assert job.order == [("live", 1, 1), ("restarted", 1, 2)]
    assert "restarted, has replaced this one" in live.view.dismissal.message


def test_a_trainer_that_is_still_heard_as_it_ends_keeps_no_restart_out(job, live):
    restarted = Trainer(job, run="restarted")
    job.pass_time(1)
    live.exit()
    restarted.publish(1)
    assert job.order[-1] == ("restarted", 1, 2)


def test_a_run_that_has_lost_a_rank_keeps_nobody_out(job):
    ranks = [Trainer(job, run="hung", rank=rank, world_size=2) for rank in (1, 0)]
    for rank in ranks:
        rank.publish(1)
    ranks[0].exit()
    Trainer(job, run="restarted").publish(1)
    assert job.order == [("hung", 1, 1), ("restarted", 1, 2)]


def test_a_newcomer_waits_for_the_trainer_to_rejoin_a_restarted_rendezvous(job, live):
    engine = Engine(job)
    job.restart()
    engine.agent.join()
    newcomer = Trainer(job, run="other")
    newcomer.publish(1)
    job.pass_time(1)
    live.agent.join()
    job.pass_time(3)
    assert newcomer.view.dismissal.reason and job.order == [("live", 1, 1)]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_newcomer_waits_for_a_trainer_whose_sidecar_may_be_restarting(job, live, comes_back):
    live.agent.lose_stream()
    Trainer(job, run="other").publish(1)
    job.pass_time(2)
    if comes_back:
        live.agent.join()
    job.pass_time(LEASE_SECONDS)
    assert job.fleet().latest.run == ("live" if comes_back else "other")


def test_a_push_keeps_no_trainer_out(job):
    push = Trainer(job, run="push", trial=True)
    push.publish(1)
    Trainer(job, run="trainer").publish(1)
    assert job.order == [("push", 1, 1), ("trainer", 1, 2)] and push.view.dismissal.reason


@pytest.mark.parametrize("run_id", OLD_IDS)
@pytest.mark.parametrize("ended", [False, True])
def test_what_a_late_store_brings_goes_before_what_the_job_has_committed(job, live, run_id, ended):
    if ended:
        live.exit()
    Store(job).list(*stored(run_id, 6, 7))
    assert job.order == [("stored", 6, 6), ("stored", 7, 7), ("live", 1, 8)]
    assert not live.view.dismissal.reason


@pytest.mark.parametrize("turns", ORDERS, ids=str)
def test_nor_does_a_stored_run_win_under_a_restarted_rendezvous(job, live, turns):
    engine, store = Engine(job), Store(job)
    engine.install()
    job.restart()
    store.forget()
    store.list(*stored(OLD_IDS[1], 7))
    for turn in turns:
        (live.agent, engine.agent, store)[turn].join()
        assert not store.view.store[""].HasField("wanted")
    job.pass_time(SETTLE_SECONDS)
    live.publish(2)
    assert job.order == [("stored", 7, 7), ("live", 1, 8), ("live", 2, 9)]


@pytest.mark.parametrize("turns", ORDERS, ids=str)
def test_a_trainer_that_never_heard_that_it_was_replaced_does_not_come_back(job, live, turns):
    live.agent.silent = True
    job.pass_time(LEASE_SECONDS)
    later, store = Trainer(job, run="later"), Store(job)
    later.publish(1)
    store.list(job.fleet().latest)
    job.restart()
    live.agent.silent = False
    live.publish(2)
    for turn in turns:
        (live.agent, later.agent, store)[turn].join()
    job.pass_time(SETTLE_SECONDS)
    assert job.fleet().latest.run == "later"
    assert live.view.dismissal.reason and not later.view.dismissal.reason


def test_a_stores_runs_keep_their_order_whatever_their_ids(job):
    Store(job).list(*stored(OLD_IDS[1], 1, 2), *stored(OLD_IDS[0], 3))
    assert [revision for _, _, revision in job.order] == [1, 2, 3]
    assert job.fleet().latest.run_id == OLD_IDS[0]


def test_a_store_goes_before_an_agent_that_remembers_only_older_commits(job, live):
    behind = Engine(job)
    live.agent.lose_stream()
    job.restart()
    behind.agent.join()
    (store := Store(job)).list(*stored(OLD_IDS[0], 2))
    job.pass_time(SETTLE_SECONDS)
    assert store.view.store[""].wanted.run == "stored"


@pytest.fixture
def pinned(job, live):
    """An engine that watches the RefitJob, and is pinned to the second of two revisions."""
    live.publish(2)
    job.directory.set_policy(Policy(hold_target=True, target_revision=2, pin_revision=2))
    engine = Engine(job)
    engine.agent.say(triggers={"": 2})
    engine.install()
    return engine


def test_an_agent_that_poses_as_a_replicas_cannot_trigger_it_past_a_pin(job, pinned):
    impostor = Agent(job)
    impostor.say(triggers={"": 1})
    Engine(job, agent=impostor)
    assert pinned.view.target.revision == 2


def test_a_rank_that_poses_as_a_replicas_cannot_claim_a_decision_past_a_pin(job, pinned):
    older = job.fleet().retained[0]
    Engine(job, ready=older, installing=True, taken={"turn": 9, "commit": older})
    assert pinned.view.target.revision == 2


@pytest.mark.parametrize("overtaken", [False, True])
@pytest.mark.parametrize("replace", [False, True])
def test_a_trainer_that_ends_while_its_stream_is_broken_keeps_its_version_unless_overtaken(
    job, live, replace, overtaken
):
    if not replace:
        live.exit()
    brief = Trainer(job, run="brief", replace=replace)
    brief.agent.lose_stream()
    brief.publish(1)
    brief.exit()
    live.publish(2 if replace else 1)
    if overtaken:
        Trainer(job, run="later", replace=True).publish(1)
    brief.agent.join()
    assert job.fleet().latest.run == ("later" if overtaken else "brief")
    assert bool(brief.view.dismissal.reason) is overtaken


def widen(job, rank):
    """Puts a rank of the next run in that one's place, in one change, as its agent does."""
    agent, old = rank.agent, rank.state
    agent.trainers.remove(rank)
    earlier = [*old.earlier_runs, rank.view.run_id]
    rank.state = PublisherState(instance=f"{old.instance}w", launch="/uncast", earlier_runs=earlier)
    rank.state.run, rank.state.rank, rank.state.world_size = old.run, old.rank, old.world_size
    agent.say(publishers=[rank.state], gone_publishers=[old.instance])
    agent.trainers.append(rank)


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_a_trainer_keeps_its_set_while_it_begins_a_run_to_send_tensors_uncast(job, size, committed):
    ranks = [Trainer(job, run="live", rank=rank, world_size=size) for rank in range(size)]
    for rank in ranks if committed else ():
        rank.publish(1)
    newcomer = Trainer(job, run="other")
    newcomer.publish(9)
    for rank in ranks:
        job.pass_time(0.5)
        widen(job, rank)
    job.pass_time(3)
    for rank in ranks:
        rank.publish(1)
    assert "has a live trainer, the run live" in newcomer.view.dismissal.message
    assert [run for run, _, _ in job.order] == ["live"] * (1 + committed)


def test_a_trainer_that_loses_a_rank_as_it_begins_that_run_keeps_nobody_out(job):
    ranks = [Trainer(job, run="hung", rank=rank, world_size=2) for rank in range(2)]
    widen(job, ranks[0])
    ranks[1].exit()
    Trainer(job, run="restarted").publish(1)
    assert job.order == [("restarted", 1, 1)]


def test_a_trainer_that_has_been_replaced_does_not_come_back_with_that_run(job, live):
    push = Trainer(job, run="push", trial=True, replace=True)
    push.publish(1)
    widen(job, live)
    live.publish(1)
    assert job.fleet().latest.run == "push" and live.view.dismissal.reason
