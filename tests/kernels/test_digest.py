"""The digest keeps its definition, and notices the faults that a refit can have."""

import itertools

import numpy as np
import pytest

from kuberefit import kernels
from kuberefit.kernels import Tiles
from tests.kernels.cases import BODIES, tile_of


def by_definition(data: bytes) -> int:
    """As docs/kernels.md gives it, in Python's own integers."""

    def key(number: int) -> int:
        value = (number + 1) * 0x9E3779B97F4A7C15 % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31 | 1

    total = len(data) * key(0)
    for at in range(0, len(data), 4):
        row, column = divmod(at // 4, 1024)
        total += key(1025 + row) * key(1 + column) * int.from_bytes(data[at : at + 4], "little")
    return total % 2**64


FIXED = {
    "one zero": (bytes(1), 0xE220A8397B1DCDAF),
    "a short text": (b"kuberefit", 0xA3EEA2CBE0925206),
    "two rows of ones": (b"\xff" * 8192, 0xAD52E165BAAE65A0),
    "a ramp that ends within a word": (bytes(range(251)) * 41, 0xED8A84BC0B4B5989),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("name", FIXED)
def test_digests_keep_their_values(name, body):
    data, value = FIXED[name]
    digests = BODIES[body].digest(tile_of(np.frombuffer(data, np.uint8)), 1)
    assert int(digests[0]) % 2**64 == value == by_definition(data)


@pytest.fixture(params=["random", "equal magnitudes"])
def weights(request):
    """bfloat16 bits. Each of the four rows is one row of the digest."""
    random = np.random.default_rng(0)
    if request.param == "random":
        return random.integers(1 << 16, size=(4, 2048), dtype=np.uint16)
    return random.choice(np.array([0x3F80, 0xBF80], np.uint16), (4, 2048))


def assert_told_apart(original, variants):
    """Different contents get different digests, from the original and from each other."""
    contents = {original.tobytes(), *(variant.tobytes() for variant in variants)}
    arrays = [np.frombuffer(content, np.uint8) for content in contents]
    tiles = Tiles.dense(*np.array([(each.ctypes.data, each.size, 1) for each in arrays]).T)
    assert len(set(kernels.digest(tiles).tolist())) == len(contents) > 1


def digests_with_flips(weights, groups, bit):
    """For each group of elements, the digest with that bit flipped in all of them."""
    flat = weights.ravel().copy()
    tile = tile_of(flat)
    for group in groups:
        flat[group] ^= 1 << bit
        yield int(BODIES["C"].digest(tile, 1)[0])
        flat[group] ^= 1 << bit


@pytest.mark.parametrize("bit", [0, 7, 14, 15])
def test_a_flipped_bit_is_noticed_in_any_element(weights, bit):
    groups = [[], *range(weights.size)]
    assert len(set(digests_with_flips(weights, groups, bit))) == len(groups)


def test_sign_bits_flipped_in_pairs_and_fours_are_noticed(weights):
    # The sign of an odd element is the top bit of its word, which is the digest's weakest.
    odd = np.arange(weights.size).reshape(weights.shape)[:, 1::2]
    groups = [[first, second] for first in odd[0, :4] for second in odd.ravel()[4::3]]
    for rows in itertools.combinations(range(4), 2):
        for column in range(1, 1024):
            groups.append(odd[rows, column])
            groups.append(odd[np.ix_(rows, [column - 1, column])].ravel())
    assert kernels.digest(tile_of(weights))[0] not in set(digests_with_flips(weights, groups, 15))


@pytest.mark.parametrize("elements", [1, 2, 4, 32, 2048])
def test_swapped_elements_lines_and_rows_are_noticed(weights, elements):
    parts = weights.reshape(-1, elements)
    variants = []
    for pair in np.random.default_rng(1).integers(len(parts), size=(300, 2)):
        variants.append(parts.copy())
        variants[-1][pair] = parts[pair[::-1]]
    assert_told_apart(weights, variants)


def test_swapped_and_transposed_tiles_are_noticed(weights):
    assert_told_apart(weights, [weights.T, weights[::-1], *weights, *weights.reshape(64, -1)])


def test_shifts_are_noticed(weights):
    data = weights.view(np.uint8).ravel()
    assert_told_apart(weights, [np.roll(data, by) for by in [*range(1, 130), 4096, 8192]])


def test_zeroed_tiles_and_parts_are_noticed(weights):
    order = np.arange(weights.size).reshape(weights.shape)
    ends = range(0, weights.size, 32)
    assert_told_apart(weights, [weights * (order < end) for end in ends])
    weights[:] = 0
    assert kernels.digest(tile_of(weights))[0] != 0


def test_zeros_of_different_lengths_are_told_apart():
    assert_told_apart(np.zeros(8192, np.uint8), [np.zeros(n, np.uint8) for n in range(1, 4200)])
