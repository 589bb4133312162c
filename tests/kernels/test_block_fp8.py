"""Block FP8 is the same in each body of the publish pass and in torch, and is the right one."""

import numpy as np
import pytest
import torch

from kuberefit import kernels
from kuberefit.kernels import block_fp8, reference
from kuberefit.trainer.block_fp8 import codes_of, scales_of
from tests.kernels import fp8_cases as fp8
from tests.kernels.cases import BODIES, Memory

# From the least scale to that of the largest bfloat16, and NaN.
EXPONENTS = [*range(105, 248), 255]


def as_bfloat16(bits):
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)


def codes_in(call, shape):
    return fp8.array_at(call.snapshots[0], shape, "u1")


def test_every_bfloat16_under_every_scale_gets_the_code_of_torchs_cast():
    numbers = as_bfloat16(fp8.EVERY_NUMBER)
    finite = numbers.isfinite().numpy()
    for exponent in EXPONENTS:
        memory = Memory(np.random.default_rng(0))
        call = fp8.every_number(memory, exponent)
        scales = torch.full((2, 2), 2.0 ** (exponent - 127) if exponent < 255 else torch.nan)

        memory.on_each_body(call.on)

        expected = codes_of(numbers, (0, 0), scales).view(torch.uint8).numpy()
        assert np.array_equal(codes_in(call, (256, 256))[finite], expected[finite]), exponent


def test_every_maximum_gets_the_least_scale_that_holds_it_which_a_requantiser_keeps():
    bits = np.arange(0x7F80, dtype="<u2")
    maxima = as_bfloat16(bits).double()
    found = np.array([block_fp8.scale_of(bits[n : n + 1]) for n in range(len(bits))], "<u4")
    scales = torch.from_numpy(found.view("<f4")).double()

    assert (maxima <= 464 * scales).all()
    assert ((maxima > 232 * scales) | (scales == 2**-22)).all()
    codes = torch.from_numpy(block_fp8.codes_of(bits, found)).view(torch.float8_e4m3fn)
    again = (codes.double() * scales).clamp(min=1e-4) / 448
    assert torch.equal(2 ** again.log2().ceil(), scales)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("narrow", [False, True])
def test_each_body_finds_the_scale_of_torch_on_both_sides_of_each_step(body, narrow):
    steps = np.array([0, 0x68, 0x69, 0x7F], "<u4") + (np.arange(256, dtype="<u4") << 7)[:, None]
    lows = np.array([0, 0x8000, 0x8001], "<u4")[: 3 if narrow else 1]
    maxima = (steps.reshape(-1, 1) << 16 | lows).ravel()
    # A block is two rows here, and its maximum is negative and in any place.
    numbers = np.zeros((2, len(maxima), 128), "<u4")
    each = np.arange(len(maxima))
    numbers[each % 2, each, each * 37 % 128] = maxima | 1 << 31
    numbers = numbers.reshape(2, -1)
    memory = Memory(np.random.default_rng(0))
    call = fp8.call_for(memory, numbers if narrow else (numbers >> 16).astype("<u2"))

    _, _, not_finite = call.on(BODIES[body])

    expected = scales_of(torch.from_numpy(numbers.view("<f4")), (0, 0))
    assert np.array_equal(fp8.scales_in(call), expected.numpy().view("<u4"))
    assert not_finite == [True]


@pytest.mark.parametrize("seed", range(60))
def test_each_body_equals_the_reference_wherever_tiles_and_shards_cut_blocks(seed):
    memory = Memory(np.random.default_rng(seed))
    memory.on_each_body(fp8.random_call(memory, large=seed < 6).on)


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_equals_torch_wherever_a_shard_cuts_blocks(seed):
    memory = Memory(random := np.random.default_rng(seed))
    shape, corner = tuple(random.integers(1, 300, 2)), tuple(random.integers(128, size=2))
    numbers = fp8.random_numbers(random, shape)
    call = fp8.call_for(memory, numbers, corner, gap=5)

    _, _, (not_finite,) = call.on(reference)

    tensor = torch.from_numpy(numbers.view("<f4"))
    scales = scales_of(tensor, corner)
    assert np.array_equal(fp8.scales_in(call), scales.numpy().view("<u4"))
    assert np.array_equal(codes_in(call, shape), codes_of(tensor, corner, scales).view(torch.uint8))
    assert not_finite == (not tensor.isfinite().all())


def test_threads_whose_tiles_share_blocks_get_the_results_of_one():
    memory = Memory(random := np.random.default_rng(0))
    numbers = (fp8.random_numbers(random, (1100, 4096)) >> 16).astype("<u2")
    call = fp8.call_for(memory, numbers, (5, 0), (range(0, 1100, 50), [1000]))
    memory.on_each_body(lambda body: call.on(body, threads=2))


def test_a_tile_outside_its_shard_is_refused():
    memory = Memory(np.random.default_rng(0))
    call = fp8.every_number(memory, 127)
    with pytest.raises(ValueError, match="must lie within its shard"):
        call._replace(blocks=call.blocks._replace(row=call.blocks.row + 1)).on(kernels)
