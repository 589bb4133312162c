"""`Publisher(quantize=)`: each rank turns its own shards into a quantised checkpoint's tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kuberefit.trainer.formats.blocks import encode
from kuberefit.trainer.formats.checkpoint import quantization_of as quantization_of
from kuberefit.trainer.formats.quantizer import NamedFormat, Quantizer
from kuberefit.trainer.sources.source import Source, WireDtype


def quantized(
    tensors: Mapping[str, Tensor], quantize: NamedFormat, dtype: WireDtype = None
) -> dict[str, Tensor]:
    """Return, in host memory, what a Publisher of these whole tensors would send."""
    shards = Quantizer(quantize, fuse=False).read(Source(tensors, dtype=dtype).read, 0, 0)
    made = {
        name: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="cpu")
        for name, spec in shards.catalog.tensors.items()
    }
    encode((made[p.name], p.tensor, p.encoding, p.box) for p in shards.pieces if p.encoding)
    for piece in shards.pieces:
        if not piece.encoding:
            made[piece.name].copy_(piece.tensor)
    return made | {alias: made[name] for alias, name in shards.catalog.aliases.items()}
