"""No version is made of two steps, two launches, or two ranks' copies of a buffer."""

import pytest
import torch
from torch import nn

from kuberefit import NotFinite, Publisher, RefitError, RefitTimeout, Shard
from tests.refit.rig import WAIT, eventually, row_shards, weights


def normed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8))
    model.register_buffer("load", torch.zeros(4))
    return model


@pytest.mark.parametrize("fault", [NotFinite, OSError])
def test_a_version_that_fails_on_one_rank_is_not_completed_by_its_second_try(job, fault):
    full, (model, receiver) = weights(1), job.engine()

    def first_half():
        if fault is OSError and full["norm"].isnan().any():
            raise OSError("The offloaded weights cannot be read.")
        return row_shards(full, 0, 2)

    first = job.publisher(first_half, rank=0, world_size=2)
    second = job.publisher(lambda: row_shards(full, 1, 2), rank=1, world_size=2)
    full["norm"][0] = torch.nan
    second.publish(1)
    with pytest.raises(fault):
        first.publish(1)
    with pytest.raises(RefitError, match=r"NaN|cannot be read"):
        second.wait(1, WAIT)
    full |= weights(2)
    with pytest.raises(RefitError, match="Publish the next number on every rank"):
        first.publish(1)
    for rank in (first, second):
        rank.publish(2)
    assert receiver.update(2, WAIT).revision == 1 and model.holds(full)


def test_ranks_that_cannot_agree_on_a_launch_must_name_their_run(job):
    with pytest.raises(ValueError, match=r"run= that is alike on all ranks and new at each launch"):
        Publisher(weights(1), rendezvous=job.address, rank=1, world_size=2)


def test_a_rank_that_has_gone_completes_no_later_launch_of_the_same_name(job):
    options = {"world_size": 2, "run": "grpo", "rendezvous": job.pod("t").address}
    with job.publisher(row_shards(weights(1), 0, 2), rank=0, **options) as dead:
        dead.publish(1)
    eventually(lambda: not any(rank.attached for rank in job.client.status().trainers))
    job.publisher(row_shards(weights(2), 1, 2), rank=1, **options).publish(1)
    with pytest.raises(RefitTimeout, match="rank 0 of 2 to register"):
        job.client.wait(1, 0.3, state="committed")
    job.publisher(row_shards(weights(2), 0, 2), rank=0, **options).publish(1)
    model, receiver = job.engine()
    receiver.update(1, WAIT)
    assert model.holds(weights(2))


def renamed(tensors):
    return {name.replace("load", "usage"): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("given", "convert"),
    [
        (lambda model: model, None),
        (lambda model: model, renamed),
        (lambda model: model.state_dict, None),
        (lambda model: lambda: model.state_dict() | {"load": torch.ones(4)}, None),
    ],
    ids=["the module", "converted", "its method", "a mapping"],
)
def test_buffers_that_differ_all_come_from_the_lowest_rank(job, given, convert):
    models, engine = [normed() for _ in range(3)], normed()
    for rank, model in enumerate(models):
        model(torch.randn(4, 8))
        model.load += 1 + rank
        job.publisher(given(model), convert=convert, rank=rank, world_size=3).publish(1)
    if convert:
        engine.register_buffer("usage", engine._buffers.pop("load"))
    job.receiver(engine).update(1, WAIT)
    expected = (convert or dict)(models[0].state_dict())
    torch.testing.assert_close(dict(engine.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_a_part_of_a_buffer_gives_way_to_a_lower_ranks_whole(job, mode):
    held = [torch.ones(8), Shard(torch.zeros(4), (4,), (8,))]
    for rank, mean in enumerate(held):
        job.publisher({"running_mean": mean}, rank=rank, world_size=2).publish(1)
    engine = nn.ParameterDict({"running_mean": torch.zeros(8)})
    report = job.receiver(engine, mode=mode).update(1, WAIT)
    assert torch.equal(engine["running_mean"], held[0]) and report.wire_bytes == held[0].nbytes
