"""Triton's interpreter, on the simulated GPU's memory and on no other."""

import dataclasses
import os

import numpy as np

from tests.device.simulated import machine
from tests.device.simulated.operators import real
from tests.kernels import ptx


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    ptx.import_triton()
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builder.create_masked_load = _checked(builder.create_masked_load, 0, 1)
    builder.create_masked_store = _checked(builder.create_masked_store, 0, 2)
    builder.create_atomic_rmw = _checked(builder.create_atomic_rmw, 1, 3)
    # Each call of a helper would patch the language again, which takes most of the time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args: self.rewrite()(*args)


def launch(kernel, programs, *tensors, **constants):
    def work():
        with np.errstate(over="ignore"):
            kernel[(programs,)](*map(real, tensors), **constants)

    machine.current_stream().add(work)


def _checked(access, pointers_at, mask_at):
    def checked(*args):
        pointers, mask = args[pointers_at], args[mask_at]
        # The interpreter spreads a comparison's result in the dtype of its operands.
        mask.data = mask.data.astype(bool)
        addresses = pointers.data.astype(np.int64)
        # Those of a kernel's tensor arguments are real already.
        addresses = np.where(machine.is_device(addresses), addresses, addresses - machine.SPACE)
        used = addresses[np.broadcast_to(mask.data, addresses.shape)]
        if used.size:
            _check(used, max(pointers.get_element_ty().primitive_bitwidth // 8, 1))
        moved = type(pointers)((addresses + machine.SPACE).astype(np.uint64), pointers.dtype)
        return access(*args[:pointers_at], moved, *args[pointers_at + 1 :])

    return checked


def _check(addresses, width):
    low, high = int(addresses.min()), int(addresses.max()) + width
    start = machine.allocation_of(low) if machine.is_device(low) else None
    if start is None or high > start + machine.allocations[start]:
        machine.fault("a kernel reaches outside the device's allocations")
        raise MemoryError(machine.faults[-1])
    if (addresses % width).any():
        machine.fault("a kernel's address is misaligned")
