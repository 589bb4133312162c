"""Trainer ranks that hold the same elements."""

import pytest
import torch

from kuberefit import IncompleteRefit, Shard
from kuberefit.agent import copies
from tests.refit.rig import WAIT, eventually

SIDE = 8
# The columns that each of three ranks holds.
SPLITS = {
    "equal boxes": [(0, 8), (0, 8), (0, 8)],
    "a part beside the whole": [(0, 8), (0, 8), (4, 8)],
    "parts that overlap": [(0, 4), (3, 6), (5, 8)],
}


class Ranks:
    """Each has its own full tensors, and publishes some of their columns."""

    def __init__(self, job, split, **options):
        self.models = [torch.nn.Linear(SIDE, SIDE).requires_grad_(False) for _ in split]
        self.publishers = [
            job.publisher(
                {
                    "weight": Shard(model.weight[:, low:high], (0, low), (SIDE, SIDE)),
                    "bias": model.bias,
                },
                rank=rank,
                world_size=len(split),
                **options,
            )
            for rank, (model, (low, high)) in enumerate(zip(self.models, split, strict=True))
        ]

    def step(self):
        new = torch.nn.Linear(SIDE, SIDE).state_dict()
        for model in self.models:
            model.load_state_dict(new)

    def publish(self, version):
        for publisher in self.publishers:
            publisher.publish(version)


def same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize("mode", ["staged", "direct"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_version_whose_copies_differ_is_refused_and_the_next_is_tried_afresh(
    job, monkeypatch, caplog, split, mode
):
    monkeypatch.setattr(copies, "BATCH_BYTES", 64)
    ranks, engine = Ranks(job, SPLITS[split]), torch.nn.Linear(SIDE, SIDE)
    receiver = job.receiver(engine, mode=mode)
    ranks.step()
    ranks.publish(1)
    receiver.update(1, WAIT)
    assert same(engine, ranks.models[0])

    ranks.models[2].weight[7, 5] += 1
    ranks.publish(2)
    for call in (receiver.update, ranks.publishers[1].wait):
        with pytest.raises(IncompleteRefit, match=r"In version 2, .* same elements of weight\."):
            call(2, WAIT)
    assert job.client.status().version == receiver.version == 1 and same(engine, ranks.models[0])
    eventually(lambda: "same elements of weight" in caplog.text)

    ranks.step()
    ranks.publish(3)
    receiver.update(3, WAIT)
    assert same(engine, ranks.models[0])


def test_a_tensor_that_differs_between_ranks_is_taken_once_only_one_publishes_it(job):
    ranks, engine = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)], torch.nn.Linear(4, 4)
    ranks[1].weight = ranks[0].weight
    weights = [dict(model.state_dict()) for model in ranks]
    publishers = [job.publisher(own, rank=n, world_size=2) for n, own in enumerate(weights)]
    receiver = job.receiver(engine)
    for publisher in publishers:
        publisher.publish(1)
    with pytest.raises(IncompleteRefit, match=r"elements of bias.*from one rank only"):
        receiver.update(1, WAIT)
    del weights[1]["bias"]
    for publisher in publishers:
        publisher.publish(2)
    receiver.update(2, WAIT)
    assert same(engine, ranks[0])


def test_overlaps_are_read_only_when_they_have_changed_and_equal_boxes_never(job, monkeypatch):
    read, fill = [], copies.fill
    monkeypatch.setattr(copies, "fill", lambda *given: read.append(given[2]) or fill(*given))
    ranks = Ranks(job, SPLITS["a part beside the whole"])
    ranks.step()
    for version in (1, 2, 3):
        for model in ranks.models:
            model.bias += 1
        ranks.publish(version)
        job.client.wait(version, WAIT, state="committed")
    (tiles,) = read
    assert {name for name, _ in tiles.tiling.boxes.boxes(tiles.tiling.catalog)} == {"weight"}
