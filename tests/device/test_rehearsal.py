"""What can be checked of a run on a real GPU without one."""

import os
import re
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kuberefit.tiles import accelerators
from tests.device import on_gpu, wheels
from tests.device.simulated import libcuda
from tests.support.headers import assert_in_c, assert_symbols

pytestmark = pytest.mark.simulated

COLLECT = """
import sys, pytest
sys.modules.update(dict.fromkeys(sys.argv[1:]))
sys.exit(pytest.main(["--collect-only", "-qq", "-p", "pytest_timeout", "tests/device"]))
"""


def with_their_needs(requirements):
    found, left = set(), list(map(Requirement, requirements))
    while left:
        each = left.pop()
        name = canonicalize_name(each.name)
        if name not in found and (each.marker is None or each.marker.evaluate({"extra": ""})):
            found.add(name)
            left += map(Requirement, metadata.requires(name) or ())
    return found


def test_the_tests_are_collected_with_only_the_wheels_that_are_brought_along():
    needs = tomllib.loads((wheels.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    there = with_their_needs([*needs, *wheels.FOR_TESTS, "torch", "nixl"]) | {"kuberefit"}
    providers = metadata.packages_distributions().items()
    absent = [name for name, own in providers if there.isdisjoint(map(canonicalize_name, own))]
    assert "transformers" in absent and "xdist" in absent
    variables = os.environ | {
        "KUBEREFIT_TEST_DEVICE": "cuda",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-c", COLLECT, *(set(absent) - {"tests", "benchmarks"})]
    done = subprocess.run(command, cwd=wheels.ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [
        ("print('1 ms')", 60, "passed"),
        ("print('1 ms'); exit(1)", 60, "FAILED"),
        ("print('1 ms'); time.sleep(600)", 3, "RAN OUT OF TIME"),
        ("print('1 ms: the kernels do not run on it'); time.sleep(600)", 60, "FELL BACK"),
    ],
)
def test_a_step_shows_its_output_however_it_ends(capsys, code, seconds, outcome):
    assert on_gpu.run(["-c", f"import time; {code}", "bench"], seconds, os.environ) == outcome
    assert capsys.readouterr().out.startswith("1 ms")


def test_the_drivers_constants_and_calls_are_those_of_cuda_h():
    constants = {
        "CU_MEMHOSTREGISTER_PORTABLE": accelerators._HOST_REGISTER_PORTABLE,
        "CU_STREAM_NON_BLOCKING": accelerators._STREAM_NON_BLOCKING,
        "CU_STREAM_CAPTURE_MODE_RELAXED": accelerators._CAPTURE_MODE_RELAXED,
        "CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE": accelerators._IS_LEGACY_IPC_CAPABLE,
        "CUDA_ERROR_OUT_OF_MEMORY": accelerators._OUT_OF_MEMORY,
        "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED": accelerators._ALREADY_REGISTERED,
    }
    header = libcuda.HEADERS / "cuda.h"
    assert_in_c(header, constants | {"sizeof(CUdeviceptr)": 8, "sizeof(CUdevice)": 4})
    with open(accelerators.__file__) as source:
        assert_symbols(header, set(re.findall(r'"(cu[A-Z]\w+)"', source.read())))
