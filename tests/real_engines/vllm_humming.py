"""Runs the repack of Humming, which an H100 chooses for INT4, NVFP4 and MXFP8, on a CPU.

Humming has no reference in Python. But its kernel is plain C++ with one barrier, so the installed
source is compiled as it is, and each block's 32 threads run in turn: up to the barrier, then whole.
"""

import ctypes
import subprocess
from contextlib import nullcontext
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch

_CUDA = """
#include <algorithm>
#include <bit>
#include <cassert>
#include <cstdint>
#define __global__
#define __shared__ static
#define __syncthreads() if (before_barrier) return
#define CUDA_INLINE inline
#define PRAGMA_UNROLL _Pragma("GCC unroll 8")
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define static_next_power_of_2 std::bit_ceil
static struct { uint32_t x, y, z; } threadIdx, blockIdx, gridDim, blockDim{32};
static bool before_barrier;
bool __any_sync(uint32_t, bool);
void atomicExch(uint32_t *, uint32_t);
"""
_SOURCE = """
#include <humming/kernel/convert_weight.cuh>
#include <humming/kernel/process.cuh>
extern "C" void launch(uint32_t *in, uint32_t *out, int bits, int experts, int n, int k, int mode) {
  auto kernel = bits == 4 ? weight_repack_nk<4, 16, 1, 0, 0, 0, 0, 0, 0>
                          : weight_repack_nk<8, 16, 1, 0, 0, 0, 0, 0, 0>;
  gridDim.z = experts;
  for (blockIdx.z = 0; blockIdx.z < experts; blockIdx.z++)
    for (blockIdx.x = 0; blockIdx.x * 64 < n; blockIdx.x++)
      for (blockIdx.y = 0; blockIdx.y * 64 < k; blockIdx.y++)
        for (bool first : {true, false})
          for (before_barrier = first, threadIdx.x = 0; threadIdx.x < 32; threadIdx.x++)
            kernel(in, out, nullptr, n, k, n, k, mode);
}
struct UInt4 { enum { kBits = 4, kIsIntegerType = 1, kIsSigned = 0 }; };
struct E0M3 { enum { kIsIntegerType = 0 }; };
extern "C" int as_e0m3(uint32_t code) {
  bool exact = true;
  code = convert_weight_code<UInt4, E0M3>(code, exact);
  return exact ? code : -1;
}
"""


def references(capability):
    """Return what to patch, by name."""
    device = SimpleNamespace(
        sm_version=capability.to_int(), sm_major=capability.major, is_ppu=False
    )
    return {
        "humming.device.get_device_index": lambda device=None: 0,
        "humming.device.DeviceInfo._get_value": lambda self: device,
        "humming.transform.DeviceInfo": lambda index: device,
        "humming.ops.repack_weight": _repack,
        "humming.ops.convert_weight": _convert,
        "vllm.utils.humming.get_heuristics_config": lambda **_: [],
        "torch.cuda.device": nullcontext,
    }


def _repack(inputs, weight_bits, activation_bits, interleave_mode, inplace, **others):
    assert weight_bits in (4, 8) and activation_bits == 16 and others.pop("is_weight_packed")
    assert not any(others.values()), f"Only the plain repack is compiled: {others}"
    experts, rows, words = inputs.shape
    inputs, columns = inputs.contiguous(), words * 32 // weight_bits
    outputs = torch.empty_like(inputs).view(experts, columns // 16, -1)
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (inputs, outputs))
    _compiled().launch(*pointers, weight_bits, experts, rows, columns, interleave_mode)
    return outputs


def _convert(weight, source, target, check_only=False, inplace=False):
    """Humming recodes INT4 as a sign and a magnitude, if no code is -8."""
    assert (source, target) == ("uint4", "float4e0m3")
    nibbles = torch.tensor([_compiled().as_e0m3(code) for code in range(16)])
    pairs = (nibbles[:, None] << 4 | nibbles).flatten()
    data = weight.view(torch.uint8)
    if check_only:
        return ((pairs >= 0) | (data.flatten().bincount(minlength=256) == 0)).all()
    return pairs.to(torch.uint8)[data.int()].view(torch.int32)


@cache
def _compiled():
    with TemporaryDirectory() as folder:
        for name in ("utils/all.cuh", "datatype/dtypes.cuh"):
            header = Path(folder, "humming", name)
            header.parent.mkdir(parents=True)
            header.touch()
        includes = [f"-I{folder}", f"-I{files('humming') / 'include'}"]
        library = f"{folder}/humming.so"
        flags = ["-std=c++20", "-O2", "-w", "-shared", "-fPIC", "-o", library]
        source = _CUDA + _SOURCE
        subprocess.run(["c++", *flags, *includes, "-xc++", "-"], input=source.encode(), check=True)
        return ctypes.CDLL(library)
