"""Engines that hold their parameters as a trainer would."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from kuberefit import Publisher, Receiver, UnsupportedReshard
from tests.trainers import layouts
from tests.trainers.models import tiny
from tests.trainers.whole import assert_same

TOKENS = torch.tensor([[3, 9, 4, 17]])
TIMEOUT = 120

_state = {}


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def start(address, reshard, warm):
    model, options = (
        tiny("llama", 1),
        {"mesh": layouts.mesh(dp=4), "reshard_after_forward": reshard},
    )
    for module in (*model.model.layers, model):
        fully_shard(module, **options)
    if warm:
        logits(model)
    receiver = Receiver(model, rendezvous=address, group="g", rank=dist.get_rank(), world_size=4)
    _state.update(model=model, receiver=receiver)


def update_and_serve(version):
    report = _state["receiver"].update(version, TIMEOUT)
    return logits(_state["model"]), _state["receiver"].version, report.needed_bytes


def stop():
    _state.pop("receiver").close()
    return {name: tensor.full_tensor() for name, tensor in _state.pop("model").state_dict().items()}


@pytest.mark.parametrize(("reshard", "warm"), [(None, False), (None, True), (False, True)])
def test_an_engine_under_fsdp2_serves_each_version_from_its_shards(ranks, address, reshard, warm):
    trainer = tiny("llama")
    ranks.call(start, address, reshard, warm)
    with Publisher(trainer, rendezvous=address) as publisher:
        for version in (1, 2, 3):
            for tensor in trainer.state_dict().values():
                tensor.normal_()
            publisher.publish(version)
            answers, versions, needed = zip(*ranks.call(update_and_serve, version), strict=True)
            torch.testing.assert_close(list(answers), [logits(trainer)] * 4)
            assert set(versions) == {version}
    assert sum(needed) == sum(parameter.nbytes for parameter in trainer.parameters())
    assert_same(ranks.call(stop)[0], trainer.state_dict())


def test_an_offloaded_layer_is_refused_by_name_before_any_write(address, tmp_path):
    tiny("llama", 1).save_pretrained(tmp_path)
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    engine = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )
    before = logits(engine)
    with (
        Publisher(tiny("llama"), rendezvous=address) as publisher,
        Receiver(engine, rendezvous=address) as receiver,
    ):
        publisher.publish(1)
        with pytest.raises(UnsupportedReshard, match=r"model\.layers\.1\..*meta device"):
            receiver.update(1, TIMEOUT)
    assert torch.equal(logits(engine), before)
