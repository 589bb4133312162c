"""A tile is held when its digest is the commit's, whatever a holder says or a version is called."""

import pytest

from kuberefit import RefitError
from kuberefit.net.mover import Mover
from tests.refit import hooks
from tests.refit.rig import WAIT, Steps, eventually, weights


def mislabel(pod, monkeypatch):
    server = pod.agent.mover.tiles
    monkeypatch.setattr(server, "offer", lambda query: hooks.mislabelled_offer(server, query))


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("trainer_stays", [True, False])
def test_a_relay_that_mislabels_its_tiles_gets_none_of_them_installed(
    job, monkeypatch, mode, trainer_stays
):
    trainer, relay = job.trainer(), job.pod("relay")
    _, first = job.engine(rendezvous=relay.address)
    trainer.publish(1)
    first.update(1, WAIT)
    trainer.wait(1)
    tiles = hooks.staged(relay.agent)
    relay.staging_arena.array()[:] ^= 1
    tiles.verify()  # It now has other bytes, with their true digests, under the same version.
    mislabel(relay, monkeypatch)
    if not trainer_stays:
        trainer.close()
    pod = job.pod("reader")
    model, second = job.engine(rendezvous=pod.address, mode=mode)
    if trainer_stays:
        second.update(1, WAIT)
        assert model.holds(weights(1))
    else:
        with pytest.raises(RefitError, match="does not match its digest"):
            second.update(1, 3)
        assert second.version is None
    assert mode == "direct" or eventually(lambda: pod.failures("CorruptTransfer"))


def test_a_new_run_with_the_same_weights_and_another_cut_moves_no_byte(job):
    first, (model, receiver) = job.trainer(2), job.engine()
    first.publish(7)
    receiver.update(7, WAIT)
    first.close()
    job.trainer(3).publish(1, weights(7))
    assert receiver.update(1, WAIT).wire_bytes == 0 and model.holds(weights(7))


def test_a_follower_gets_the_digests_from_its_parent_and_not_from_the_trainers(job, monkeypatch):
    steps, pods = Steps(job.trainer()), [job.pod(name) for name in "ab"]
    receivers = [job.engine(rendezvous=pod.address)[1] for pod in pods]
    asked, documents = [], Mover.documents

    def noted(mover, questions, *rest):
        asked.extend(holding.HasField("trainer_rank") for holding, _ in questions)
        return documents(mover, questions, *rest)

    monkeypatch.setattr(Mover, "documents", noted)
    for _ in range(2):
        asked.clear()
        version = steps.take(1)
        for receiver in receivers:
            receiver.update(version, WAIT)
    assert asked.count(True) == 1 and False in asked
