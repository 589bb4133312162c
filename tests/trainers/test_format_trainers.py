"""Each format from the shards of real trainers, on four processes, against the whole model."""

import contextlib
import secrets
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from kuberefit import NotFinite, Publisher, Receiver, RefitError, Shard, UnsupportedReshard
from kuberefit.trainer.formats import quantized
from tests.trainers import adapters, layouts, megatron, zero3
from tests.trainers.formats import (
    FORMATS,
    LINEAR,
    Rank,
    assert_same_bits,
    engine_for,
    joined,
    raw,
    values,
)
from tests.trainers.models import EXTRA, SIZES, checkpoint, tiny
from tests.trainers.whole import rows

LINEAR_FORMATS = ["fp8", "mxfp8", "compressed mxfp4", "compressed nvfp4", "int4"]
# A half or a quarter of these inputs cuts groups, and ZeRO's quarter of a k_proj cuts a row.
WIDE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 16, "head_dim": 6}
ONE_KV_HEAD = {"num_key_value_heads": 1}

_state = {}


@contextlib.contextmanager
def widened(**changes):
    with (
        mock.patch.dict(SIZES, WIDE | changes),
        mock.patch.dict(EXTRA["qwen3_moe"], moe_intermediate_size=96),
    ):
        yield


def publish_each(names, sizes, convert, build, *arguments):
    """On each process: publish a trainer's shards twice in each format, and return the second."""
    with widened(**sizes):
        model = build(*arguments)
    launch, results = [secrets.token_hex(4)], []
    dist.broadcast_object_list(launch)
    for name in names:
        place = launch[0] + name, dist.get_rank(), dist.get_world_size()
        rank = Rank(model, FORMATS[name], place, dtype=torch.bfloat16, convert=convert)
        rank.publish(1)
        result = rank.publish(2)
        # Plain pickle cannot load 8-bit floats.
        tiles = [(key, box, raw(tile).numpy(), tile.dtype) for key, box, tile in result.tiles]
        results.append((result.layout, tiles))
    return results


def published(ranks, *trainer, names=LINEAR_FORMATS, sizes=None, convert=None):
    """Return the full tensors of each format."""

    def result(layout, tiles):
        tiles = [(n, box, torch.tensor(t).view(to).view(box.shape)) for n, box, t, to in tiles]
        return SimpleNamespace(layout=layout, tiles=tiles)

    by_rank = ranks.call(publish_each, names, sizes or {}, convert, *trainer)
    return {
        name: joined([result(*each) for each in results])
        for name, *results in zip(names, *by_rank, strict=True)
    }


def assert_made_of(whole, made):
    for name, tensors in made.items():
        assert len(tensors) > len(whole)
        assert_same_bits(tensors, quantized(whole, FORMATS[name], torch.bfloat16))


def fsdp2(kind="qwen2"):
    return fully_shard(tiny(kind), mesh=layouts.mesh(dp=4))


def fsdp1():
    return FullyShardedDataParallel(tiny("qwen2"), device_id=torch.device("cpu"))


