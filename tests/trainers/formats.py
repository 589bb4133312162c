"""A config for each format, and what ranks publish in it, read back from their snapshots."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from kuberefit.tiles.catalog import Catalog
from kuberefit.tiles.layout import Edges, assemble
from kuberefit.tiles.tensors import as_tensor, blocks_in
from kuberefit.trainer.formats.quantizer import Quantizer
from kuberefit.trainer.snapshots import Keep, Slot, SnapshotWriter
from kuberefit.trainer.sources.source import Source
from tests.real_engines import setups


def compressed(packing, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"format": packing, "ignore": ["lm_head"], "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **settings}


def int4(group, **weights):
    return compressed("pack-quantized", num_bits=4, type="int", group_size=group, **weights)


FORMATS = {
    "fp8": setups.BLOCK_FP8,
    "gpt-oss": setups.MXFP4,
    "int4": int4(32),
    "mxfp8": {"quant_method": "mxfp8"},
    "nvfp4": setups.NVFP4 | {"quant_algo": "W4A16_NVFP4"},
    "modelopt mxfp8": {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    "compressed fp8": compressed(
        "float-quantized", num_bits=8, type="float", block_structure=[128, 128]
    ),
    "compressed mxfp4": compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32),
    "compressed mxfp8": compressed("mxfp8-quantized", num_bits=8, type="float", group_size=32),
    "compressed nvfp4": compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16),
}
RULES = ["fp8", "gpt-oss", "int4", "mxfp8", "nvfp4"]
LINEAR, EXPERTS = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.experts.down_proj"


def values(*shape, seed=0):
    """Weights whose sizes differ so much that a scale found from part of a block would show."""
    random = torch.Generator().manual_seed(seed)
    sizes = (torch.randn(shape, generator=random) * 1.5).exp2()
    return (torch.randn(shape, generator=random) * sizes / 64).bfloat16()


def weights_for(name, seed=0):
    shaped = (EXPERTS, (2, 96, 10)) if name == "gpt-oss" else (LINEAR, (150, 160))
    return {shaped[0]: values(*shaped[1], seed=seed), "model.norm.weight": values(5, seed=seed)}


def saved(folder, tensors, quantization):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder


def engine_for(tensors):
    engine = nn.Module()
    for name, tensor in tensors.items():
        *path, key = name.split(".")
        module = engine
        for step in path:
            module = module._modules.setdefault(step, nn.Module())
        module.register_parameter(key, nn.Parameter(torch.zeros_like(tensor), False))
    return engine


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    def specs(tensors):
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}

    assert specs(actual) == specs(expected)
    assert [name for name in expected if not raw(actual[name]).equal(raw(expected[name]))] == []


class Rank:
    """A rank's publish with no agent."""

    def __init__(self, weights, quantize, place, require_finite=True, **options):
        self.source = Source(weights, **options)
        self.quantizer = Quantizer(quantize, require_finite=require_finite)
        self.quantizer.join(*place)
        self.writer = SnapshotWriter(place[1], Keep.HOST, None, require_finite)

    def publish(self, version, seconds=60, edges=None):
        shards = self.quantizer.read(self.source.read, version, seconds)
        plan = self.writer.arrange(shards, Edges(edges))
        contents, _ = self.writer.write(Slot(0), version, shards, plan, 0)
        tiles = blocks_in(as_tensor(contents.arena), shards.catalog, *plan.tiling.blocks)
        return SimpleNamespace(layout=plan.layout, tiles=[(*at, t.clone()) for *at, t in tiles])


def in_threads(held, quantize, **options):
    """Return a Rank for each of these weights. They share a store, as a process group's do."""
    store = dist.HashStore()
    with mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: store):
        return [Rank(w, quantize, ("a", n, len(held)), **options) for n, w in enumerate(held)]


def together(ranks, version, **options):
    """Publish on these ranks at once, and return each one's result or error."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        calls = [pool.submit(rank.publish, version, **options) for rank in ranks]
    return [call.exception() or call.result() for call in calls]


def joined(results):
    """Return the full tensors. It fails on an error, on a gap, and on copies that differ."""
    for result in results:
        if isinstance(result, Exception):
            raise result
    assemble([result.layout for result in results])
    catalog = Catalog.merge(result.layout.catalog for result in results)
    full = {
        n: torch.empty(s.shape, dtype=getattr(torch, s.dtype)) for n, s in catalog.tensors.items()
    }
    tiles = [tile for result in results for tile in result.tiles]
    places = [(full[name][tuple(map(slice, box.offset, box.end))], t) for name, box, t in tiles]
    for place, tile in places:
        place.copy_(tile)
    assert all(raw(place).equal(raw(tile)) for place, tile in places)
    return full | {alias: full[name] for alias, name in catalog.aliases.items()}
