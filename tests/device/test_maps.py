"""Through a map, the Triton kernels equal the reference, and a refit on the device is a patch."""

import numpy as np
import pytest

from kuberefit import RefitError
from kuberefit.kernels.device.mapped import mapped_passes_on
from kuberefit.kernels.mapped import Reference
from tests.device.rig import MODES, NIXL
from tests.device.simulated import driver, interpreter
from tests.device.test_kernels import Mirrored
from tests.kernels.mapped_cases import MappedCase
from tests.refit.mapped_rig import KINDS, Shuffling, Weights

# An item size and a shift for each form of the kernels, and for longer pieces.
FORMS = [(size, shift) for size in (1, 2, 4, 8) for shift in range(min(size.bit_length(), 3) + 1)]
FORMS += [(1, 5), (2, 6), (16, 5)]
SHAPE = (2, 8, 128)
UNCAST = 7 * 2 * 8 * 64


@pytest.mark.parametrize(("item_size", "shift"), FORMS)
def test_each_pass_equals_the_reference(device, item_size, shift):
    memory = Mirrored([item_size, shift], device)
    case = MappedCase(memory, item_size, shift, height=12)
    memory.upload()
    here, there = Reference(), mapped_passes_on(device)
    tiles, patches = case.tiles, case.patches
    tables = ("addresses", "rows", "columns", "values")
    moved = tiles._replace(**{name: memory.there(getattr(tiles, name)) for name in tables})

    assert np.array_equal(there.digest_mapped(moved, 1), here.digest_mapped(tiles, 1))
    changes = there.apply_mapped(moved, memory.moved(patches), 1)
    assert np.array_equal(changes, here.apply_mapped(tiles, patches, 1))
    memory.check_same_bytes()
    staged = np.array([memory.place(memory.noise(size), 16) for size in tiles.sizes])
    memory.upload()
    moved = tiles._replace(**{name: memory.there(getattr(tiles, name)) for name in tables})
    digests = there.write_mapped(moved, memory.there(staged), 1)
    assert np.array_equal(digests, here.write_mapped(tiles, staged, 1))
    memory.check_same_bytes()


@pytest.mark.parametrize("mode", MODES)
def test_shuffled_weights_are_patched_written_whole_and_mended(job, device, mode):
    weights = Weights(job, SHAPE, **NIXL)
    engine = Shuffling(job, SHAPE, device, mode=mode, **NIXL)
    engine.update(weights)
    assert engine.trusted == KINDS.keys()
    engine.update(weights)
    assert engine.update(weights).patched_bytes == UNCAST
    assert engine.update(weights, 1).patched_bytes == 0

    engine.damage("nibbles")
    assert engine.update(weights, 0).patched_bytes == UNCAST * 3 // 7
    assert engine.reloaded == []
    engine.damage("rows")
    assert engine.update(weights).patched_bytes == UNCAST * 5 // 7
    engine.damage("bytes", padding=True)
    engine.update(weights)
    assert engine.reloaded == ["bytes"]


def sabotage(monkeypatch, name):
    """Has that kernel through a map do nothing."""

    def launch(kernel, *tensors, **constants):
        if kernel.fn.__name__ != name or "BITS" not in constants:
            interpreter.launch(kernel, *tensors, **constants)

    monkeypatch.setattr(driver.Simulated, "launch", staticmethod(launch))


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["digest", "apply", "write"])
def test_a_kernel_that_is_wrong_is_not_used(job, device, monkeypatch, caplog, name):
    sabotage(monkeypatch, name)
    mapped_passes_on.cache_clear()
    job.callback(mapped_passes_on.cache_clear)
    weights, engine = Weights(job, SHAPE, **NIXL), Shuffling(job, SHAPE, device, **NIXL)
    reports = [engine.update(weights) for _ in range(3)]
    assert reports[-1].patched_bytes == 0 and engine.reloaded == []
    assert "kernels for layout maps do not run" in caplog.text


@pytest.mark.simulated
def test_a_whole_tile_that_does_not_arrive_fails_the_install(job, device, monkeypatch):
    weights, engine = Weights(job, SHAPE, **NIXL), Shuffling(job, SHAPE, device, **NIXL)
    for _ in range(2):
        engine.update(weights)
    sabotage(monkeypatch, "write")
    with pytest.raises(RefitError):
        engine.update(weights, 1)
