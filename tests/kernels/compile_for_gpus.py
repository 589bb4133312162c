"""Every Triton kernel compiles for Ampere, Hopper and Blackwell, with no GPU."""

import itertools
import os
import re
import sys

import pytest

from kuberefit.kernels.device import WARPS
from tests.device.simulated.interpreter import TRITON

FORMS = [{"BYTES": n, "ALIGNED": a} for n, a in itertools.product([1, 2, 4, 8], [False, True])]
FP8_FORMS = [form | {"NARROW": narrow} for form in FORMS[:2] for narrow in (False, True)]
KERNELS = {
    "digest": FORMS,
    # It moves single units, so ALIGNED changes nothing.
    "apply": FORMS[::2],
    "install": FORMS,
    "publish": [
        form | {"NARROW": narrow, "FP8": False}
        for form in FORMS
        for narrow in (False, True)[: 1 + (form["BYTES"] == 2)]
    ]
    + [form | {"FP8": True} for form in FP8_FORMS],
    "find_scales": FP8_FORMS,
}
MAPPED_FORMS = [
    {"BYTES": n, "BITS": bits} for n in (1, 2, 4, 8) for bits in (4, 8, 16, 32) if bits <= 8 * n
]
# Nibbles and bfloat16. The other forms are slow to compile, and differ only in their widths.
COMMON = [{"BYTES": n, "BITS": bits} for n, bits in [(1, 4), (2, 16)]]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    sys.path.insert(0, os.environ.get("KUBEREFIT_TEST_TRITON", str(TRITON)))
    import triton
    from triton.backends.compiler import GPUTarget

    from kuberefit.kernels.device import block_fp8, mapped_programs, programs

    def build(name, constants, generation):
        module = mapped_programs if "BITS" in constants else programs
        kernel = getattr(module, name, None) or getattr(block_fp8, name)
        types = {each: "constexpr" if each in constants else "*i64" for each in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, types, constants)
        return triton.compile(source, GPUTarget("cuda", generation, 32), {"num_warps": WARPS}).asm

    return build


@pytest.mark.parametrize("generation", [80, 90, 100])
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_compiles_for_each_gpu(build, name, generation):
    for constants in KERNELS[name]:
        assert build(name, constants, generation)["cubin"].startswith(b"\x7fELF")


@pytest.mark.parametrize("generation", [80, 90, 100])
@pytest.mark.parametrize("name", ["digest", "apply", "write"])
def test_each_kernel_through_a_map_compiles_and_flips_nibbles_atomically(build, name, generation):
    for constants in MAPPED_FORMS if generation == 90 else COMMON:
        built = build(name, constants, generation)
        assert built["cubin"].startswith(b"\x7fELF")
        atomic = re.search(r"\b(atom|red)\.\S*xor", built["ptx"])
        assert bool(atomic) == (constants["BITS"] == 4 and name != "digest"), constants


@pytest.mark.parametrize("name", ["digest", "install", "publish"])
def test_only_aligned_tiles_are_read_sixteen_bytes_at_a_time(build, name):
    for constants in KERNELS[name]:
        ptx = build(name, constants, 90)["ptx"]
        wide = "ld.global.v4.b32" in ptx or "ld.global.v2.b64" in ptx
        assert wide == constants["ALIGNED"], constants
