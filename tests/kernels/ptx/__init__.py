"""Compiles the Triton kernels with no GPU, and runs the PTX that comes out on the CPU.

Triton's interpreter runs a program as one thread, so it shows no race and no fault of the compiler.
Here each warp runs as far ahead of the others as the barriers allow, and a launch fails if two
warps or two programs touch one byte of global memory with nothing to order them. It does not cover
ptxas, nor races in shared memory, which only the compiler's own code uses.
"""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.kernels.ptx.translation import to_c

# In a folder of its own, or other libraries would find it and look for a GPU.
TRITON = os.environ.get("KUBEREFIT_TEST_TRITON") or str(Path(sys.prefix, "triton"))
HOPPER = "cuda", 90, 32
_HERE = Path(__file__).parent
_launches = itertools.count()


def import_triton():
    sys.path.append(os.path.abspath(TRITON))
    # Triton's cache is keyed by the source, so all suites can share it.
    os.environ["TRITON_CACHE_DIR"] = str(Path(sys.prefix, "triton-cache"))
    import triton

    return triton


def compiled(kernel, constants, target=HOPPER):
    """Compile as a launch would, whose two pointers are multiples of 16 bytes."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    from kuberefit.kernels.device import launch_options

    types = {each: "constexpr" if each in constants else "*i64" for each in kernel.arg_names}
    aligned = {(number,): [["tt.divisibility", 16]] for number in (0, 1)}
    source = ASTSource(kernel, types, constants, aligned)
    return compile(source, GPUTarget(*target), launch_options(kernel, *target[::2])).asm


@cache
def _runtime():
    return _built((_HERE / "runtime.c").read_text(), "-O2", ctypes.RTLD_GLOBAL)


def _built(source, level, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", level, "-w", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC"]
        command += [f"-I{_HERE}", "-xc", "-", "-o", f"{folder}/built.so"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/built.so", mode)


class Program:
    """One kernel's PTX, as machine code for this CPU."""

    def __init__(self, ptx):
        self._runtime, self._lines = _runtime(), ptx.splitlines()
        source, self._registers = to_c(ptx)
        self._step = _built(source, "-O0").step

    def run(self, programs, addresses, shift=0):
        """Return what has gone wrong, or "". Global memory lies `shift` past its addresses.

        Every other launch takes its programs, warps and lanes in reverse.
        """
        parameters = (ctypes.c_uint64 * 4)(*addresses)
        arguments = programs, parameters, ctypes.c_int64(shift), next(_launches) % 2
        self._runtime.run.restype = ctypes.c_char_p
        fault = self._runtime.run(self._step, self._registers, *arguments)
        line = ctypes.c_int.in_dll(self._runtime, "faulty_line").value
        return f"{fault.decode()} at: {self._lines[line].strip()}" if fault else ""


@cache
def program(kernel, **constants):
    return Program(compiled(kernel, constants)["ptx"])