def tensor_parallel(over=None):
    model = tiny("qwen2")
    plan = {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= dict.fromkeys(["mlp.down_proj", "self_attn.o_proj"], RowwiseParallel())
    for layer in model.model.layers:
        parallelize_module(layer, over or layouts.mesh(tp=4), plan)
    return model


def fsdp2_and_tensor_parallel():
    grid = layouts.mesh(dp=2, tp=2)
    return fully_shard(tensor_parallel(grid["tp"]), mesh=grid["dp"])


@pytest.mark.parametrize("build", [fsdp2, fsdp1, tensor_parallel, fsdp2_and_tensor_parallel])
def test_torchs_shards(ranks, build):
    with widened():
        assert_made_of(tiny("qwen2").state_dict(), published(ranks, build))


@pytest.mark.parametrize("method", [None, "lora"])
def test_zero3s_partitions(ranks, method):
    made = published(ranks, zero3.build, method, sizes=ONE_KV_HEAD)
    ranks.call(zero3.close)
    with widened(**ONE_KV_HEAD):
        plain = tiny("qwen2", tie_word_embeddings=True).state_dict()
        assert_made_of(adapters.merged(adapters.trained(method)) if method else plain, made)


@pytest.mark.parametrize(("kind", "pp", "ep"), [("qwen2", 2, 1), ("qwen3_moe", 1, 2)])
def test_megatrons_shards(ranks, tmp_path, kind, pp, ep):
    with widened():
        whole = checkpoint(tiny(kind, num_hidden_layers=4, vocab_size=40), tmp_path)
    assert_made_of(whole, published(ranks, megatron.build, whole, 2, pp, ep, None))


@pytest.mark.parametrize("build", [adapters.under_fsdp2, adapters.under_fsdp1])
def test_a_lora_is_merged_first(ranks, build):
    with widened():
        assert_made_of(adapters.merged(adapters.trained("lora")), published(ranks, build, "lora"))


def test_fused_experts_are_quantised_under_the_checkpoints_names(ranks, tmp_path):
    with widened():
        assert_made_of(checkpoint(tiny("qwen3_moe"), tmp_path), published(ranks, layouts.ep_tp))


def test_gpt_osss_experts_stay_stacked(ranks):
    sizes = {"num_local_experts": 6}
    with widened(**sizes):
        made = published(ranks, fsdp2, "gpt_oss", names=["gpt-oss"], sizes=sizes)
        assert_made_of(tiny("gpt_oss").state_dict(), made)


def rearranged(weights):
    gate, up, down = (weights[LINEAR.replace("up", name)] for name in ("gate", "up", "down"))
    return {"fused.weight": torch.cat([gate, up]), "turned.weight": down.T * 2}


def test_blocks_are_those_of_what_convert_makes(ranks):
    made = published(ranks, fsdp2_and_tensor_parallel, convert=rearranged)
    with widened():
        assert_made_of(rearranged(tiny("qwen2").state_dict()), made)


def connect(address, weight, name):
    _state["weights"] = {LINEAR: rows(weight, dist.get_rank(), dist.get_world_size(), 1)}
    _state["publisher"] = Publisher(_state["weights"], quantize=FORMATS[name], rendezvous=address)


def publish_and_wait(version, extra):
    """Return the error that this rank gets, if any. The last rank also has the `extra` weights."""
    last = dist.get_rank() == dist.get_world_size() - 1
    try:
        with mock.patch.dict(_state["weights"], extra if last else {}):
            _state["publisher"].publish(version)
        _state["publisher"].wait(version, 60, min_replicas=0)
    except RefitError as error:
        return error
    return None


def close():
    _state.pop("publisher").close()


@pytest.mark.parametrize("name", ["mxfp8", "compressed nvfp4"])
def test_one_ranks_refusal_is_every_ranks_and_the_next_version_arrives(ranks, address, name):
    weight = values(8, 96)
    expected = quantized({LINEAR: weight}, FORMATS[name])
    diverged = Shard(weight[:, 72:] * torch.nan, (0, 72), weight.shape)
    ranks.call(connect, address, weight, name)
    try:
        assert ranks.call(publish_and_wait, 1, {}) == [None] * 4
        errors = ranks.call(publish_and_wait, 2, {"odd.weight": values(8, 40)})
        assert all("odd.weight has 40 inputs" in str(error) for error in errors)
        assert all(isinstance(error, UnsupportedReshard) for error in errors)
        errors = ranks.call(publish_and_wait, 3, {LINEAR: diverged})
        assert all(isinstance(error, NotFinite) and LINEAR in str(error) for error in errors)
        assert ranks.call(publish_and_wait, 4, {}) == [None] * 4
        with Receiver(engine := engine_for(expected), rendezvous=address) as receiver:
            assert receiver.update(4, 60).revision == 2
        assert_same_bits(engine.state_dict(), expected)
    finally:
        ranks.call(close)
