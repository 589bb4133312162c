"""Runs in an engine's rank: compares the rules for FP8 with that engine's own quantisers."""

import torch

from kuberefit.trainer.formats import quantized
from tests.real_engines.setups import BLOCK_FP8

SIDE = 128


def _weight():
    """Its blocks have every mantissa of bfloat16 as their maximum, and sizes from 0 to 2**24."""
    random = torch.Generator().manual_seed(0)
    blocks = torch.rand(16, SIDE, 16, SIDE, generator=random) * 2 - 1
    blocks[:, 5, :, 7] = 1
    mantissas = 1 + torch.arange(256).view(16, 1, 16, 1) % 128 / 128
    powers = torch.randint(-12, 24, mantissas.shape, generator=random)
    powers[-1, 0, :, 0] = torch.tensor([-200, *range(-24, -9)])
    return (blocks * mantissas * powers.exp2()).view(16 * SIDE, -1).bfloat16()


def _ours(weight, config):
    return tuple(quantized({"proj.weight": weight}, config).values())


def _differing(ours, theirs):
    """Tell for each block whether its scale or any of its codes differs."""
    (codes, scales), (rows, columns) = ours, ours[1].shape
    changed = codes.view(torch.uint8) != theirs[0].view(torch.uint8)
    return changed.view(rows, len(codes) // rows, columns, -1).any((1, 3)) | (scales != theirs[1])


def blocks_that_are_requantised(engine):
    codes, scales = ours = _ours(_weight(), BLOCK_FP8)
    if engine == "vllm":
        from vllm.model_executor.layers.quantization.utils import fp8_utils

        theirs = codes.clone(), scales.clone()
        fp8_utils.requant_weight_ue8m0_inplace(*theirs)
    else:
        from sglang.srt.layers.quantization import fp8_utils

        # These are the steps of requant_weight_ue8m0, before DeepGEMM packs the scales.
        values = fp8_utils.block_quant_dequant(codes, scales, [SIDE, SIDE], torch.bfloat16)
        theirs = fp8_utils.quant_weight_ue8m0(values, [SIDE, SIDE])
    return int(_differing(ours, theirs).sum())


def block_fp8_beside_vllms():
    """For each block that differs from vLLM's: its largest code there, and the scales' ratio."""
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    ours = _ours(weight := _weight(), BLOCK_FP8)
    codes, scales = theirs = per_block_cast_to_fp8(weight, use_ue8m0=True)
    largest = codes.float().abs().view(16, SIDE, 16, SIDE).amax((1, 3))
    differing = _differing(ours, theirs)
    return set(
        zip(largest[differing].tolist(), (ours[1] / scales)[differing].tolist(), strict=True)
    )


def mxfp8_groups_unlike_vllms():
    from vllm.model_executor.layers.quantization.utils import mxfp8_utils

    ours = _ours(weight := _weight(), {"quant_method": "mxfp8"})
    return int(_differing(ours, mxfp8_utils._mxfp8_e4m3_quantize_torch(weight)).sum())
