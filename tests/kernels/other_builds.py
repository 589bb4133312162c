"""The passes under sanitizers, on aarch64, for another Python, from the sdist and with no compiler.

These need compilers and qemu, so only `make test-kernels` runs them.
"""

import ctypes
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from functools import partial

import numpy as np
import pytest

from kuberefit.kernels import Patches, Tiles, float_format, reference
from kuberefit.kernels.mapped import Reference
from kuberefit.tiles.catalog import ITEM_SIZES
from tests.kernels import fp8_cases
from tests.kernels.cases import Memory, Shape, ints
from tests.kernels.mapped_cases import MappedCase
from tests.support.programs import ROOT, program

C = ROOT / "agent/kuberefit/kernels/c"
PASSES = [path for path in sorted(C.glob("*.c")) if path.name != "module.c"]
FLAGS = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", f"-I{C}"]
BUILD_OUTPUTS = shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")


def run(*command, cwd=ROOT, **variables) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def source(tmp_path):
    """A copy of what the package is built from."""
    for folder in ("agent", "operator"):
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder, ignore=BUILD_OUTPUTS)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def test_the_sanitizers_find_nothing(source):
    extension = source / "agent/kuberefit/kernels/_passes.abi3.so"
    options = ["-g", "-O2", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    options += ["-shared", "-fPIC", "-pthread", "-isystem", sysconfig.get_path("include")]
    run("gcc", *FLAGS, *options, *PASSES, C / "module.c", "-o", extension)
    variables = {
        "PYTHONPATH": source / "agent",
        # The sanitizer needs the C++ library from the start, to follow torch's exceptions.
        "LD_PRELOAD": f"{run('gcc', '-print-file-name=libasan.so')} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    where = "from kuberefit.kernels import _passes; print(_passes.__file__)"
    assert run(sys.executable, "-c", where, **variables) == str(extension)

    run(sys.executable, "-m", "pytest", "--capture=sys", "tests/kernels", **variables)


REFERENCES_TO_NONE = """
import gc, sys, _passes
gc.disable()
before = sys.getrefcount(None)
for _ in range(100):
    _passes.run(_passes.DIGEST, 0, 0, b"", bytearray(), 0, 1)
print(sys.getrefcount(None) - before)
"""


def test_an_extension_that_a_later_python_has_built_keeps_the_references_to_none(tmp_path):
    """Python 3.11 aborts once None has no reference left. From 3.12 on, nobody counts them."""
    headers = program("python3.12").parents[1] / "include/python3.12"
    options = ["-shared", "-fPIC", "-pthread", "-isystem", headers]
    run("gcc", *FLAGS, *options, *PASSES, C / "module.c", "-o", tmp_path / "_passes.abi3.so")

    assert run(sys.executable, "-c", REFERENCES_TO_NONE, cwd=tmp_path) == "0"


def test_aarch64_gives_the_results_of_the_reference(tmp_path):
    binary = tmp_path / "run_passes"
    driver = ROOT / "tests/kernels/run_passes.c"
    run("aarch64-linux-gnu-gcc", *FLAGS, "-O3", "-static", *PASSES, driver, "-o", binary)
    layouts = [(1, 1, 0), (1, 77, 0), (1, 140_001, 0), (33, 7, 5), (40, 2048, 64)]
    for seed, dtype in enumerate(["bfloat16"] * 8 + list(ITEM_SIZES)):
        for layout in layouts:
            memory = Memory(np.random.default_rng([seed, *layout]))
            given, expected = _case_for_the_driver(memory, Shape(dtype, *layout))
            output = subprocess.run(["qemu-aarch64", binary], input=given, stdout=subprocess.PIPE)
            same = output.stdout == expected
            assert same, (seed, dtype, layout)


def _case_for_the_driver(memory: Memory, shape: Shape) -> tuple[bytes, bytes]:
    """The input of run_passes.c, and its output according to the reference."""
    random, size = memory.random, shape.size
    block = bytearray()

    def place(data: bytes) -> int:
        block.extend(bytes(-len(block) % 16) + data)
        return len(block) - len(data)

    def place_tile(units: np.ndarray) -> tuple[int, int]:
        address, *_, pitch = memory.place_tile(shape, units)
        extent = (shape.runs - 1) * pitch + units.nbytes // shape.runs
        return place(ctypes.string_at(address, extent)), pitch

    older = memory.units(shape)
    patch, old = memory.history(older)
    patch = memory.damage(patch) if random.random() < 0.3 else patch
    new = memory.step(old)
    narrow = shape.dtype == "bfloat16" and random.random() < 0.5
    if narrow:
        new = new.astype("<u4") << 16 | random.choice([0, 1, 0x8000], len(new)).astype("<u4")
    source, source_pitch = place_tile(new)
    (applied, pitch), (live, _) = place_tile(older), place_tile(older)
    snapshot = place(older.tobytes())
    base = snapshot if random.random() < 0.7 else place(old.tobytes())
    limit, code, run_size = size // 2, float_format(shape.dtype), size // shape.runs
    out, patch_at = place(bytes(limit)), place(patch)
    numbers = [len(block), size, min(shape.item_size, 8), run_size]
    numbers += [source, source_pitch, narrow, code, snapshot, base, limit, out]
    numbers += [applied, live, pitch, patch_at, len(patch)]
    given = ints(*numbers).tobytes() + block

    start = np.frombuffer(block, np.uint8).ctypes.data
    patches = Patches(ints(start + patch_at), ints(len(patch)))

    def tile(offset: int, pitch: int) -> Tiles:
        return Tiles(*map(ints, (start + offset, size, shape.item_size, run_size, pitch)))

    columns = map(ints, (narrow, code, start + snapshot, start + base))
    published = reference.publish(
        tile(source, source_pitch), *columns, patches, ints(limit), start + out, 1
    )
    results = [
        published.digests,
        published.patch_sizes,
        published.not_finite,
        reference.apply(tile(applied, pitch), patches, 1),
        reference.digest(tile(applied, pitch), 1),
        reference.install(tile(live, pitch), patches, ints(start + snapshot), published.digests, 1),
    ]
    return given, np.concatenate(results, dtype=np.int64).tobytes() + block


@pytest.mark.parametrize(
    ("compiler", "runner"),
    [
        (["aarch64-linux-gnu-gcc", "-O3", "-static"], ["qemu-aarch64"]),
        # It cannot place its own memory among addresses that are as random as newer kernels' are.
        (["gcc", "-O1", "-g", "-fsanitize=thread"], ["setarch", "--addr-no-randomize"]),
    ],
    ids=["on aarch64", "with no race"],
)
def test_threads_give_the_reference_through_maps_and_for_block_fp8(tmp_path, compiler, runner):
    binary, driver = tmp_path / "run_threads", ROOT / "tests/kernels/run_threads.c"
    run(*compiler, *FLAGS, "-pthread", *PASSES, driver, "-o", binary)

    def check(name, memory, columns, reference_results):
        table = np.column_stack([memory.in_image(column) for column in columns])
        given = ints(len(memory.image()), *table.shape).tobytes() + table.tobytes() + memory.image()
        done = subprocess.run([*runner, binary, name], input=given, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        results = np.column_stack(reference_results()).astype(np.int64)
        same = done.stdout == results.tobytes() + memory.image()
        assert same, name

    body = Reference()
    for item_size, shift in itertools.product([1, 2, 4, 8], [0, 1, 2, 3, 4, 6]):
        memory = Memory(np.random.default_rng([item_size, shift]))
        case = MappedCase(memory, item_size, shift)
        tiles, patches, staged = case.tiles, case.patches, case.staged
        check("digest", memory, tiles, lambda t=tiles: [body.digest_mapped(t, 1)])
        check("apply", memory, [*tiles, *patches], partial(body.apply_mapped, tiles, patches, 1))
        check(
            "write",
            memory,
            [*tiles, staged],
            lambda t=tiles, s=staged: [body.write_mapped(t, s, 1)],
        )
    for seed in range(12):
        memory = Memory(np.random.default_rng(seed))
        call = fp8_cases.random_call(memory)

        def publish(call=call):
            digests, patches, not_finite = call.on(reference)
            return digests, [-1 if each is None else len(each) for each in patches], not_finite

        check("publish", memory, [*call.sources, *call[1:5], *call.blocks], publish)


DESCRIBE = """
import numpy as np
from kuberefit import kernels
data = np.arange(8)
tiles = kernels.Tiles.dense(*np.array([[data.ctypes.data], [64], [8]]))
assert kernels.digest(tiles) == kernels.reference.digest(tiles, 1)
rows, columns = 16 * np.arange(8), np.arange(16)
row = data.ctypes.data, 64, 8, 8, 0, 0, 8, 0, rows.ctypes.data, columns.ctypes.data, 0, 0, 0
mapped = kernels.mapped.MappedTiles(*np.array([row]).T)
assert kernels.through_maps.digest_mapped(mapped, 1) == kernels.digest(tiles)
print(kernels.__file__, kernels.NATIVE, kernels.describe())
"""


@pytest.mark.parametrize("compiler", ["gcc", "/no/compiler"])
def test_a_wheel_from_the_sdist_runs_with_or_without_a_compiler(source, tmp_path, compiler):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path, CC=compiler)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    report = run(sys.executable, "-c", DESCRIBE, cwd=tmp_path, PYTHONPATH=tmp_path / "site")

    location, native, body = report.split(maxsplit=2)
    assert "-cp311-abi3-" in wheel.name
    assert location.startswith(str(tmp_path / "site"))
    assert (native, body.split()[0]) == (("True", "C") if compiler == "gcc" else ("False", "NumPy"))
    doctor = run(
        sys.executable, "-m", "kuberefit", "doctor", cwd=tmp_path, PYTHONPATH=tmp_path / "site"
    )
    assert doctor.split()[:2] == ["ok" if compiler == "gcc" else "warning", "Kernels"]
    assert "times as long as a plain copy" in " ".join(doctor.split())
