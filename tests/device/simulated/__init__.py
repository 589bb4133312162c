"""A GPU for machines that have none: torch's device "sim".

kuberefit's own CUDA class drives it, and its kernels are the real ones, in Triton's interpreter or
as compiled PTX. It is stricter than a real GPU, so that a mistake shows every time:

- The host cannot read or write its memory. The process dies if it tries.
- A stream does its work only when it is waited for.
- The real NIXL and UCX drive it through libcuda.c, as they would a real one.
- A breach of one of CUDA's rules goes into `machine.faults`.

Installing it changes torch for the whole process, so its tests have a process of their own.
"""

from functools import cache

import torch


@cache
def install(run_ptx=False):
    from tests.device.simulated import compiled, driver, interpreter, machine, network, operators

    kernels = compiled if run_ptx else interpreter
    for part in (machine, operators, kernels, driver, network):
        part.install()
    driver.Simulated.launch = staticmethod(kernels.launch)
    return torch.device("sim", 0)
