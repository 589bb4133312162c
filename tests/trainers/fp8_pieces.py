"""Has a SnapshotWriter publish one shard as block FP8, and holds its snapshots to torch."""

import torch

from kuberefit import kernels
from kuberefit.kernels.device import passes_on
from kuberefit.tiles.boxes import Box
from kuberefit.tiles.catalog import Catalog, TensorSpec
from kuberefit.tiles.layout import Edges
from kuberefit.trainer.block_fp8 import codes_of, scales_of
from kuberefit.trainer.snapshots import Keep, Slot, SnapshotWriter
from kuberefit.trainer.sources.source import LocalShards, Piece

# How a trainer may hold a shard whose values are given on the CPU.
FORMS = {
    "bfloat16": lambda values, device: values.bfloat16().to(device),
    "float32": lambda values, device: values.to(device, copy=True),
    "float16": lambda values, device: values.half().to(device),
    "strided": lambda values, device: values.bfloat16().repeat(1, 1, 2).to(device).chunk(2, -1)[1],
    "transposed": lambda values, device: values.mT.contiguous().bfloat16().to(device).mT,
}
OFFSET, SHAPE = (1, 100, 70), (2, 60, 200)
# The first has tiles of one matrix. The second also has tiles that reach across both.
CUTS = [{("w", 0): [2], ("w", 1): [110, 129], ("w", 2): [200]}, {("w", 2): [77]}]


def check_versions(form: str, cuts: dict, keep: Keep, device: torch.device) -> list[int]:
    """Publish three versions, and return the bytes of their patches."""
    random = torch.Generator().manual_seed(0)
    tensor = FORMS[form](torch.randn(SHAPE, generator=random), device)
    scales = torch.zeros(2, 2, 3).to(device)
    specs = {
        "s": TensorSpec("bfloat16", (2, 2, 3)),
        "w": TensorSpec("float8_e4m3fn", (3, 200, 300)),
    }
    pieces = [
        Piece("s", Box.whole((2, 2, 3)), scales),
        Piece("w", Box(OFFSET, SHAPE), tensor, scales),
    ]
    shards = LocalShards(Catalog(specs), object(), lambda: pieces)
    writer, slots, patch_bytes = SnapshotWriter(0, keep, None, True), [Slot(0), Slot(1)], []
    for version in range(3):
        tensor[:, version::30, ::9] *= -3
        scales.zero_()
        scales[0, 0, 0] = 0.5  # As if another rank's part of this block were larger.
        plan = writer.arrange(shards, Edges(cuts))
        contents, rest = writer.write(slots[version % 2], version, shards, plan, 0.4)
        if rest:
            rest()

        expected = scales_of(tensor.cpu(), OFFSET)
        expected[0, 0, 0] = 0.5
        codes = codes_of(tensor.cpu(), OFFSET, expected)
        plain = [pieces[0]._replace(tensor=expected), Piece("w", Box(OFFSET, SHAPE), codes)]
        cold = LocalShards(shards.catalog, object(), plain.copy)
        digests = (
            SnapshotWriter(0, Keep.HOST, None, True).arrange(cold, Edges(cuts)).digests_of(cold)
        )
        for held in filter(None, [contents.own, contents.tiles.arena and contents.tiles]):
            assert held.digests.tolist() == digests.tolist()
            offsets, *sizes = held.tiling.places
            passes = (held is contents.own and passes_on(device)) or kernels
            found = passes.digest(kernels.Tiles.dense(held.arena.addresses(offsets), *sizes))
            assert found.tolist() == digests.tolist()
        steps = plan.log.between(version - 1, version) if version else None
        patch_bytes.append(int(steps[0].sizes[plan.layout.parents == 1].sum()) if steps else 0)
    return patch_bytes
