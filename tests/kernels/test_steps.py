"""Steps lead from a tile to its patched form and back, alike in C and in the reference."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kuberefit import kernels
from kuberefit.kernels import WHOLE, Patches, Tiles, native, reference, steps

BODIES = [steps, native.variants()[-1]]


def tiles_of(arrays):
    columns = zip(*((a.ctypes.data, a.nbytes, a.itemsize) for a in arrays), strict=True)
    return Tiles.dense(*map(np.array, columns))


def patches_of(patches):
    return Patches(np.array([p.ctypes.data for p in patches]), np.array([len(p) for p in patches]))


def made(body, arrays, found, backwards=False):
    tiles = tiles_of(arrays)
    out = np.zeros(steps.room_for_patches(found.counts, tiles.item_sizes, tiles.sizes), np.uint8)
    result = body.from_steps(tiles, found, backwards, out.ctypes.data)
    return result and (out[: result[0].sum()].tobytes(), *(each.tolist() for each in result))


SHAPES = st.tuples(
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([1, 300, 65536, 200_000]),
    st.sampled_from([0, 1e-5, 0.01, 1]),
    st.sampled_from([2, 40, 1 << 63]),
)


@given(st.lists(SHAPES, min_size=1, max_size=3))
def test_both_bodies_make_the_same_steps_and_from_them_the_same_patch_either_way(shapes):
    random, olds, news, patches, back = np.random.default_rng(0), [], [], [], b""
    for unit, count, share, reach in shapes:
        old = np.frombuffer(random.bytes(unit * count), f"<u{unit}")
        touched = np.flatnonzero(random.random(count) < share)
        new = old.copy()
        new[touched] += random.integers(-reach, reach, len(touched)).astype(old.dtype)
        olds.append(old), news.append(new)
        patches.append(np.frombuffer(reference.patch_of(new, touched, 1 << 40), np.uint8))
        back += reference.patch_of(old, np.flatnonzero(old != new), 1 << 40)
    changes = kernels.digest(tiles_of(news)) - kernels.digest(tiles_of(olds))
    pairs = zip(olds, news, strict=True)
    forth = b"".join(reference.patch_of(b, np.flatnonzero(a != b), 1 << 40) for a, b in pairs)
    results = [body.to_steps(tiles_of(olds), patches_of(patches)) for body in BODIES]
    for body, (found, said) in zip(BODIES, results, strict=True):
        assert all(map(np.array_equal, found, results[0][0])) and (said == changes).all()
        assert made(body, olds, found)[::2] == (forth, changes.tolist())
        assert made(body, news, found, backwards=True)[::2] == (back, (-changes).tolist())


@pytest.mark.parametrize("body", BODIES)
def test_a_patch_that_goes_back_or_is_cut_short_has_no_steps_and_spoils_no_other(body):
    old = np.zeros(100, "<u2")
    sound = reference.patch_of(old + 1, np.array([5, 9]), 99)
    odd = [sound + sound, sound[:-1], reference.patch_of(np.ones(200, "<u2"), np.array([150]), 99)]
    patches = [np.frombuffer(each, np.uint8) for each in (*odd, sound)]
    found, _ = body.to_steps(tiles_of([old] * 4), patches_of(patches))
    assert [each.tolist() for each in found] == [[WHOLE] * 3 + [2], [5, 3], [1, 1], []]


@given(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 255)), max_size=9), st.binary())
def test_any_bytes_give_the_same_patch_or_none_in_both_bodies(pairs, extras):
    lows, codes = np.array(pairs, np.uint8).reshape(-1, 2).T.copy()
    found = steps.Steps(np.array([len(pairs)]), lows, codes, np.frombuffer(extras[:12], np.uint8))
    first, second = (made(body, [np.arange(20_000, dtype="<u2")], found) for body in BODIES)
    assert first == second


def test_a_tile_with_gaps_is_refused():
    tiles = tiles_of([np.zeros(64, np.uint8)])
    with_gaps = tiles._replace(
        sizes=np.array([32]), row_sizes=np.array([8]), pitches=np.array([16])
    )
    with pytest.raises(ValueError, match="contiguous"):
        kernels.to_steps(with_gaps, patches_of([np.zeros(0, np.uint8)]))
