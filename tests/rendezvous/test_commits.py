"""A commit is of one step, of one launch, and of copies that agree. A push is tried first."""

import pytest

from kuberefit.net.protocol import LEASE_SECONDS, MAX_RETAIN
from kuberefit.rendezvous.directory.ledger import HISTORY, Ledger
from tests.rendezvous.scripted import Engine, Job, Trainer

REFUSED = {"reason": "IncompleteRefit", "message": "It does not fit."}


@pytest.fixture
def job():
    return Job()


def two_ranks(job, **options):
    return [Trainer(job, run="run", rank=rank, world_size=2, **options) for rank in range(2)]


def test_a_version_that_one_rank_has_refused_is_not_completed_by_its_second_try(job):
    first, second = two_ranks(job)
    second.publish(2)
    first.say(refusal={"version": 2, "failure": REFUSED})
    first.publish(2)
    assert not job.order and job.wait(2).failure.message == REFUSED["message"]
    second.publish(3)
    first.publish(3)
    assert job.order == [("run", 3, 1)]


def test_more_refused_versions_than_a_ledger_remembers_are_each_refused_once(job, monkeypatch):
    trainer, refused, refuse = Trainer(job, proves=False), [], Ledger.refuse

    def refuse_once(ledger, at, failure):
        assert at not in refused
        refused.append(at)
        refuse(ledger, at, failure)

    monkeypatch.setattr(Ledger, "refuse", refuse_once)
    trainer.publish(0)
    trainer.prove(failure=REFUSED)
    for version in range(1, MAX_RETAIN):
        trainer.say(snapshots=[{"version": version, "layout": "l", "digests": b"%16d" % version}])
    assert job.wait(0).failure.message == REFUSED["message"]
    trainer.publish(MAX_RETAIN)
    assert len(job.directory.sets[""].ledger.refusals) == HISTORY


@pytest.mark.parametrize(
    "launches",
    [("", ""), ("a", "b"), ("/uncast", "/uncast")],
    ids=["no token", "tokens", "no token, and tensors sent uncast"],
)
def test_a_rank_that_a_launch_has_left_behind_joins_no_other_of_that_name(job, launches):
    old = Trainer(job, run="run", launch=launches[0], rank=0, world_size=2)
    old.publish(1)
    old.exit()
    ranks = [Trainer(job, run="run", launch=launches[1], rank=1, world_size=2)]
    assert not ranks[0].view.run_id
    ranks.append(Trainer(job, run="run", launch=launches[1], rank=0, world_size=2))
    for rank in ranks:
        rank.publish(1)
    assert job.order == [("run", 1, 1)] and not old.view.run_id


def test_a_live_rank_of_another_launch_joins_no_run_and_an_ended_one_of_the_same_does(job):
    Trainer(job, run="run", launch="old", rank=1, world_size=2).publish(1)
    first = Trainer(job, run="run", launch="new", rank=0, world_size=2)
    assert not first.view.run_id
    first.exit()
    assert Trainer(job, run="run", launch="new", rank=1, world_size=2).view.run_id


def test_only_a_version_with_copies_waits_for_a_proof_of_its_own(job):
    ranks = two_ranks(job, proves=False)

    def publish(version, **proof):
        for rank in ranks:
            rank.publish(version)
        assert job.fleet().latest.version < version and ranks[1].view.leased == [version]
        ranks[0].prove(digests=ranks[0].view.unproved.digests, **proof)

    publish(1, has_copies=True)
    publish(2, has_copies=True, failure=REFUSED)
    assert job.wait(2).failure.message == REFUSED["message"]
    publish(3, has_copies=True)
    publish(4)
    for rank in ranks:
        rank.publish(5)
    assert [version for _, version, _ in job.order] == [1, 3, 4, 5]


@pytest.fixture
def trial(job):
    live, engines = Trainer(job, run="live"), [Engine(job, name) for name in "ab"]
    live.publish(1)
    push = Trainer(job, run="push", trial=True, replace=True)
    push.publish(7)
    engines[0].judge()
    return live, push, engines[1]


def test_a_push_is_committed_once_every_live_replica_has_passed_it(job, trial):
    live, push, late = trial
    late.judge(reason="TransferFailed", message="no route", transient=True)
    assert "replica b (no route)" in job.wait(7, publisher=push.state.instance).waiting_for
    assert job.fleet().run == "live"
    late.judge()
    assert job.order[-1] == ("push", 7, 2) and live.view.dismissal.reason
    assert not late.view.HasField("trial")


def test_a_push_that_one_replica_refuses_changes_nothing(job, trial):
    live, push, late = trial
    late.judge(**REFUSED)
    failure = job.wait(7, publisher=push.state.instance).failure
    assert (failure.reason, failure.message) == ("IncompleteRefit", "Replica b: It does not fit.")
    assert failure.message in job.fleet().warning.message
    live.publish(2)
    assert job.order == [("live", 1, 1), ("live", 2, 2)]


def test_a_trial_ends_with_its_push_and_waits_a_lease_for_a_replica_that_drops_out(job, trial):
    _, push, late = trial
    push.agent.lose_stream()
    assert not late.view.HasField("trial")
    push.agent.join()
    late.agent.lose_stream()
    job.pass_time(LEASE_SECONDS - 1)
    assert job.fleet().latest.run == "live"
    job.pass_time(1)
    assert job.order[-1] == ("push", 7, 2)


@pytest.mark.parametrize(("second", "refused"), [((0, 2), False), ((0, 3), True)])
def test_a_tensor_that_no_pipeline_stage_has_a_place_for_is_refused(job, second, refused):
    Trainer(job).publish(1)
    stages = [
        Engine(job, rank=rank, world_size=2, unplaced=[{"start": a, "stop": b, "first": f"t{a}"}])
        for rank, (a, b) in enumerate([(2, 4), second])
    ]
    for stage in stages:
        stage.stage()
    for answer in (stages[0].ask(), stages[1].ask(1), job.wait(1)):
        assert ("has a place for t2" in answer.failure.message) is refused
    assert stages[0].view.pending is not refused


@pytest.mark.parametrize(("second", "refused"), [((0, 2), False), ((0, 3), True)])
def test_a_trial_finds_such_a_tensor_too(job, second, refused):
    Trainer(job, run="live").publish(1)
    stages = [Engine(job, rank=rank, world_size=2) for rank in range(2)]
    Trainer(job, run="push", trial=True, replace=True).publish(1)
    for stage, (a, b) in zip(stages, [(2, 4), second], strict=True):
        stage.judge(unplaced=[{"spans": [{"start": a, "stop": b, "first": f"t{a}"}]}])
    assert job.fleet().latest.run == ("live" if refused else "push")
    assert ("has a place for t2" in job.fleet().warning.message) is refused
