"""Two runs of a trainer are never taken for each other, and lost versions are reported."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kuberefit import RefitError, RefitTimeout, VersionGone
from tests.refit.rig import WAIT, eventually, is_waiting, weights


def test_a_receiver_tells_a_restarted_trainers_version_from_the_dead_ones(job):
    old, (model, receiver) = job.trainer(run="old"), job.engine()
    assert (receiver.version, receiver.run, receiver.revision) == (None, None, None)
    old.publish(5)
    receiver.update(5, WAIT)
    assert (receiver.version, receiver.run, receiver.revision) == (5, "old", 1)
    old.close()
    job.trainer(seed=1, run="new").publish(5)
    receiver.update(5, WAIT, run="new")
    assert (receiver.version, receiver.run, receiver.revision) == (5, "new", 2)
    assert model.holds(weights(5, run=1))


@pytest.mark.parametrize("version", [3, 5])
def test_a_dead_run_answers_no_call_that_names_the_next(job, version):
    old, (model, receiver) = job.trainer(run="old", rendezvous=job.pod("t").address), job.engine()
    old.publish(5)
    receiver.update(5, WAIT)
    old.close()
    for call in (job.client.wait, receiver.update):
        with pytest.raises(RefitTimeout, match="ranks of the run new to register"):
            call(version, 0.3, run="new")
    with ThreadPoolExecutor() as pool:
        update = pool.submit(receiver.update, version, WAIT, run="new")
        wait = pool.submit(job.client.wait, version, WAIT, run="new")
        eventually(lambda: is_waiting(receiver))
        job.trainer(seed=1, run="new").publish(version)
        assert update.result().run == wait.result().run == "new"
    assert model.holds(weights(version, run=1))


def test_a_run_with_no_name_is_named_by_its_id(job):
    trainer, (_, receiver) = job.trainer(), job.engine()
    trainer.publish(1)
    run = receiver.update(1, WAIT).run
    trainer.publish(2)
    assert receiver.update(2, WAIT, run=run).run == trainer.wait(2, run=run).run == receiver.run


def test_a_replaced_run_can_neither_publish_nor_be_waited_for(job):
    policy, (_, receiver) = job.trainer(run="policy"), job.engine()
    policy.publish(1)
    receiver.update(1, WAIT)
    teacher = job.trainer(seed=1, run="teacher", replace=True)
    policy.publish(2)
    job.client.wait(2, WAIT, state="committed", run="policy")
    teacher.publish(1)
    eventually(lambda: policy.view.dismissal.reason)
    with pytest.raises(RefitError, match="A newer run, teacher, has replaced this one"):
        policy.publish(3)
    with pytest.raises(RefitError, match="newer run"):
        job.client.wait(3, WAIT, run="policy")
    with pytest.raises(VersionGone):
        receiver.update(3, WAIT, run="policy")


@pytest.mark.parametrize("sidecar", [True, False])
@pytest.mark.parametrize("size", [1, 2], ids=["complete", "forming"])
def test_a_launch_that_ends_before_it_has_published_blocks_nothing(job, size, sidecar):
    live, (model, receiver) = job.trainer(run="live"), job.engine()
    live.publish(1)
    where = job.pod("t").address if sidecar else job.address
    options = {"world_size": size, "run": "aborted", "replace": True, "rendezvous": where}
    job.publisher(weights(9), rank=0, **options).close()
    live.publish(2)
    assert receiver.update(2, WAIT).run == job.client.wait(2, WAIT).run == "live"
    assert model.holds(weights(2)) and job.client.status().run == "live"


@pytest.mark.parametrize("ahead", [(1, 2, 3), (2,)], ids=["overwritten", "skipped"])
def test_a_version_that_no_two_ranks_hold_at_once_is_reported_until_one_commits(job, caplog, ahead):
    first, second = job.trainer(2).ranks
    for version in ahead:
        first.publish(version)
    eventually(lambda: job.client.status().trainers[0].version == ahead[-1])
    second.publish(1)
    status = eventually(lambda: (status := job.client.status()).warning and status)
    assert status.warning.startswith("VersionsLost: Version 1 is lost")
    assert "retain" in status.waiting_for
    eventually(lambda: "Version 1 is lost" in caplog.text)
    second.publish(ahead[-1])
    job.client.wait(ahead[-1], WAIT, state="committed")
    assert job.client.status().warning is None


def test_only_a_name_keeps_a_living_rank_of_the_last_attempt_out_of_the_next(job):
    job.publisher(weights(1), rank=0, world_size=2, run="first").publish(1)
    job.publisher(weights(1), rank=1, world_size=2, run="second").publish(1)
    with pytest.raises(RefitTimeout, match="rank 0 of 2 to register"):
        job.client.wait(1, 0.3, state="committed")
    for rank in range(2):
        job.publisher(weights(1), rank=rank, world_size=2).publish(1)
    assert job.client.wait(1, WAIT, state="committed").revision == 1
