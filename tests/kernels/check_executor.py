"""The PTX executor finds the faults that the kernels' tests rely on it to find."""

import re

import numpy as np
import pytest

from kuberefit.kernels import reference
from kuberefit.kernels.tiles import WHOLE, WIDTH, Column
from tests.kernels import ptx


@pytest.fixture(scope="module")
def compare():
    ptx.import_triton()
    from kuberefit.kernels.device import publish_programs

    form = {"BYTES": 2, "ALIGNED": True, "NARROW": False, "FP8": False}
    return ptx.compiled(publish_programs.compare, form)["ptx"]


def fault_of(text, programs=1, offset=0):
    """Have each program copy the same tile to the same snapshot."""
    tile, snapshot = np.ones(1 << 13, np.uint16), np.zeros(1 << 12, np.uint16)
    table = np.zeros((programs, WIDTH), np.int64)
    table[:, : Column.PITCH] = tile.ctypes.data + offset, snapshot.nbytes, snapshot.nbytes
    table[:, [Column.DENSE, Column.PATCH_SIZE]] = snapshot.ctypes.data, WHOLE
    fault = ptx.Program(text).run(programs, [table.ctypes.data, reference.KEYS.ctypes.data])
    assert snapshot.all()
    return fault


def test_a_sound_launch_passes(compare):
    assert fault_of(compare) == ""


def test_warps_race_without_the_barriers(compare):
    assert fault_of(re.sub(r"\bbar(rier)?\.sync\s[^;]*;", "", compare)).startswith("a race")


def test_programs_that_share_a_snapshot_race(compare):
    assert fault_of(compare, programs=2).startswith("a race")


def test_a_wide_load_from_an_odd_place_is_misaligned(compare):
    assert fault_of(compare, offset=2).startswith("a misaligned")
