"""Every Triton kernel compiles for Ampere, Hopper, Blackwell and MI300, within its budget."""

import itertools
import re
import subprocess
from pathlib import Path

import pytest

from tests.kernels import ptx

UNITS = [{"BYTES": n} for n in (1, 2, 4, 8)]
SENT = [unit | {"NARROW": False, "FP8": False} for unit in UNITS]
SENT += [{"BYTES": 2, "NARROW": True, "FP8": False}]
SENT += [{"BYTES": 1, "NARROW": narrow, "FP8": True} for narrow in (False, True)]


def aligned_or_not(forms):
    return [form | {"ALIGNED": each} for form, each in itertools.product(forms, [False, True])]


KERNELS = {
    "digest": aligned_or_not(UNITS),
    "apply": UNITS,
    "install": aligned_or_not(UNITS),
    "sample": SENT,
    "compare": aligned_or_not(SENT),
    "write_patch": UNITS,
    "find_scales": [{"NARROW": False}, {"NARROW": True}],
}
MAPPED_FORMS = [
    {"BYTES": n, "BITS": bits} for n in (1, 2, 4, 8) for bits in (4, 8, 16, 32) if bits <= 8 * n
]
# Those of bfloat16, and of nibbles. The other forms differ only in their widths.
COMMON = {"BYTES": 2, "ALIGNED": True, "NARROW": False, "FP8": False}
COMMON_MAPPED = [{"BYTES": n, "BITS": bits} for n, bits in [(1, 4), (2, 16)]]
OTHER_GPUS = [("cuda", 80, 32), ("cuda", 100, 32), ("hip", "gfx942", 64)]


@pytest.fixture(scope="module")
def build():
    ptx.import_triton()
    from kuberefit.kernels.device import block_fp8, mapped_programs, programs, publish_programs

    def build(name, constants, target=ptx.HOPPER):
        modules = [mapped_programs] if "BITS" in constants else [programs, publish_programs]
        kernel = next(vars(each)[name] for each in (*modules, block_fp8) if name in vars(each))
        return ptx.compiled(kernel, constants, target)

    return build


@pytest.mark.parametrize("target", OTHER_GPUS, ids=str)
def test_each_kernel_compiles_for_each_gpu(build, target):
    forms = [(name, {key: COMMON[key] for key in own[0]}) for name, own in KERNELS.items()]
    forms += [("compare", form) for form in KERNELS["compare"] if form["FP8"] or form["NARROW"]]
    forms += itertools.product(["digest", "apply", "write"], COMMON_MAPPED)
    for name, constants in forms:
        built = build(name, constants, target)
        assert (built.get("cubin") or built["hsaco"]).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["digest", "apply", "write"])
def test_each_kernel_through_a_map_flips_nibbles_atomically(build, name):
    for constants in MAPPED_FORMS:
        atomic = re.search(r"\b(atom|red)\.\S*xor", build(name, constants)["ptx"])
        assert bool(atomic) == (constants["BITS"] == 4 and name != "digest"), constants


@pytest.mark.parametrize("name", ["digest", "install", "compare"])
def test_aligned_tiles_are_read_sixteen_bytes_at_a_time(build, name):
    for constants in (form for form in KERNELS[name] if form["ALIGNED"]):
        assert "ld.global.v4.b32" in build(name, constants)["ptx"], constants


@pytest.mark.parametrize("constants", KERNELS["compare"], ids=str)
def test_compare_keeps_to_its_budget(build, constants, tmp_path):
    built = build("compare", constants)
    (cubin := tmp_path / "cubin").write_bytes(built["cubin"])
    command = [Path(ptx.TRITON, "triton/backends/nvidia/bin/cuobjdump"), "-res-usage", cubin]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    assert int(usage["REG"]) <= 64 and usage["STACK"] == usage["LOCAL"] == "0"
    loops = [loop for loop in innermost_loops(built["ptx"]) if "st.global" in loop]
    assert loops and not any(re.search(r"\bbar(rier)?\.", loop) for loop in loops)


def innermost_loops(text):
    spans = [
        (text.find(f"{jump[1]}:"), jump.start()) for jump in re.finditer(r"bra\S*\s+(\S+);", text)
    ]
    spans = [(start, end) for start, end in spans if start < end]
    inner = [(a, b) for a, b in spans if not any(a <= c and d < b for c, d in spans)]
    return [text[start:end] for start, end in inner]
