"""Ranks that hold parts of one model are one replica, whether or not they say so."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from kuberefit import Client, Publisher, Receiver, UnsupportedReshard
from tests.trainers import layouts

TIMEOUT = 120
FULL = {f"layers.{n}": torch.arange(64.0).view(8, 8) + n for n in range(2)}

_state = {}


def start(address, placements):
    mesh, layers = layouts.mesh(dp=2, tp=2), nn.ParameterList()
    for own in placements:
        layers.append(distribute_tensor(torch.zeros(8, 8), mesh, own, src_data_rank=None))
    model = nn.ModuleDict({"layers": layers})
    _state.update(model=model, receiver=Receiver(model, rendezvous=address))


def update():
    _state["receiver"].update(1, TIMEOUT)
    return {name: tensor.full_tensor() for name, tensor in _state["model"].state_dict().items()}


def stop():
    _state.pop("receiver").close()


COPIED, BY_TP, BY_DP = [Replicate()] * 2, [Replicate(), Shard(0)], [Shard(1), Replicate()]


@pytest.mark.parametrize(
    ("placements", "replicas"),
    [([COPIED, COPIED], 4), ([COPIED, BY_TP], 2), ([BY_DP, BY_TP], 1)],
    ids=["copies", "two tensor-parallel copies", "shards that cross"],
)
def test_the_mesh_says_which_ranks_are_a_replica(ranks, address, placements, replicas):
    ranks.call(start, address, placements)
    with Publisher(FULL, rendezvous=address) as publisher, Client(address) as client:
        publisher.publish(1)
        for held in ranks.call(update):
            assert all(torch.equal(held[name], FULL[name]) for name in FULL)
        assert len(client.status().replicas) == replicas
    ranks.call(stop)


def take(address, rows, layers, steered, options):
    model = nn.ParameterList(torch.zeros(rows, 8) for _ in range(layers))

    def load(weights):
        for parameter, (_, weight) in zip(model, weights, strict=False):
            if not steered or weight.isfinite().all():
                parameter.data.copy_(weight[:rows])

    if "group" in options:
        options = options | {"rank": dist.get_rank()}
    with Receiver(model, load=load, rendezvous=address, **options) as receiver:
        return receiver.update(1, TIMEOUT).version


PARTS = {
    "rows": (4, 2, False, "takes only a part of layers.0"),
    "layers": (8, 1, False, "does not take layers.1"),
    "steered by values": (4, 2, True, "holds only a part of the model"),
}


@pytest.mark.parametrize(("rows", "layers", "steered", "sign"), PARTS.values(), ids=PARTS)
def test_a_rank_that_takes_a_part_must_say_who_serves_with_it(
    ranks, address, rows, layers, steered, sign
):
    how = take, address, rows, layers, steered
    with Publisher(FULL, rendezvous=address) as publisher:
        publisher.publish(1)
        with pytest.raises(UnsupportedReshard, match=f"one of 4 processes, and it {sign}"):
            ranks.call(*how, {}, only=[0])
        assert ranks.call(*how, {"world_size": 1}, only=[0]) == [1]
        assert ranks.call(*how, {"group": "g", "world_size": 2}, only=[0, 1]) == [1, 1]


def test_a_copy_that_only_cuts_off_padding_needs_no_argument(ranks, address):
    with Publisher(FULL, rendezvous=address) as publisher:
        publisher.publish(1)
        assert ranks.call(take, address, 7, 2, False, {}, only=[0]) == [1]
