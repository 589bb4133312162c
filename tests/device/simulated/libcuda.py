"""Builds libcuda.c against the real cuda.h, and loads it under the names that UCX asks for."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from tests.kernels.ptx import TRITON

HEADERS = Path(TRITON, "triton/backends/nvidia/include")


def load():
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        driver, nvml = (f"{folder}/{name}" for name in ("libcuda.so.1", "libnvidia-ml.so.1"))
        # NVML's library only leads to the other.
        for path, inputs in {driver: [source], nvml: ["-Wl,--no-as-needed", driver]}.items():
            flags = ["-shared", "-fPIC", f"-I{HEADERS}", f"-Wl,-soname,{Path(path).name}"]
            subprocess.run(["gcc", *flags, *inputs, "-o", path], check=True)
        # With the GIL held, a call from Python is one step to every other thread.
        library, _ = (ctypes.PyDLL(path) for path in (driver, nvml))
    # UCX would else learn of allocations by rewriting the driver's machine code.
    os.environ["UCX_MEMTYPE_CACHE"] = "n"
    library.allocate.restype = ctypes.c_uint64
    return library
