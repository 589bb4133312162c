"""Through a map, the Triton kernels equal the reference, and a refit on the device is a patch."""

import numpy as np
import pytest

from kuberefit.kernels.device.mapped import MappedOnGpu
from kuberefit.kernels.mapped import Reference
from tests.device.rig import MODES, NIXL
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
    here, there = Reference(), MappedOnGpu(memory.passes)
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
    engine.damage("bytes", padding=True)
    engine.update(weights)
    assert engine.reloaded == ["bytes"]
